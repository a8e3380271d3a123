"""The algorithm `fft`, whose time hardly grows with the size of the kernel."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.geometry import Window
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.kernels.fft import MIXING_TILE, Spectral, fft, fft_weights
from tilewright.kernels.fft_butterflies import mirror_count, tables
from tilewright.routines.packing import pack_panels
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.memory import ceil_div, odd_lines
from tilewright.runtime.planner import Planner

# The cycle counts were fitted to twenty 1-D, 2-D and 3-D layers, over all their tile sizes, on Zen 3.
# One point of one pass of butterflies, in a tile that L2 holds and in a larger one.
_PASS_CYCLES, _SPILLED_PASS_CYCLES = 3.6, 6.0
# To read one vector of input into a tile, to write one of output, and to find where a tile lies.
_READ_CYCLES, _WRITE_CYCLES, _TILE_CYCLES = 4.0, 4.0, 100
# To start and store the sums of f and -f, and to go on to their next vector of input channels, which lies far away.
_MIRROR_CYCLES, _VECTOR_CYCLES = 10, 7
# Kernels this short are common and Winograd is usually faster on them, so little time goes on choosing a tile.
_SHORT_KERNEL = 3
# Four pairs of tiles use each weight for long enough to hide its way from memory, if their spectra stay in L3.
_MOST_PAIRS, _BLOCK_BYTES = 4, 4 << 20
# The weights' spectrum, and one pair of tiles in each thread. No gain in time is worth more memory than this.
_MOST_SPECTRUM_BYTES, _MOST_SCRATCH_BYTES = 512 << 20, 128 << 20


class _Axis(NamedTuple):
    """One way to cut an axis into `tiles`, in the terms of the kernel's class `_Tiles`."""

    length: int
    tiles: int
    outputs: int
    phases: int
    skip: int


class _Cut(NamedTuple):
    """One way to cut an image."""

    axes: tuple[_Axis, ...]
    lengths: Shape
    points: int
    mirrors: int
    passes: int
    pairs: int


