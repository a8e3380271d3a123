"""Draws the README's chart from four recorded tables."""

import math
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from zoo.tables import Result

MEAN = "geometric mean"
COLOURS = {"1": "#1f6fb2", "2": "#8fc1e8"}
"""By thread count."""
# In pixels. A panel has a heading, and then a row for each model: its name, its bars and their numbers.
MARGIN = 12
LEGEND = 30
HEADING = 60
FOOT = 30
NAMES_WIDTH = 140
BARS_WIDTH = 250
NUMBERS_WIDTH = 40
ROW = 24
BAR = 10
PANEL_WIDTH = NAMES_WIDTH + BARS_WIDTH + NUMBERS_WIDTH


class Source(NamedTuple):
    """A panel's two headings, and the place of its figures: a column of a recorded table."""

    title: str
    baseline: str
    table: str
    column: str = "Ratio"


FASTER_PEER = "over the faster of ONNX Runtime and OpenVINO"
SOURCES = (
    Source("float32: the suite", FASTER_PEER, "suite"),
    Source("float32: deployed architectures", FASTER_PEER, "deployed"),
    Source('precision="fast"', "over OpenVINO's default, bfloat16", "fast_speed", "Over OpenVINO's bfloat16"),
    Source("int8 files", "over the faster of those two on the same file", "qdq"),
)


class Panel(NamedTuple):
    source: Source
    cpu: str
    ratios: dict[str, dict[str, float]]
    """By model, and then by thread count."""


def read_panel(source: Source) -> Panel:
    result = Result.load(source.table)
    ratios: dict[str, dict[str, float]] = {}
    for cells in result.table.by_column():
        ratios.setdefault(cells["Model"].removesuffix(".qdq"), {})[cells["Threads"]] = float(cells[source.column])
    return Panel(source, result.cpu, ratios)


def chart() -> str:
    """Two rows of two panels, all at one scale."""
    panels = list(map(read_panel, SOURCES))
    largest = max(ratio for panel in panels for model in panel.ratios.values() for ratio in model.values())
    parts = list(_legend())
    top = MARGIN + LEGEND
    for pair in (panels[:2], panels[2:]):
        for place, panel in enumerate(pair):
            parts.append(f'<g transform="translate({MARGIN + place * PANEL_WIDTH} {top})">')
            parts += [*_panel(panel, largest), "</g>"]
        top += HEADING + ROW * max(len(panel.ratios) for panel in pair) + FOOT
    size = f'width="{2 * (MARGIN + PANEL_WIDTH)}" height="{top}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _legend() -> Iterator[str]:
    yield _text(MARGIN, MARGIN + 12, "Tilewright's speed. The dashed line is the peer's.", 'font-size="14"')
    for place, (threads, colour) in enumerate(COLOURS.items()):
        left = MARGIN + PANEL_WIDTH + 100 * place
        yield f'<rect x="{left}" y="{MARGIN + 2}" width="12" height="12" fill="{colour}"/>'
        yield _text(left + 17, MARGIN + 12, "1 thread" if threads == "1" else f"{threads} threads")


def _panel(panel: Panel, largest: float) -> Iterator[str]:
    unit = BARS_WIDTH / largest
    bottom = HEADING + ROW * len(panel.ratios)
    yield _text(0, 14, panel.source.title, 'font-size="14" font-weight="bold"')
    yield _text(0, 31, panel.source.baseline, 'fill="#555"')
    yield _text(0, 46, panel.cpu, 'fill="#555"')
    for multiple in range(math.floor(largest) + 1):
        x = NAMES_WIDTH + round(multiple * unit)
        yield f'<path d="M{x} {HEADING - 4}V{bottom}" stroke="#ddd"/>'
        yield _text(x, bottom + 13, f"{multiple}×", 'text-anchor="middle" fill="#555"')
    for number, (model, by_threads) in enumerate(panel.ratios.items()):
        top = HEADING + ROW * number
        weight = "bold" if model == MEAN else "normal"
        yield _text(NAMES_WIDTH - 6, top + BAR + 4, model, f'text-anchor="end" font-weight="{weight}"')
        for place, (threads, ratio) in enumerate(by_threads.items()):
            y = top + BAR * place
            length = round(unit * ratio)
            yield f'<rect x="{NAMES_WIDTH}" y="{y}" width="{length}" height="{BAR - 1}" fill="{COLOURS[threads]}"/>'
            # A number stands clear of the dashed line, even where its bar ends before it.
            left = NAMES_WIDTH + max(length, round(unit)) + 4
            yield _text(left, y + BAR - 2, f"{ratio:.2f}", f'font-size="10" font-weight="{weight}"')
    yield f'<path d="M{NAMES_WIDTH + round(unit)} {HEADING - 4}V{bottom}" stroke="black" stroke-dasharray="3 3"/>'


def _text(x: int, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words, quote=False)}</text>'
