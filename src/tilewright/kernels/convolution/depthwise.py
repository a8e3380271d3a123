"""Depthwise convolution, and groups of few channels: a vector holds the channels of one or more groups.

The sums in registers are a few neighbouring pixels of one line. Their windows overlap, so each input vector is loaded
once and meets several weights. A 2-D tile has a few such lines.

The quantised layers that `integer_depthwise.py` does not take are multiplied as floats here.

The same tile serves a layer of very few output channels, as a depthwise layer whose lanes are then added up.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from tilewright.jit import UINT8, Builder, Index, Value, Variable, View
from tilewright.kernels.convolution.sliding_tiles import TiledLayer, TileInput
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.loops import flat_index, nest, pieces
from tilewright.kernels.window import Sliding, inside


class DepthwiseOptions(NamedTuple):
    """`taps`, `stride` and `dilation` are those of the last axis."""

    input_type: np.dtype
    """The element type of the input: the same as the sums', or uint8."""
    sums_type: np.dtype
    rank: int
    taps: int
    stride: int
    dilation: int
    pixels: int
    """The output pixels on each line of a tile."""
    group: tuple[int, int] | None
    """The input and output channels of a group, if whole groups fit in a vector."""
    ragged: bool
    """Whether some vectors are only partly used."""
    epilogue: EpilogueOptions = EpilogueOptions()
    has_zero_point: bool = False
    """Whether the input's zero point has to be subtracted. After a ReLU it is known to be 0."""
    has_one_channel: bool = False
    """Whether each group has one input channel, which then needs no loop."""
    sums_lanes: bool = False
    """Whether a vector holds input channels, whose lanes are added up in the end to give one output channel."""

    def layer(self, k: Builder) -> "DepthwiseLayer":
        return DepthwiseLayer(k, self)


class _Channels(NamedTuple):
    """The channels of one vector. A count is None if it takes every lane."""

    first_in: Value
    count_in: Value | None
    first_out: Value
    count_out: Value | None


class _Line(NamedTuple):
    """One line of the input under a tile, for one input channel of each group."""

    pixels: View
    length: Index
    read: Callable[[View], Value]
    """Gives a pixel's value for each lane of the sums."""