class Fft(Algorithm):
    transforms = True

    def __init__(self, problem: Problem, target: Target) -> None:
        if not problem.depth:
            raise NotApplicable("the kernel is empty")
        if problem.depth == problem.channels:
            raise NotApplicable("a kernel of one tap has nothing to transform")
        super().__init__(problem, target)
        self.lanes = target.lanes(problem.dtype)
        self.depthwise = problem.channels == problem.out_channels == 1
        # To the kernel, a depthwise layer is one group whose channels do not mix.
        self.groups, self.channels, self.out_channels = (
            (1, problem.groups, problem.groups)
            if self.depthwise
            else (problem.groups, problem.channels, problem.out_channels)
        )
        self.vectors, self.panels = ceil_div(self.channels, self.lanes), ceil_div(self.out_channels, self.lanes)
        self.cut, self._cost = self._best_cut()

    def cost(self) -> Cost:
        return self._cost

    def _best_cut(self) -> tuple[_Cut, Cost]:
        """Larger tiles overlap less, until their transforms and the weights' spectrum cost more than that saves."""
        best, data_bytes = None, self.problem.data_bytes
        for cut in _cuts(self.problem.window):
            cost = self._estimate(cut, data_bytes)
            if cost.weight_bytes > _MOST_SPECTRUM_BYTES or cost.scratch_bytes > _MOST_SCRATCH_BYTES:
                break
            if best is None or cost.cycles < best[1].cycles:
                best = cut, cost
        if best is None:
            raise NotApplicable(
                f"it would need {cost.weight_bytes >> 20} MiB of spectra and {cost.scratch_bytes >> 20} of scratch, "
                f"and its limits are {_MOST_SPECTRUM_BYTES >> 20} and {_MOST_SCRATCH_BYTES >> 20}"
            )
        return best

    def _estimate(self, cut: _Cut, data_bytes: int) -> Cost:
        problem, target = self.problem, self.target
        point_bytes, pairs = 2 * target.vector_bytes, problem.batch * cut.pairs
        weight_bytes = self.groups * self.panels * cut.mirrors * problem.channels * point_bytes
        pass_cycles = _PASS_CYCLES if cut.points * point_bytes <= target.l2_bytes // 2 else _SPILLED_PASS_CYCLES
        transforms = (self.vectors + self.panels) * (cut.points * cut.passes * pass_cycles + 2 * _TILE_CYCLES)
        reading = self.vectors * 2 * cut.points * _READ_CYCLES
        step_cycles = MIXING_TILE.rows * MIXING_TILE.vectors / target.multiply_adds
        summing = 0 if self.depthwise else self.channels * step_cycles + self.vectors * _VECTOR_CYCLES
        mixing = self.panels * cut.mirrors * (_MIRROR_CYCLES + summing)
        writing = self.panels * problem.pixels * _WRITE_CYCLES
        arithmetic = self.groups * (pairs * (reading + transforms + mixing) + writing)
        if self.depthwise:
            return Cost(target, arithmetic, weight_bytes, data_bytes, cut.points * point_bytes)
        block, pair_bytes = self._block(cut), (self.vectors + 1) * cut.points * point_bytes
        if weight_bytes > self.groups * target.l2_bytes // 2:
            data_bytes += max(ceil_div(pairs, block) - 1, 0) * weight_bytes
        return Cost(target, arithmetic, weight_bytes, data_bytes, block * pair_bytes)

    def _block(self, cut: _Cut) -> int:
        """The pairs of tiles that pass over the weights together."""
        pair_bytes = (self.vectors + 1) * cut.points * 2 * self.target.vector_bytes
        return max(1, min(_MOST_PAIRS, _BLOCK_BYTES // pair_bytes))

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem, cut, lanes = self.problem, self.cut, self.lanes
        pairs = problem.batch * cut.pairs
        if not problem.pixels * self.out_channels:
            return
        weights = self._spectrum(planner, operands.weights)
        epilogue, arguments = operands.bind(planner)
        block, panels = self._task(planner, pairs)
        ragged = bool(self.channels % lanes or self.out_channels % lanes)
        _, grid, outputs, phases, skips = zip(*cut.axes)
        planner.call(
            planner.kernel(fft, Spectral(problem.dtype, problem.window.rank, self.depthwise, ragged, epilogue)),
            self.groups * ceil_div(pairs, block) * ceil_div(self.panels, panels),
            x=operands.x,
            zeros=operands.padding_pixel(planner, lanes),
            weights=weights,
            grid=grid,
            outputs=outputs,
            phases=phases,
            skips=skips,
            channels=self.channels,
            out_channels=self.out_channels,
            insists_on_finite=planner.finite,
            spectra=self._planes(planner, 0 if self.depthwise else block * self.vectors),
            products=self._planes(planner, 1 if self.depthwise else block),
            task={"block": block, "panels": panels},
            **self._transform_arguments(),
            window=problem.window.arguments(),
            **arguments,
        )

    def _task(self, planner: Planner, pairs: int) -> tuple[int, int]:
        """The pairs of tiles, and the vectors of output channels, that one task takes."""
        units = self.groups * pairs * self.panels
        each = planner.share(units, self._cost.cycles / units, each_thread=4 if self.depthwise else 1)
        if self.depthwise:
            return min(pairs, each), max(1, each // pairs)
        # Tasks that share tiles each transform them, so channels are split only when there are too few tiles.
        block = max(1, min(self._block(self.cut), pairs, each // self.panels))
        return ceil_div(pairs, ceil_div(pairs, block)), min(self.panels, each)

    def _spectrum(self, planner: Planner, weights: Array) -> Array:
        """[group, panel, pair of frequencies, channel, real and then imaginary lanes]"""
        problem, cut, lanes, taps = self.problem, self.cut, self.lanes, self.problem.window.taps
        panels, channels = self.groups * self.panels, problem.channels

        def transform(planner: Planner, out: Array) -> None:
            plain = planner.empty((self.groups, self.panels, *taps, channels, lanes), problem.dtype)
            last = weights.rank - 1
            pack_panels(planner, weights.transposed((last, *range(1, last), 0)) if self.depthwise else weights, plain)
            each = planner.share(panels * channels, cut.points * cut.passes * _PASS_CYCLES)
            planner.call(
                planner.kernel(fft_weights, problem.dtype, len(taps)),
                ceil_div(panels * channels, each),
                x=plain.view((panels, *taps, channels, lanes)),
                out=out.view((panels, cut.mirrors, channels, 2, lanes)),
                each=each,
                plane=self._planes(planner, 1),
                **self._transform_arguments(),
            )

        shape = (self.groups, self.panels, cut.mirrors, channels, 2 * lanes)
        return planner.prepare(weights, ("fft", cut.lengths, lanes), shape, transform)

    def _planes(self, planner: Planner, count: int) -> Array:
        numbers, dtype = self.cut.points * 2 * self.lanes, self.problem.dtype
        return planner.scratch((count, numbers), dtype, (odd_lines(numbers, dtype), 1))

    def _transform_arguments(self) -> dict[str, Any]:
        """What a kernel's `Transform` declares."""
        constants = tables(self.cut.lengths, self.problem.dtype)._asdict()
        arrays = {name: Array.of(table) for name, table in constants.items()}
        return {"lengths": self.cut.lengths, "points": self.cut.points, **arrays}


@lru_cache(maxsize=1024)
def _cuts(window: Window) -> tuple[_Cut, ...]:
    """The tiles worth trying, from the smallest up."""
    ladders = [_ladder(*axis) for axis in zip(window.out_size, window.taps, window.strides, window.dilations)]
    if max(window.taps) <= _SHORT_KERNEL:
        rungs = range(max(map(len, ladders)))
        return tuple([_cut([ladder[min(rung, len(ladder) - 1)] for ladder in ladders]) for rung in rungs])
    axes = [ladder[0] for ladder in ladders]
    cuts = [_cut(axes)]
    # One axis grows at a time: the one on which that saves the most tiles.
    steps = [(-a.tiles / b.tiles, n, b) for n, ladder in enumerate(ladders) for a, b in zip(ladder, ladder[1:])]
    for _, number, axis in sorted(steps):
        if axis.length > axes[number].length:
            axes[number] = axis
            cuts.append(_cut(axes))
    return tuple(cuts)


def _cut(axes: list[_Axis]) -> _Cut:
    lengths, tiles, *_ = zip(*axes)
    passes = sum([length.bit_length() // 2 for length in lengths])
    return _Cut(tuple(axes), lengths, math.prod(lengths), mirror_count(lengths), passes, ceil_div(math.prod(tiles), 2))


@lru_cache(maxsize=1024)
def _ladder(out_size: int, taps: int, stride: int, dilation: int) -> tuple[_Axis, ...]:
    """The lengths worth trying on one axis. Past four kernels' length, doubling saves less than another pass costs."""
    common = math.gcd(stride, dilation)
    phases, skip = max(1, min(dilation // common, out_size)), stride // common
    length, ladder = 1 << (taps - 1).bit_length(), list[_Axis]()
    while True:
        outputs = (length - taps) // skip + 1
        tiles = max(1, ceil_div(out_size, outputs * phases)) * phases
        ladder.append(_Axis(length, tiles, outputs, phases, skip))
        if tiles == phases or length >= 4 * taps or taps == 1:
            return tuple(ladder)
        length *= 2
