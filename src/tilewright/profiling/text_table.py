"""Lays out a table of text in a given width."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

_GAP = "  "
_ELLIPSIS = "..."
# A word with the separators before it and the numbers after it, such as "/layer.3".
_NAME_PART = re.compile(r"[/.]*[^/.]+(?:[/.]\d+)*")


class Column(NamedTuple):
    title: str
    align: Literal["<", ">"] = "<"
    least_width: int | None = None
    """The width that the column may shrink to before any column is left out. With None, it does not shrink."""
    keeps_end: bool = False
    """Whether the cells are names, which lose their commonest parts if too long. Others go on in the next line."""


Row = Mapping[str, str]
"""Cells by their column's title."""


def table_lines(columns: Sequence[Column], rows: Sequence[Row], width: int, spare: Sequence[str]) -> list[list[str]]:
    """The lines of the header, and then those of each row.

    Columns with no cells are left out. So are the `spare` columns, in that order, until the rest fit.
    """
    shown = [column for column in columns if any(row.get(column.title) for row in rows)]
    rows = [{column.title: column.title for column in shown}, *rows]
    widths = {column.title: max(len(row.get(column.title, "")) for row in rows) for column in shown}
    least = {column.title: min(widths[column.title], column.least_width or widths[column.title]) for column in shown}
    for title in spare:
        if _total(least) > width and title in least:
            del least[title], widths[title]
    while _total(widths) > width and max(widths.values()) > 1:
        shrinkable = [title for title in widths if widths[title] > least[title]] or list(widths)
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    for column in shown:
        if column.keeps_end and column.title in widths:
            names = _shortened([row.get(column.title, "") for row in rows], widths[column.title])
            rows = [{**row, column.title: name} for row, name in zip(rows, names)]
    return [_row_lines([column for column in shown if column.title in widths], row, widths) for row in rows]


def _shortened(names: Sequence[str], width: int) -> list[str]:
    """Names such as /encoder/layer.3/attention/query/MatMul, without the parts that least tell them apart."""
    parts_of = [_NAME_PART.findall(name) for name in names]
    counts = Counter(part for parts in parts_of for part in {each.strip("/.") for each in parts})
    shortened = []
    for name, parts in zip(names, parts_of):
        while len(name) > width and len(parts) > 1:
            parts.remove(max(parts, key=lambda part: counts[part.strip("/.")]))
            name = "".join(parts).lstrip("/.")
        shortened.append(name if len(name) <= width else (_ELLIPSIS + name[len(_ELLIPSIS) - width :])[-width:])
    return shortened


def _total(widths: Mapping[str, int]) -> int:
    return sum(widths.values()) + len(_GAP) * (len(widths) - 1)


def _row_lines(columns: Sequence[Column], row: Row, widths: Mapping[str, int]) -> list[str]:
    cells = [_fitted(row.get(column.title, ""), widths[column.title]) for column in columns]
    lines = []
    for number in range(max(map(len, cells), default=0)):
        parts = (
            format(cell[number] if number < len(cell) else "", f"{column.align}{widths[column.title]}")
            for column, cell in zip(columns, cells)
        )
        lines.append(_GAP.join(parts).rstrip())
    return lines


def _fitted(text: str, width: int) -> list[str]:
    """A cell's lines. It breaks at a space or before a plus sign where it can."""
    if len(text) <= width:
        return [text]
    lines = [""]
    for word in re.split(r"(?=[+ ])", text):
        if len(lines[-1] + word) <= width:
            lines[-1] += word
        else:
            lines += textwrap.wrap(word.strip(), width)
    return [line for line in lines if line]
