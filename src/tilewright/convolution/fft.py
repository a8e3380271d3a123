"""The algorithm `fft`, whose time hardly grows with the size of the kernel."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.geometry import Window
from tilewright.convolution.problem import Problem
from tilewright.convolution.transform_check import check_layer, margin_record, repair_panels, weight_sizes
from tilewright.convolution.windows import windows_record
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.fft import MIXING_TILE, FftOptions, fft, fft_weights
from tilewright.kernels.convolution.fft_butterflies import mirror_count, radices, tables
from tilewright.routines.packing import pack_panels, packed
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import maximum, minimum

# Kernels this short are common and Winograd is usually faster on them, so little time goes on choosing a tile.
_SHORT_KERNEL = 3
# The weights' spectrum, and one pair of tiles in each thread. No gain in time is worth more memory than this.
MOST_SPECTRUM_BYTES = 512 << 20
MOST_SCRATCH_BYTES = 128 << 20


class _Axis(NamedTuple):
    """One way to cut an axis into `tiles` of `length` points. The other fields are as in the kernel's `Tiles`."""

    length: int
    tiles: int
    outputs: int
    phases: int
    skip: int

    @classmethod
    def of(cls, length: int, out_size: int, taps: int, stride: int, dilation: int) -> "_Axis":
        common = math.gcd(stride, dilation)
        skip = stride // common
        phases = maximum(1, minimum(dilation // common, out_size))
        outputs = (length - taps) // skip + 1
        return cls(length, maximum(1, ceil_div(out_size, outputs * phases)) * phases, outputs, phases, skip)


class _Tiling(NamedTuple):
    """One way to cut an image into tiles."""

    axes: tuple[_Axis, ...]
    lengths: Shape
    points: int
    mirrors: int
    """The number of pairs of frequencies f and -f."""
    passes: int
    pairs: int
    """The number of pairs of tiles."""

    @classmethod
    def of(cls, axes: Sequence[_Axis]) -> "_Tiling":
        lengths = tuple(axis.length for axis in axes)
        passes = sum(len(radices(length)) for length in lengths)
        pairs = ceil_div(math.prod(axis.tiles for axis in axes), 2)
        return cls(tuple(axes), lengths, math.prod(lengths), mirror_count(lengths), passes, pairs)


class Fft(Algorithm):
    transforms = True

    def __init__(self, problem: Problem, target: Target) -> None:
        if not problem.depth:
            raise NotApplicable("the kernel is empty")
        if problem.depth == problem.channels:
            raise NotApplicable("a kernel of one tap has nothing to transform")
        super().__init__(problem, target)
        # The tiles follow from the shape of the weights, so `int` pins it if it is open.
        groups = int(problem.groups)
        channels = int(problem.channels)
        out_channels = int(problem.out_channels)
        self._taps = tuple(map(int, problem.window.taps))
        self._typical = problem.typical()
        self.depthwise = channels == out_channels == 1
        self.lanewise = self.depthwise and groups > 1
        # To the kernel, a depthwise layer is one group whose channels do not mix.
        if self.depthwise:
            self.groups = 1
            self.channels = groups
            self.out_channels = groups
        else:
            self.groups = groups
            self.channels = channels
            self.out_channels = out_channels
        self.lanes = target.lanes(problem.dtype)
        self.vectors = ceil_div(self.channels, self.lanes)
        self.panels = ceil_div(self.out_channels, self.lanes)
        self.tiling, self._cost = self._best_tiling()

    def cost(self) -> Cost:
        return self._cost

    def preparing_cycles(self) -> float:
        if self.problem.has_constant_weights:
            return 0
        tiling = self.tiling
        timings = self.target.timings
        butterflies = tiling.points * tiling.passes * timings.fft_pass_cycles
        one_filter = timings.fft_tile_cycles + butterflies + tiling.mirrors * timings.fft_mirror_cycles
        return super().preparing_cycles() + self.groups * self.panels * self._typical.channels * one_filter

    def _best_tiling(self) -> tuple[_Tiling, Cost]:
        """The cheapest tiling. Larger tiles overlap less, but their transforms and spectra cost more."""
        best = None
        data_bytes = self._typical.data_bytes
        for tiling in _tilings(self._typical.window):
            cost = self._estimate(tiling, data_bytes)
            if cost.weight_bytes > MOST_SPECTRUM_BYTES or cost.scratch_bytes > MOST_SCRATCH_BYTES:
                break
            if best is None or cost.cycles < best[1].cycles:
                best = tiling, cost
        if best is None:
            raise NotApplicable(
                f"it would need {cost.weight_bytes >> 20} MiB of spectra and {cost.scratch_bytes >> 20} of scratch, "
                f"and its limits are {MOST_SPECTRUM_BYTES >> 20} and {MOST_SCRATCH_BYTES >> 20}"
            )
        return best

    def _estimate(self, tiling: _Tiling, data_bytes: int) -> Cost:
        problem = self._typical
        target = self.target
        point_bytes = 2 * target.vector_bytes
        pairs = problem.batch * tiling.pairs
        weight_bytes = self.groups * self.panels * tiling.mirrors * problem.channels * point_bytes
        writing = self.panels * problem.pixels * target.timings.fft_write_cycles
        arithmetic = self.groups * (pairs * self._pair_cycles(tiling) + writing)
        if self.depthwise:
            return Cost(target, arithmetic, weight_bytes, data_bytes, tiling.points * point_bytes)
        block = self._block(tiling)
        if weight_bytes > self.groups * target.l2_bytes // 2:
            data_bytes += max(ceil_div(pairs, block) - 1, 0) * weight_bytes
        return Cost(target, arithmetic, weight_bytes, data_bytes, block * self._pair_bytes(tiling))

    def _pair_cycles(self, tiling: _Tiling) -> float:
        """The cycles to read one pair of tiles of one group, transform it, multiply it and transform it back."""
        target = self.target
        timings = self.target.timings
        fits_l2 = tiling.points * 2 * target.vector_bytes <= target.l2_bytes // 2
        pass_cycles = timings.fft_pass_cycles if fits_l2 else timings.fft_spilled_pass_cycles
        transform_cycles = tiling.points * tiling.passes * pass_cycles + 2 * timings.fft_tile_cycles
        reading = self.vectors * 2 * tiling.points * timings.fft_read_cycles
        step_cycles = MIXING_TILE.rows * MIXING_TILE.vectors / timings.multiply_adds
        summing = 0 if self.depthwise else self.channels * step_cycles + self.vectors * timings.fft_vector_cycles
        multiplying = self.panels * tiling.mirrors * (timings.fft_mirror_cycles + summing)
        return reading + (self.vectors + self.panels) * transform_cycles + multiplying

    def _pair_bytes(self, tiling: _Tiling) -> int:
        """The spectra of a pair's input channels, and of one vector of its sums."""
        return (self.vectors + 1) * tiling.points * 2 * self.target.vector_bytes

    def _block(self, tiling: _Tiling) -> int:
        """The pairs of tiles that pass over the weights together."""
        timings = self.target.timings
        return max(1, min(timings.fft_block_pairs, timings.fft_block_bytes // self._pair_bytes(tiling)))

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        window = self.problem.window
        lanes = self.lanes
        if not problem.pixels * self.out_channels:
            return
        # The lengths were chosen at the typical sizes. The number of tiles follows the real ones.
        axes = zip(self.tiling.lengths, window.out_size, self._taps, window.strides, window.dilations)
        tiling = _Tiling.of([_Axis.of(*axis) for axis in axes])
        plain_panels = self._plain_panels(planner, operands.weights)
        weights = self._spectrum(planner, operands.weights, plain_panels)
        epilogue, arguments = operands.bind(planner)
        block, panels = self._task(planner)
        ragged = bool(self.channels % lanes or self.out_channels % lanes)
        _, grid, outputs, phases, skips = zip(*tiling.axes)
        blocks = ceil_div(problem.batch * tiling.pairs, block)
        tasks = self.groups * blocks * ceil_div(self.panels, panels)
        check = self._check_record(planner, operands, plain_panels, block, tasks)
        planner.call(
            planner.kernel(
                fft, FftOptions(problem.dtype, window.rank, self.depthwise, self.lanewise, ragged, epilogue)
            ),
            tasks,
            x=operands.x,
            padding_pixel=operands.padding_pixel(planner, lanes),
            weights=weights,
            **self._transform_arguments(),
            tiles={"window": window.arguments(), "grid": grid, "outputs": outputs, "phases": phases, "skips": skips},
            channels=self.channels,
            out_channels=self.out_channels,
            check=check,
            spectra=self._planes(planner, 0 if self.depthwise else block * self.vectors),
            products=self._planes(planner, 1 if self.depthwise else block),
            task={"blocks": blocks, "height": block, "panels": panels},
            **arguments,
        )
        check_layer(planner, check["margin"])

    def _check_record(
        self, planner: Planner, operands: Operands, plain_panels: Array, block: int, tasks: int
    ) -> dict[str, Any]:
        """The fields of the kernel's `TileCheck`."""
        points = self.tiling.points
        dtype = self.problem.dtype
        windows = windows_record(planner, self.problem, operands)
        if self.lanewise:
            windows |= {"padding_pixel": operands.padding_pixel(planner, self.lanes), "run": 1}
        sizes = {} if self.lanewise else {"sizes": weight_sizes(planner, operands.weights, plain_panels)}
        return {
            "direct": {"windows": windows, "weights": plain_panels},
            **sizes,
            "margin": margin_record(planner, operands, tasks),
            "squares": planner.scratch((block, self.lanes), dtype),
            "doubtful": planner.scratch((points,), INT64),
            "occupied": planner.scratch((points, self.lanes), dtype),
        }

    def _task(self, planner: Planner) -> tuple[int, int]:
        """The pairs of tiles, and the vectors of output channels, that one task takes."""
        pairs = self._typical.batch * self.tiling.pairs
        units = self.groups * pairs * self.panels
        each = planner.share(units, self._cost.cycles / units, each_thread=4 if self.depthwise else 1)
        if self.depthwise:
            return min(pairs, each), max(1, each // pairs)
        # Tasks that share tiles each transform them, so channels are split only when there are too few tiles.
        block = max(1, min(self._block(self.tiling), pairs, each // self.panels))
        return ceil_div(pairs, ceil_div(pairs, block)), min(self.panels, each)

    def _plain_panels(self, planner: Planner, weights: Array) -> Array:
        """[group, panel, depth, column]"""
        if not self.depthwise:
            return repair_panels(planner, weights, self.lanes)
        last = weights.rank - 1
        return packed(planner, weights.transposed((last, *range(1, last), 0)), self.lanes)

    def _spectrum(self, planner: Planner, weights: Array, plain_panels: Array) -> Array:
        """[group, panel, pair of frequencies, channel, real and then imaginary lanes]"""
        tiling = self.tiling
        lanes = self.lanes
        taps = self._taps
        dtype = self.problem.dtype
        panels = self.groups * self.panels
        channels = self._typical.channels

        def transform(planner: Planner, out: Array) -> None:
            filters = plain_panels
            if filters.shape[-1] != lanes:
                filters = planner.empty((self.groups, self.panels, *taps, channels, lanes), dtype)
                pack_panels(planner, weights, filters)
            each = planner.share(panels * channels, tiling.points * tiling.passes * self.target.timings.fft_pass_cycles)
            planner.call(
                planner.kernel(fft_weights, dtype, len(taps)),
                ceil_div(panels * channels, each),
                x=filters.view((panels, *taps, channels, lanes)),
                out=out.view((panels, tiling.mirrors, channels, 2, lanes)),
                each=each,
                **self._transform_arguments(),
                plane=self._planes(planner, 1),
            )

        shape = (self.groups, self.panels, tiling.mirrors, channels, 2 * lanes)
        return planner.prepare(weights, ("fft", tiling.lengths, lanes), shape, transform)

    def _planes(self, planner: Planner, count: int) -> Array:
        numbers = self.tiling.points * 2 * self.lanes
        dtype = self.problem.dtype
        return planner.scratch((count, numbers), dtype, (odd_lines(numbers, dtype), 1))

    def _transform_arguments(self) -> dict[str, Any]:
        lengths = self.tiling.lengths
        dtype = self.problem.dtype
        return {"transform": transform_record(lengths, dtype), "mirrors": Array.of(tables(lengths, dtype).mirrors)}


def transform_record(lengths: Shape, dtype: np.dtype) -> dict[str, Any]:
    """The fields of a kernel's `Transform`."""
    passes, twiddles, _ = tables(lengths, dtype)
    return {
        "lengths": lengths,
        "points": math.prod(lengths),
        "passes": Array.of(passes),
        "twiddles": Array.of(twiddles),
    }


@lru_cache(maxsize=1024)
def _tilings(window: Window) -> tuple[_Tiling, ...]:
    """The tilings worth trying, from the smallest tile up."""
    choices = [_axis_choices(*axis) for axis in zip(window.out_size, window.taps, window.strides, window.dilations)]
    if max(window.taps) <= _SHORT_KERNEL:
        # All the axes grow together.
        steps = range(max(map(len, choices)))
        return tuple(_Tiling.of([axis[min(step, len(axis) - 1)] for axis in choices]) for step in steps)
    # One axis grows at a time: the one on which that saves the most tiles.
    doublings = []
    for number, axis in enumerate(choices):
        doublings += [(shorter.tiles / longer.tiles, number, longer) for shorter, longer in pairwise(axis)]
    axes = [axis[0] for axis in choices]
    tilings = [_Tiling.of(axes)]
    for _, number, longer in sorted(doublings, key=lambda doubling: -doubling[0]):
        if longer.length > axes[number].length:
            axes[number] = longer
            tilings.append(_Tiling.of(axes))
    return tuple(tilings)


@lru_cache(maxsize=1024)
def _axis_choices(out_size: int, taps: int, stride: int, dilation: int) -> tuple[_Axis, ...]:
    """The lengths worth trying on one axis. Past four kernels' length, doubling saves less than another pass costs."""
    choices = []
    length = 1 << (taps - 1).bit_length()
    while True:
        choices.append(axis := _Axis.of(length, out_size, taps, stride, dilation))
        if axis.tiles == axis.phases or length >= 4 * taps or taps == 1:
            return tuple(choices)
        length *= 2
