"""Builds HTML and SVG. Every string is escaped unless it was built here, so names from a model stay text."""

from collections.abc import Iterable
from html import escape

from tilewright.cli.terminal import printable


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: str | float) -> Markup:
    """An HTML or SVG element. In an attribute's name, "_" stands for "-", and a trailing "_" is dropped."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"' for key, value in attributes.items())
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    return Markup(f"<{name}{pairs}>{''.join(map(_text, parts))}</{name}>")


def _text(value: str | float) -> str:
    if isinstance(value, Markup):
        return value
    return escape(printable(value)) if isinstance(value, str) else str(round(value, 2))
