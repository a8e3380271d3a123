"""Depthwise convolution with a 3x3 window, whose weights all stay in registers.

The sums are one column of a tile, for one vector of channels. That column moves along the tile's lines and keeps the
inputs that the next one needs, so each input is loaded once. Taps are added in the order of `depthwise.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, Value, View
from tilewright.kernels.convolution.sliding_tiles import TiledLayer, TileInput
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.window import Sliding

TAPS = 3
LINES = 4
REGISTERS = 31
"""9 weights, 4 sums, and the 18 inputs under them."""
# In a network the weights come from afar. Fetching them ahead made layers on maps of 7 to 28 lines 5 to 10% faster.
_VECTORS_AHEAD = 3


class ColumnOptions(NamedTuple):
    input_type: np.dtype
    stride: int
    """The stride of both axes, which is 1 or 2."""
    ragged: bool
    """Whether the last vector is only partly used."""
    epilogue: EpilogueOptions = EpilogueOptions()

    @property
    def sums_type(self) -> np.dtype:
        return self.input_type

    @property
    def rank(self) -> int:
        return 2

    def layer(self, k: Builder) -> "ColumnLayer":
        return ColumnLayer(k, self)


class ColumnLayer(TiledLayer):
    def __init__(self, k: Builder, options: ColumnOptions) -> None:
        self.window = k.record("window", Sliding, 2)
        self.tile_shape = [LINES, k.size("tile_pixels")]
        self._tiles_down = k.size("tiles_down")
        self._channels = k.size("channels")
        weights = k.tensor("weights", options.sums_type, 3)

        self._k = k
        self._options = options
        self._lanes = lanes = k.target.lanes(options.sums_type)
        self._weights = weights.restrided(weights.shape, (TAPS * TAPS * lanes, lanes, 1))
        """[vector, tap, lane]"""
        self._zeros = k.local(options.input_type, lanes)
        self._zeros.store(0, value=k.zeros(options.input_type))

    def grid(self, batch: Index) -> tuple[Index, ...]:
        return batch, self._tiles_down, super().grid(batch)[2]

    def position(self, tile: Sequence[Value]) -> list[Value]:
        """The lines are spread evenly over the tiles, so that equal numbers of tiles are equal shares of the map."""
        return [tile[0] * self.window.out_size[0] // self._tiles_down, tile[1] * self.tile_shape[1]]

    def for_tile(self, tile: Sequence[Value]) -> TiledLayer:
        return self.above(self.position([tile[0] + 1, tile[1]])[0])

    def tile(
        self, x: TileInput, position: Sequence[Value], out: Output, first_row: Index, steps: Sequence[Index]
    ) -> None:
        k = self._k
        stride = self._options.stride
        height, width = self.window.out_size
        top, left = self.window.corner(position)
        columns = k.minimum(width - position[1], self.tile_shape[1])
        exists = [None, *(position[0] + down < height for down in range(1, LINES))]
        lines = [(x.line([top + down]), (top + down).within(x.size[0])) for down in range(_span(LINES, stride))]
        # A pass is too long for one call of `x.prefetch`, so each column fetches its own share.
        unread = self._next_tile_lines(x, position, columns) if x.prefetch else []
        with k.loop(self._weights.shape[0]) as vector:
            channel = vector * self._lanes
            count = self._channels - channel if self._options.ragged else None
            weights = [self._weights.vector(vector, tap, 0) for tap in range(TAPS * TAPS)]
            for tap in range(TAPS * TAPS):
                self._weights.prefetch(vector + _VECTORS_AHEAD, tap, 0)
            reader = _Reader([self._or_zeros(*line, left, channel) for line in lines], left, x.size[1], count)
            kept = [[k.variable(value) for value in reader.next_column()] for _ in range(TAPS - stride)]
            with k.loop(columns, is_hot=True) as column:
                self._prefetch(unread, vector * columns + column)
                inputs = [[each.value for each in held] for held in kept]
                inputs += [reader.next_column() for _ in range(stride)]
                row = first_row + column * steps[1]
                sums = _column_sums(inputs, weights, stride)
                rows = [TileRow(row + down * steps[0], [sums[down]], exists[down]) for down in range(LINES)]
                out.write_tile(rows, channel, count)
                for held, values in zip(kept, inputs[stride:]):
                    for each, value in zip(held, values):
                        each.value = value

    def _next_tile_lines(self, x: TileInput, position: Sequence[Value], columns: Value) -> list[View]:
        """The lines of input that the next tile is the first to read, from its first window on."""
        k = self._k
        stride = self._options.stride
        line, pixel = position
        is_last = pixel + columns >= self.window.out_size[1]
        top, left = self.window.corner([k.select(is_last, line + LINES, line), k.select(is_last, 0, pixel + columns)])
        return [x.line([top + down]).shifted(left) for down in range(TAPS - stride, _span(LINES, stride))]

    def _prefetch(self, lines: list[View], step: Value) -> None:
        """Fetch as much of each line as a column reads, in the order of memory. Large maps gained up to a half."""
        share = self._options.stride * self._lanes
        for line in lines:
            for skip in range(0, share, self._k.target.line_bytes // line.dtype.itemsize):
                line.prefetch(0, step * share + skip)

    def _or_zeros(self, line: View, is_inside: Value, pixel: Value, channel: Value) -> View:
        """A line from this pixel and channel on. In the padding, all its pixels lie on one vector of zeros."""
        start = line.shifted(pixel, channel).where(is_inside, self._zeros)
        return start.restrided(line.shape, (self._k.select(is_inside, line.strides[0], 0), 1))


class _Reader:
    """Reads one vector from each of some lines, column after column. The lines start at the column `first`."""

    def __init__(self, lines: list[View], first: Value, width: Index, count: Value | None) -> None:
        self._k = first.k
        self._lines = lines
        self._first = first
        self._width = width
        self._count = count
        self._done = self._k.variable(0)

    def next_column(self) -> list[Value]:
        k = self._k
        place = self._done.value
        self._done.value = place + 1
        vectors = [k.variable(k.zeros(line.dtype)) for line in self._lines]
        with k.when((self._first + place).within(self._width)):
            for vector, line in zip(vectors, self._lines):
                vector.value = line.vector(place, 0, count=self._count)
        return [vector.value for vector in vectors]


def _span(lines: int, stride: int) -> int:
    """The lines of input under so many lines of output."""
    return (lines - 1) * stride + TAPS


def _column_sums(inputs: list[list[Value]], weights: list[Value], stride: int) -> list[Value]:
    """The sums of one column of windows, from inputs[column][line]."""
    k = weights[0].k
    sums = [k.zeros(weights[0].dtype)] * LINES
    for tap, weight in enumerate(weights):
        down, across = divmod(tap, TAPS)
        sums = [k.fma(inputs[across][line * stride + down], weight, total) for line, total in enumerate(sums)]
    return sums
