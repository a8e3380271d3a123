"""How the FFT finds the outputs of a tile that its rounding would harm, and replaces their sums.

An output that is far larger than the error is right. The rest are doubtful, and meet three tests, the cheapest first:
whether the window holds only zeros, whether a sample of its terms is large enough, and at last a direct sum.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Index, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.convolution.fft_tiles import Channels, Tile, Tiles
from tilewright.kernels.convolution.transform_check import (
    SQUARED_NORM,
    WINDOW_TOLERANCE,
    DirectSums,
    LayerMargin,
    add_mean_terms,
    least_square,
    magnitude,
)
from tilewright.kernels.loops import flat_index, nest, product
from tilewright.kernels.products.prefetch import Lookahead
from tilewright.kernels.products.sums import Sums

# The largest errors that were seen: over the input's size, which grows with the root of the channels, and over the
# largest result of the tile. The transforms round like 16 more channels.
_ERROR_OVER_INPUT = 2.5e-7
_ERROR_OVER_PEAK = 3e-7
_CHANNELS_OF_THE_TRANSFORMS = 16
# A term of the sample costs about ten of a direct sum, so the sample is this share of the taps, and a few more.
_TAPS_FOR_EACH_SAMPLE = 32
_LEAST_SAMPLES = 4
# Finding the windows of zeros costs about as much as this many taps of a direct sum, for each point of the tile.
_COUNTING_COST = 8
# Eight sums hide the latency of two FMA units.
_DIRECT_TILE = RegisterTile(rows=8, vectors=1)


def peak_of(plane: View, points: Index) -> Value:
    """The largest magnitude in each lane of a pair's results."""
    k = plane.k
    peaks = [k.variable(k.zeros(plane.dtype)) for _ in range(2)]
    with k.loop(points) as point:
        for part, largest in enumerate(peaks):
            largest.value = k.maximum(largest.value, magnitude(plane.vector(point, part, 0)))
    return k.maximum(peaks[0].value, peaks[1].value)


def least_safe_terms(margin: LayerMargin, mean_square: Value, channels: Value, peak: Value) -> Value:
    """Estimate a pair's error in each lane, note it in `margin`, and give the terms that an output needs to be safe.

    `mean_square` is the input's, times the sum of w², over all the `channels`.
    """
    k = peak.k
    least = least_square(peak.dtype)
    growth = (channels + _CHANNELS_OF_THE_TRANSFORMS).astype(peak.dtype)
    input_size = k.intrinsic("sqrt", mean_square * growth + least)
    error = input_size * _ERROR_OVER_INPUT + peak * _ERROR_OVER_PEAK
    # Results this small are redone, or are zeros. Their estimate comes from `least_square`, and says nothing.
    counts = peak > math.sqrt(least)
    margin.note_error(k.largest_lane(k.select(counts, error, 0.0)))
    return error * (1 / WINDOW_TOLERANCE)


