"""Fetches memory ahead from inside the register tile's inner loop, where the load ports have time to spare."""

from typing import NamedTuple

from tilewright.jit import UINT8, Builder, Index, Value, View
from tilewright.kernels.loops import pieces


class Stream(NamedTuple):
    """Memory to fetch: from `start` on, `pace` bytes in each step of a sum."""

    start: View
    pace: Value


class Lookahead:
    """Walks along a stream, one step for each call of `advance`. A step asks for at most `lines` cache lines."""

    def __init__(self, k: Builder, stream: Stream, lines: int = 1) -> None:
        self._start = stream.start.as_line(UINT8)
        self._lines = lines
        self._line_bytes = k.target.line_bytes
        self._pace = k.minimum(stream.pace, lines * self._line_bytes)
        self._position = k.variable(0)

    def advance(self) -> None:
        for line in range(self._lines):
            self._start.prefetch(self._position.value + line * self._line_bytes)
        self._position.value += self._pace


def next_panel(panel: View, tiles: Value, terms: int = 1) -> Stream:
    """The panel of weights after this one, at a pace that gets all of it while `tiles` tiles use this one.

    Large layers read their weights from main memory. Without this, a panel's first tile waits for the whole panel.
    """
    depth, width = panel.shape
    step_bytes = width * terms * panel.dtype.itemsize
    return Stream(panel.moved(depth * width), pieces(step_bytes, tiles))


class NextInput(NamedTuple):
    """The `length` elements of input that the next block will read. The length is 0 where weights matter more."""

    start: View
    length: Value

    def part(self, number: Value, count: Value) -> "NextInput":
        """One of `count` equal parts of the input."""
        length = self.length // count
        return NextInput(self.start.moved(number * length), length)

    def share(self, k: Builder, panel: Value, panels: Index, steps: Value, otherwise: Stream) -> Stream:
        """The part to fetch during one of a block's `panels`, each of `steps` steps; or with no input, `otherwise`."""
        pace = pieces(self.length * self.start.dtype.itemsize, k.maximum(steps * panels, 1))
        start = self.start.as_line(UINT8).moved(panel * steps * pace)
        has_input = self.length > 0
        return Stream(start.where(has_input, otherwise.start), k.select(has_input, pace, otherwise.pace))
