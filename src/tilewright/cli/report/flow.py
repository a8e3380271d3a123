"""Draws the graph of steps as a version history is drawn: a row for each step, and a lane for each live result."""

import itertools
from collections.abc import Sequence

from tilewright.cli.report.markup import Markup, tag
from tilewright.cli.report.profile import Row
from tilewright.runtime.step import Step

ROW_HEIGHT = 26
# Lanes close up when there are many, as in a DenseNet.
_LANE_WIDTH = 14
_MOST_WIDTH = 180
_MARGIN = 10


def sources(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the positions of the steps whose results it reads."""
    writers: dict[int, list[int]] = {}
    result = []
    for position, step in enumerate(steps):
        result.append(sorted({writer for tensor in step.reads for writer in writers.get(tensor, ())}))
        for tensor in step.writes:
            # A copy takes over from the tensor's earlier writers. The parts of a Concat add up.
            writers[tensor] = [position] if tensor in step.reads else [*writers.get(tensor, ()), position]
    return result


def lanes(edges: Sequence[Sequence[int]]) -> list[int]:
    """For each step, the lowest lane that is free. Its result keeps the lane until its last reader."""
    last_reader = {source: position for position, each in enumerate(edges) for source in each}
    busy_until: dict[int, int] = {}
    result = []
    for position in range(len(edges)):
        lane = next(lane for lane in itertools.count() if busy_until.get(lane, 0) <= position)
        busy_until[lane] = last_reader.get(position, position)
        result.append(lane)
    return result


def drawing(rows: Sequence[Row]) -> Markup:
    edges = sources([row.step for row in rows])
    places = lanes(edges)
    spacing = min(_LANE_WIDTH, _MOST_WIDTH / max(1, *places))
    points = [(_MARGIN + lane * spacing, (position + 0.5) * ROW_HEIGHT) for position, lane in enumerate(places)]
    # A reorder for another step has no tensor of its own in the graph, so it sits just above that step.
    for position in reversed(range(len(rows) - 1)):
        if not rows[position].step.writes:
            points[position] = (points[position + 1][0], points[position][1])
    lines = (_line(*points[source], *end) for each, end in zip(edges, points) for source in each)
    dots = (
        tag("circle", cx=x, cy=y, r=4.5, stroke=row.colour, fill=row.colour if row.step.writes else "white")
        for row, (x, y) in zip(rows, points)
    )
    size = {"width": 2 * _MARGIN + max(places) * spacing, "height": len(rows) * ROW_HEIGHT}
    return tag("svg", lines, dots, class_="flow", role="img", aria_label="Which step reads which", **size)


def _line(x: float, y: float, end_x: float, end_y: float) -> Markup:
    """A line that runs down the source's lane, and bends across to the reader in the last row."""
    bend = end_y - ROW_HEIGHT / 2
    return tag(
        "path", d=f"M{x:.1f} {y:.0f}V{end_y - ROW_HEIGHT:.0f}C{x:.1f} {bend} {end_x:.1f} {bend} {end_x:.1f} {end_y}"
    )