class _LaneSums(Sums):
    """Sums in which each lane is a group of its own, with one channel."""

    def __init__(self, k: Builder, dtype: np.dtype, used_lanes: Value | None) -> None:
        super().__init__(k, OperandTypes.plain(dtype), _DIRECT_TILE)
        self._used_lanes = used_lanes

    def add_products(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        """Add one tap. The taps of several groups never lie end to end, so `depth` is 1."""
        weights = panel.vector(0, 0)
        for (total,), line in zip(self.rows, left):
            total.value = self.k.fma(line.vector(0, count=self._used_lanes), weights, total.value)


class Panel(NamedTuple):
    """One vector of output channels."""

    group: Value
    number: Value
    channels: Channels


class TileCheck:
    """A record: what judges the tiles of one task, and redoes their outputs.

    With `lanewise`, each lane is a group, and is judged by itself. Otherwise `sizes` is as `measure_weights` fills it.
    The scratch has the `squares` of each of the task's pairs, and for one tile its `doubtful` outputs and a vector for
    each point, `occupied`.
    """

    def __init__(self, k: Builder, dtype: np.dtype, rank: int, lanewise: bool, tiles: Tiles) -> None:
        lanes = k.target.lanes(dtype)
        self._direct = k.record("direct", DirectSums, dtype, rank, lanes)
        self._sizes = None if lanewise else k.tensor("sizes", dtype, 3)
        self.margin = k.record("margin", LayerMargin, dtype)
        self._squares = k.scratch("squares", dtype, 2)
        self._doubtful = k.scratch("doubtful", INT64, 1)
        self._occupied = k.scratch("occupied", dtype, 2)

        self._k = k
        self._dtype = dtype
        self._tiles = tiles

    def add_input(self, slot: Value, group: Value, vector: Value, squares: Value) -> None:
        """Count the sums of x² over a pair of tiles, for one vector of channels. A pair's vectors come in order."""
        k = self._k
        squares = squares * (1 / k.index(product(self._tiles.lengths)).astype(self._dtype)) + least_square(self._dtype)
        if self._sizes is None:
            squared_norms = k.variable(squares.like(least_square(self._dtype)))
            panel = self._direct.panel(group, vector)
            with k.loop(self._direct.windows.taps) as tap:
                weights = panel.vector(tap, 0)
                squared_norms.value = k.fma(weights, weights, squared_norms.value)
            self._squares.store(slot, 0, value=squares * squared_norms.value)
        else:
            first = vector * squares.lanes
            norms = self._sizes.vector(group, SQUARED_NORM, first, count=self._sizes.shape[-1] - first)
            earlier = k.select(vector > 0, self._squares.vector(slot, 0), 0.0)
            self._squares.store(slot, 0, value=k.fma(squares, norms, earlier))

    def least_terms(self, slot: Value, plane: View) -> Value:
        """For each lane of a pair's results, the terms that an output needs to be safe from the error."""
        k = self._k
        peak = peak_of(plane, product(self._tiles.lengths))
        mean_square = self._squares.vector(slot, 0)
        if self._sizes is not None:
            peak = k.largest_lane(peak).splat(peak.lanes)
            mean_square = k.sum_of_lanes(mean_square).splat(peak.lanes)
        return least_safe_terms(self.margin, mean_square, self._direct.windows.channels, peak)

    def repair(self, tile: Tile, results: View, panel: Panel, least_terms: Value) -> None:
        """Replace the sums of one tile, `results[point, lane]`, that cannot be trusted."""
        k = self._k
        tiles = self._tiles
        bias = self.margin.bias(panel.channels.first, panel.channels.used_lanes)
        doubts = k.variable(0)
        with tiles.outputs_of(tile) as (point, _):
            totals = results.vector(point, 0)
            self.margin.note_outputs(totals + bias)
            with k.when(~self._is_settled(magnitude(totals) > least_terms, panel)):
                self._doubtful.store(doubts.value, value=point)
                doubts.value += 1

        is_counted = doubts.value * self._direct.windows.taps > _COUNTING_COST * product(tiles.lengths)
        with k.when(is_counted):
            self._find_occupied_windows(tile, panel)
        failures = k.variable(0)
        with k.loop(doubts.value) as number:
            point = self._doubtful.load(number)
            # Zero times a weight that is not finite is NaN.
            is_empty = (least_terms < np.inf) & is_counted & self._occupied.vector(point, 0).equals(0)
            totals = k.select(is_empty, 0.0, results.vector(point, 0))
            results.store(point, 0, value=totals)
            is_right = is_empty | (magnitude(totals) > least_terms)
            with k.when(~self._is_settled(is_right, panel)):
                pixel = tiles.pixel_at(tile, point)
                with k.when(~self._has_large_terms(pixel, panel, is_right, least_terms)):
                    self._doubtful.store(failures.value, value=point)
                    failures.value += 1
        self._sum_directly(tile, results, panel, failures.value)

    def _is_settled(self, is_right: Value, panel: Panel) -> Value:
        """Whether a pixel passes, given the lanes that do. Filters that share a window need only one between them."""
        k = self._k
        used_lanes = panel.channels.used_lanes
        if self._sizes is not None:
            return k.any(is_right)
        return k.all(is_right if used_lanes is None else is_right | ~k.first_lanes(used_lanes, is_right.lanes))

    def _input_group(self, panel: Panel) -> Value:
        return panel.channels.first if self._sizes is None else panel.group

    def _has_large_terms(self, pixel: list[Value], panel: Panel, is_right: Value, least_terms: Value) -> Value:
        k = self._k
        direct = self._direct
        weights = direct.panel(panel.group, panel.number)

        def add_own_terms(terms: Value, line: View, tap: Value) -> Value:
            return terms + magnitude(line.vector(0, count=panel.channels.used_lanes) * weights.vector(tap, 0))

        def is_enough(terms: Value) -> Value:
            return self._is_settled(is_right | (terms > least_terms), panel)

        add_tap = add_own_terms if self._sizes is None else partial(add_mean_terms, self._sizes[panel.group])
        taps = k.index(direct.windows.taps)
        samples = k.minimum(taps // _TAPS_FOR_EACH_SAMPLE + _LEAST_SAMPLES, taps)
        return is_enough(direct.terms(pixel, self._input_group(panel), samples, add_tap, is_enough))

    def _find_occupied_windows(self, tile: Tile, panel: Panel) -> None:
        """Make `occupied[point]` 0 in the lanes whose window from that point on holds only zeros, and else positive."""
        k = self._k
        tiles = self._tiles
        windows = self._direct.windows
        lanes = k.target.lanes(self._dtype)
        with tiles.inputs_of(tile) as (point, line_from):
            if self._sizes is None:
                is_occupied = ~line_from(panel.channels.first).vector(0, count=panel.channels.used_lanes).equals(0)
            else:
                found = k.variable(k.constant(0, np.dtype(bool)))
                with k.loop(0, windows.channels, lanes) as channel:
                    line = line_from(panel.group * windows.channels + channel)
                    found.value |= ~k.all(line.vector(0, count=windows.channels - channel).equals(0))
                is_occupied = found.value.splat(lanes)
            self._occupied.store(point, 0, value=k.select(is_occupied, k.zeros(self._dtype) + 1.0, 0.0))

        # On each axis in turn, go backwards, and count down the taps since the last point that was occupied.
        for axis, (length, taps) in enumerate(zip(tiles.lengths, tiles.window.taps)):
            with nest(k, (*tiles.lengths[:axis], 1, *tiles.lengths[axis + 1 :])) as start:
                reach = k.variable(k.zeros(self._dtype))
                with k.loop(length) as step:
                    point = flat_index([*start[:axis], length - 1 - step, *start[axis + 1 :]], tiles.lengths)
                    is_occupied = self._occupied.vector(point, 0) > 0.0
                    reach.value = k.select(is_occupied, taps.astype(self._dtype), k.maximum(reach.value - 1.0, 0.0))
                    self._occupied.store(point, 0, value=reach.value)

    def _sum_directly(self, tile: Tile, results: View, panel: Panel, count: Value) -> None:
        """Redo the first `count` of the doubtful outputs, a register tile at a time."""
        k = self._k
        direct = self._direct

        def point(row: Index) -> Value:
            return self._doubtful.load(k.minimum(first + row, count - 1))

        with k.loop(0, count, _DIRECT_TILE.rows) as first:
            if self._sizes is None:
                sums: Sums = _LaneSums(k, self._dtype, panel.channels.used_lanes)
            else:
                sums = Sums(k, OperandTypes.plain(self._dtype), _DIRECT_TILE)
            weights = direct.panel(panel.group, panel.number)
            group = self._input_group(panel)
            direct.add_windows(sums, lambda row: self._tiles.pixel_at(tile, point(row)), group, weights)
            for row, (total,) in enumerate(sums.values()):
                results.store(point(row), 0, value=total)
