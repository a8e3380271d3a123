"""Draws the plot of docs/pruning.md from the recorded table: images a second against the share of zero weights."""

from collections.abc import Iterator

from zoo.tables import Result

COLOURS = {"Tilewright": "#0b62d6", "ONNX Runtime": "#d95f02", "OpenVINO": "#1b9e77"}
TICKS = 5
# In pixels.
PANEL_WIDTH, PANEL_HEIGHT = 290, 220
LEFT, TOP = 50, 56

Curve = dict[float, float]
"""Images a second, by the share of zeros."""


def chart() -> str:
    """A panel for each model, at the lowest thread count that was recorded."""
    table = Result.load("pruning").table
    engines = [engine for engine in COLOURS if f"{engine} (ms)" in table.header]
    threads = min((row["Threads"] for row in table.by_column()), key=int)
    models: dict[str, dict[str, Curve]] = {}
    for row in table.by_column():
        if row["Threads"] == threads:
            curves = models.setdefault(row["Model"], {engine: {} for engine in engines})
            zeros = float(row["Zeros"].removesuffix("%")) / 100
            for engine in engines:
                curves[engine][zeros] = 1000 / float(row[f"{engine} (ms)"])
    width, height = len(models) * (LEFT + PANEL_WIDTH) + 20, TOP + PANEL_HEIGHT + 44
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for number, engine in enumerate(engines):
        parts.append(f'<circle cx="{LEFT + 120 * number}" cy="14" r="4" fill="{COLOURS[engine]}"/>')
        parts.append(_text(LEFT + 120 * number + 9, 18, engine, "start"))
    for number, (model, curves) in enumerate(models.items()):
        left = LEFT + number * (LEFT + PANEL_WIDTH)
        parts.append(_text(left, TOP - 12, f"{model}: images a second, threads: {threads}", "start"))
        parts += _panel(curves, left)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="12">', *parts, "</svg>\n"])


def _panel(curves: dict[str, Curve], left: int) -> Iterator[str]:
    fastest = max(rate for curve in curves.values() for rate in curve.values())
    round_numbers = (size * 10**power for power in range(9) for size in (1, 2, 5))
    step = next(number for number in round_numbers if TICKS * number >= fastest)
    bottom = TOP + PANEL_HEIGHT
    yield _text(left + PANEL_WIDTH / 2, bottom + 36, "zero weights")
    for tick in range(TICKS + 1):
        y = bottom - PANEL_HEIGHT * tick / TICKS
        yield f'<path d="M{left} {y:g}h{PANEL_WIDTH}" stroke="#ddd"/>'
        yield _text(left - 8, y + 4, str(tick * step), "end")
        yield _text(left + PANEL_WIDTH * tick / TICKS, bottom + 18, f"{tick / TICKS:.0%}")
    for engine, curve in curves.items():
        points = [
            (round(left + PANEL_WIDTH * zeros), round(bottom - PANEL_HEIGHT * rate / step / TICKS))
            for zeros, rate in curve.items()
        ]
        line = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline points="{line}" fill="none" stroke="{COLOURS[engine]}" stroke-width="2"/>'
        yield from (f'<circle cx="{x}" cy="{y}" r="3" fill="{COLOURS[engine]}"/>' for x, y in points)


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{words}</text>'