class DepthwiseLayer(TiledLayer):
    def __init__(self, k: Builder, options: DepthwiseOptions) -> None:
        self.window = k.record("window", Sliding, options.rank)
        self._tile_lines = k.size("tile_lines")
        self._fetches_output = k.size("fetches_output") > 0
        self._groups = k.size("groups")
        self._channels = k.size("channels")
        self._out_channels = k.size("out_channels")
        weights = k.tensor("weights", options.sums_type, 5)
        self._zero_point = k.tensor("zero_point", UINT8, 1).load(0) if options.has_zero_point else None

        self._k = k
        self._options = options
        self._lanes = k.target.lanes(options.sums_type)
        self._width = self._lanes // max(options.group) * options.group[1] if options.group else self._lanes
        self._weights = weights.restrided(weights.shape, (*weights.strides[:3], self._width, 1))
        """[vector, line of taps, channel, tap, lane]"""
        lines: list[Index] = [self._tile_lines] if options.rank == 2 else [1] * (options.rank - 1)
        self.tile_shape = [*lines, options.pixels]

    def tile(
        self, x: TileInput, position: Sequence[Value], out: Output, first_row: Index, steps: Sequence[Index]
    ) -> None:
        k = self._k
        with k.loop(self._weights.shape[0]) as vector:
            if x.prefetch:
                x.prefetch(vector)
            if len(position) == 2:
                top, left = position
                with k.loop(k.minimum(self.window.out_size[0] - top, self._tile_lines)) as down:
                    self._line(x, [top + down, left], vector, out, first_row + down * steps[0], steps[1])
            else:
                self._line(x, position, vector, out, first_row, steps[-1])

    def _line(
        self, x: TileInput, position: Sequence[Value], vector: Value, out: Output, first_row: Index, row_step: Index
    ) -> None:
        """Compute one vector of channels on one line of a tile."""
        k = self._k
        window = self.window
        pixels = self._options.pixels
        *corner, left = window.corner(position)
        exists = [None, *(position[-1] + step < window.out_size[-1] for step in range(1, pixels))]
        channels = self._channels_of(vector)
        with k.when(self._fetches_output):
            for step in range(pixels, 2 * pixels):
                out.prefetch(first_row + step * row_step, channels.first_out, 1)
        sums = [k.variable(k.zeros(self._options.sums_type)) for _ in range(pixels)]
        with nest(k, window.taps[:-1]) as taps:
            place = [first + reach for first, reach in zip(corner, window.reach(taps))]
            weights = self._weights[vector, flat_index(taps, window.taps[:-1])]
            with k.when(inside([*place, k.index(0)], [*x.size[:-1], 1])):
                line = x.line(place).shifted(0, channels.first_in)
                self._add_channels(sums, line, x.size[-1], channels.count_in, weights, left)
        totals = [k.sum_of_lanes(total.value) if self._options.sums_lanes else total.value for total in sums]
        rows = [TileRow(first_row + step * row_step, [totals[step]], exists[step]) for step in range(pixels)]
        out.write_tile(rows, channels.first_out, channels.count_out)

    def _add_channels(
        self, sums: list[Variable], pixels: View, length: Index, count: Value | None, weights: View, left: Value
    ) -> None:
        """Add one line of taps, for each input channel of a group."""
        if self._options.sums_lanes:
            with self._k.loop(weights.shape[0]) as vector:
                first = vector * self._lanes
                left_over = self._channels - first if self._options.ragged else None
                line = _Line(pixels, length, lambda pixel: pixel.vector(first, count=left_over))
                self._add_line(sums, line, weights[vector], left)
        elif self._options.group is None:
            with nullcontext(0) if self._options.has_one_channel else self._k.loop(self._channels) as c:
                line = _Line(pixels, length, lambda pixel: self._number(pixel.load(c)).splat(self._lanes))
                self._add_line(sums, line, weights[c], left)
        else:
            for channel in range(self._options.group[0]):
                line = _Line(pixels, length, self._group_reader(channel, count))
                self._add_line(sums, line, weights[channel], left)

    def _add_line(self, sums: list[Variable], line: _Line, weights: View, left: Value) -> None:
        """Add a line's taps in runs, each as long as the registers allow."""
        run = self._k.target.depthwise_taps
        dilation = self._options.dilation
        whole = self._options.taps // run * run
        if whole:
            with self._k.loop(0, whole, run) as tap:
                self._add_run(sums, line, weights.shifted(tap), left + tap * dilation, run)
        if whole < self._options.taps:
            self._add_run(sums, line, weights.shifted(whole), left + whole * dilation, self._options.taps - whole)

    def _add_run(self, sums: list[Variable], line: _Line, weights: View, left: Value, taps: int) -> None:
        """Hold `taps` weights in registers, and load each pixel under them once."""
        k = self._k
        options = self._options
        count = None if self._width == self._lanes else k.index(self._width)
        factors = [weights.vector(tap, 0, count=count) for tap in range(taps)]
        products_by_column: dict[int, list[tuple[Variable, Value]]] = defaultdict(list)
        for step, total in enumerate(sums):
            for tap, factor in enumerate(factors):
                products_by_column[step * options.stride + tap * options.dilation].append((total, factor))

        # Otherwise LLVM keeps an address for each column on the stack, and moves them all in each enclosing loop.
        under_tile = line.pixels.shifted(left).in_register()

        def add_columns(known_inside: range) -> None:
            for column, products in sorted(products_by_column.items()):
                with nullcontext() if column in known_inside else k.when((left + column).within(line.length)):
                    value = line.read(under_tile[column])
                    for total, factor in products:
                        total.value = k.fma(value, factor, total.value)

        # Padding is seldom wider than half a window, so most tiles test only their outermost columns.
        margin = ((taps - 1) * options.dilation + 1) // 2
        middle = range(margin, max(products_by_column) + 1 - margin)
        is_middle_inside = (left + middle.start >= 0) & (left + middle.stop <= line.length)
        with k.when(is_middle_inside):
            add_columns(middle)
        with k.when(~is_middle_inside):
            add_columns(range(0))

    def _channels_of(self, vector: Value) -> _Channels:
        k = self._k
        options = self._options
        lanes = self._lanes
        if options.sums_lanes:
            return _Channels(vector // self._out_channels * self._channels, None, vector, None)
        if options.group is None:
            group, part = k.unravel(vector, (0, pieces(self._out_channels, lanes)))
            count = self._out_channels - part * lanes if options.ragged else None
            return _Channels(group * self._channels, None, group * self._out_channels + part * lanes, count)
        most = lanes // max(options.group)
        groups = k.minimum(self._groups - vector * most, most) if options.ragged else k.index(most)
        count_in, count_out = (groups * n if options.ragged or most * n < lanes else None for n in options.group)
        return _Channels(vector * (most * options.group[0]), count_in, vector * self._width, count_out)

    def _group_reader(self, channel: int, count: Value | None) -> Callable[[View], Value]:
        """Reads this channel of each group into all the lanes of that group's outputs."""
        assert self._options.group is not None
        inputs, outputs = self._options.group
        lanes = self._lanes
        order = [min(lane // outputs * inputs + channel, lanes - 1) for lane in range(lanes)]
        return lambda pixel: self._number(pixel.vector(0, count=count, lanes=lanes)).shuffle(order)

    def _number(self, stored: Value) -> Value:
        """What a stored value counts for in a sum."""
        if self._zero_point is None:
            return stored.astype(self._options.sums_type)
        return stored.astype(self._options.sums_type) - self._zero_point.astype(self._options.sums_type)
