"""The developer's switch: `TILEWRIGHT_DUMP=folder` saves the graph after each pass, and each kernel's assembly."""

import os
from collections.abc import Callable
from pathlib import Path


def is_on() -> bool:
    return bool(os.environ.get("TILEWRIGHT_DUMP"))


def write(name: str, text: Callable[[], str]) -> None:
    if folder := os.environ.get("TILEWRIGHT_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text(), encoding="utf-8")
