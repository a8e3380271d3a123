"""Printing. Names from a model or a file stay text: no markup is read, and no control character gets through."""

import io
import math
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.errors import Error


def escape_unencodable_output() -> None:
    """Print escapes for letters that standard output cannot encode. On Windows a pipe gets a legacy code page."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


def show(text: object = "") -> None:
    print(printable(str(text), sys.stdout.encoding))


def show_paragraph(text: str) -> None:
    """Print text in lines that fit the terminal, or 80 columns if there is none."""
    width = shutil.get_terminal_size().columns
    print(textwrap.fill(printable(text, sys.stdout.encoding), width, break_on_hyphens=False))


def warn(text: object) -> None:
    print(printable(str(text), sys.stderr.encoding), file=sys.stderr)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Print a table whose first `text_columns` columns align left, and whose others, the numbers, align right."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for column, title in enumerate(header):
        table.add_column(title, justify="left" if column < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(printable(cell, sys.stdout.encoding) for cell in row))
    # A pipe has no width, and a program that reads one wants each row on one line.
    width = None if sys.stdout.isatty() else 10_000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def format_shape(shape: Iterable[int | str | None]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def describe_speed(ratio: float) -> str:
    """The words that stand between "A is" and "B", where `ratio` is B's time over A's."""
    return f"{ratio:.2f} times as fast as" if ratio >= 1 else f"slower: it takes {1 / ratio:.2f} times as long as"


def finite(number: float) -> float | None:
    """The number, or None in place of an infinity or NaN, which JSON lacks."""
    return number if math.isfinite(number) else None


@contextmanager
def report_errors() -> Iterator[None]:
    """Turn an error that the user can mend into one message on standard error, and exit status 1."""
    try:
        yield
    except (Error, OSError, MemoryError) as error:
        warn(f"Error: {str(error) or 'out of memory.'}")
        raise SystemExit(1) from None


def printable(text: str, encoding: str | None = None) -> str:
    text = "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
    encoding = encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
