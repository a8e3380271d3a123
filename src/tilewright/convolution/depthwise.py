"""The algorithm `depthwise`, for groups that are too small to fill a register tile."""

import math
from abc import abstractmethod
from typing import Any

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.kernels.convolution import depthwise_columns
from tilewright.kernels.convolution.depthwise import DepthwiseOptions
from tilewright.kernels.convolution.depthwise_columns import ColumnOptions
from tilewright.kernels.convolution.sliding_tiles import LayerOptions, depthwise
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.routines.elementwise import reshaped
from tilewright.routines.packing import converted, pack_panels
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, minimum, typical

# With more channels in a group, the register tile is always the better loop.
_MOST_CHANNELS = 32
# float32 holds every whole number up to 2**24, and so every sum of this many products of two bytes.
_MOST_EXACT_TERMS = (1 << 24) // (255 * 255)
# Taller tiles were no faster, and would leave a small map too few of them for its threads.
_MOST_LINES = 4
# A tile that is made by columns starts anew for each vector, which takes about as long as two columns.
_MOST_COLUMNS = 64


class SlidingTiles(Algorithm):
    """An algorithm on the depthwise kernel, whose tile is a few neighbouring pixels with all their channels."""

    tile_lines: int = 1
    tile_pixels: int
    """The lines of a tile, and its pixels on each. Only a 2-D layer may have several lines."""

    @property
    def tiles_in_line(self) -> int:
        return ceil_div(self.problem.window.out_size[-1], self.tile_pixels)

    def tiles_down(self, threads: int) -> int:
        """The rows of tiles in one image."""
        return ceil_div(math.prod(self.problem.window.out_size[:-1]), self.tile_lines)

    def tiles(self, threads: int) -> int:
        return self.problem.batch * self.tiles_down(threads) * self.tiles_in_line

    @abstractmethod
    def tile_cycles(self) -> float: ...

    @abstractmethod
    def options(self, epilogue: EpilogueOptions) -> LayerOptions: ...

    @abstractmethod
    def record(self, planner: Planner, weights: Array, zero_point: Array | None) -> dict[str, Any]:
        """The fields of a kernel's `TiledLayer`."""

    def cost(self) -> Cost:
        problem = self.problem
        lines = problem.batch * math.prod(problem.window.out_size[:-1])
        cycles = lines * self.tiles_in_line * self.tile_cycles() / self.tile_lines
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        layer = self.record(planner, operands.weights, operands.zero_point)
        epilogue, arguments = operands.bind(planner)
        tiles = self.tiles(planner.threads)
        each = planner.share(tiles, self.tile_cycles())
        kernel = planner.kernel(depthwise, self.options(epilogue))
        arguments |= {"x": operands.x, "layer": layer, "each": each, "streamed": self._streamed_lines(operands.x)}
        planner.call(kernel, ceil_div(tiles, each), **arguments)

    def _streamed_lines(self, x: Array) -> int:
        """The cache lines to fetch with each of a tile's passes over channels."""
        return 0


class FloatTiles(SlidingTiles):
    """Sliding tiles that multiply floats."""

    vectors: int
    """The vectors of sums that each pixel has."""
    steps: int
    """The vectors of weights that each tap adds to one of them."""

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        window = problem.window
        self.lanes = target.lanes(problem.float_type)
        self.tile_pixels = _tile_pixels(window.out_size[-1], target)
        self._options = DepthwiseOptions(
            input_type=problem.dtype,
            sums_type=problem.float_type,
            rank=window.rank,
            taps=window.taps[-1],
            stride=window.strides[-1],
            dilation=window.dilations[-1],
            pixels=self.tile_pixels,
            group=None,
            ragged=False,
            has_zero_point=problem.quantisation is not None and problem.quantisation.zero_point != 0,
        )

    def tile_cycles(self) -> float:
        problem = self.problem
        options = self._options
        timings = self.target.timings
        pixels = self.tile_pixels
        run = min(options.taps, self.target.depthwise_taps)
        loads_in_run = min(pixels * run, (pixels - 1) * options.stride + (run - 1) * options.dilation + 1)
        loads = loads_in_run * options.taps / max(run, 1)
        products = pixels * options.taps
        # Each load takes a further instruction for its address.
        issuing = (products + 2 * loads + options.taps) / timings.instructions_per_cycle
        slowest = max(products / timings.multiply_adds, loads * timings.depthwise_load_cycles, issuing)
        line = timings.depthwise_line_cycles + slowest
        lines = math.prod(problem.window.taps[:-1]) * self.steps
        return self.tile_lines * self.vectors * (timings.depthwise_tile_cycles + lines * line)

    def _streamed_lines(self, x: Array) -> int:
        """The cache lines to fetch with each vector of a tile. That saved about 15% on maps that outgrow L2."""
        problem = self.problem.typical()
        target = self.target
        # Where the pixels are a part of wider ones, or the stride skips some, whole lines would be fetched in vain.
        pixel_bytes = typical(x.strides[-2]) * x.dtype.itemsize
        is_dense = 0 < pixel_bytes < 1.5 * problem.groups * problem.channels * x.dtype.itemsize
        skips = any(stride > taps for stride, taps in zip(problem.window.strides, problem.window.taps))
        if problem.input_bytes <= target.l2_bytes or skips or not is_dense:
            return 0
        tile_bytes = self.tile_pixels * problem.window.strides[-1] * pixel_bytes
        return ceil_div(tile_bytes, target.line_bytes * max(typical(self.vectors), 1))

    def options(self, epilogue: EpilogueOptions) -> LayerOptions:
        return self._options._replace(epilogue=epilogue)

    def record(self, planner: Planner, weights: Array, zero_point: Array | None) -> dict[str, Any]:
        problem = self.problem
        fields = {
            "window": problem.window.arguments(),
            "tile_lines": self.tile_lines,
            # On maps that outgrow L2 that saved a quarter of the time. On small ones it gained nothing.
            "fetches_output": int(problem.typical().output_bytes > self.target.l2_bytes),
            "groups": problem.groups,
            "channels": problem.channels,
            "out_channels": problem.out_channels,
            "weights": self._packed(planner, weights),
        }
        if zero_point is not None and self._options.has_zero_point:
            fields["zero_point"] = zero_point.view((1,))
        return fields

    @abstractmethod
    def _packed(self, planner: Planner, weights: Array) -> Array:
        """[vector, line of taps, step, tap, lane]"""


class Depthwise(FloatTiles):
    takes_integers = True

    def __init__(self, problem: Problem, target: Target) -> None:
        if problem.channels != 1 and (problem.groups == 1 or not 0 < problem.channels <= _MOST_CHANNELS):
            raise NotApplicable(
                f"it needs 1 input channel in each group, or several groups of up to {_MOST_CHANNELS}, "
                f"and this has groups={problem.groups} of {problem.channels}"
            )
        if problem.quantisation and problem.depth > _MOST_EXACT_TERMS:
            raise NotApplicable(f"its sums of bytes are exact only up to {_MOST_EXACT_TERMS} terms")
        super().__init__(problem, target)
        group = (problem.channels, problem.out_channels)
        lanes = self.lanes
        self.groups_in_vector = lanes // max(group) if problem.groups > 1 and max(group) < lanes else 0
        if self.groups_in_vector:
            self.vectors = ceil_div(problem.groups, self.groups_in_vector)
            is_ragged = problem.groups % self.groups_in_vector != 0
        else:
            self.vectors = problem.groups * ceil_div(problem.out_channels, lanes)
            is_ragged = problem.out_channels % lanes != 0
        self.steps = problem.channels
        self.tile_lines = _tile_lines(problem, target)
        self._options = self._options._replace(
            group=group if self.groups_in_vector else None,
            ragged=is_ragged,
            has_one_channel=bool(problem.channels == 1),
        )

    def suits_columns(self) -> bool:
        """Whether the layer can be a `DepthwiseByColumns`, which is faster and gives the same bits."""
        problem = self.problem
        window = problem.window
        is_small = window.taps == (depthwise_columns.TAPS,) * 2 and window.dilations == (1, 1)
        is_plain = self._options.group == (1, 1) and not problem.quantisation
        fits = self.target.registers >= depthwise_columns.REGISTERS and self.tile_lines == depthwise_columns.LINES
        return is_small and is_plain and fits and window.strides in ((1, 1), (2, 2))

    def _packed(self, planner: Planner, weights: Array) -> Array:
        """[vector, line of taps, channel, tap, lane]"""
        problem = self.problem
        rank = self.problem.window.rank
        dtype = self.problem.float_type
        width = self.groups_in_vector * problem.out_channels or self.target.lanes(dtype)

        def pack(planner: Planner, out: Array) -> None:
            # From [group, *taps, channel, out channel] to [group, *lines, channel, tap, out channel].
            source = converted(planner, weights, dtype).transposed((*range(rank), rank + 1, rank, rank + 2))
            if self.groups_in_vector:
                source = source.transposed((*range(1, rank + 2), 0, rank + 2))
                source = reshaped(planner, source, (1, *source.shape[:-2], problem.groups * problem.out_channels))
            groups, *middle, _ = source.shape
            pack_panels(planner, source, out.view((groups, self.vectors // groups, *middle, width)))

        shape = (self.vectors, math.prod(problem.window.taps[:-1]), problem.channels, self._options.taps, width)
        return planner.prepare(weights, ("depthwise", width), shape, pack, dtype)


class DepthwiseByColumns(Depthwise):
    """A layer that `suits_columns`, on the tile of `depthwise_columns.py`."""

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        width = max(typical(problem.window.out_size[1]), 1)
        self.tile_pixels = ceil_div(width, ceil_div(width, _MOST_COLUMNS))

    def tiles_down(self, threads: int) -> int:
        """A tile may be one line lower, which lets the threads have equally many."""
        fewest = super().tiles_down(threads)
        return minimum(round_up(fewest, threads), ceil_div(self.problem.window.out_size[0], self.tile_lines - 1))

    def tile_cycles(self) -> float:
        timings = self.target.timings
        column = self.tile_lines * self.problem.depth / timings.multiply_adds + timings.depthwise_line_cycles
        return self.vectors * (timings.depthwise_tile_cycles + self.tile_pixels * column)

    def options(self, epilogue: EpilogueOptions) -> LayerOptions:
        return ColumnOptions(self.problem.dtype, self._options.stride, self._options.ragged, epilogue)

    def record(self, planner: Planner, weights: Array, zero_point: Array | None) -> dict[str, Any]:
        return {
            "window": self.problem.window.arguments(),
            "tile_pixels": self.tile_pixels,
            "tiles_down": self.tiles_down(planner.threads),
            "channels": self.problem.groups,
            "weights": self._packed(planner, weights).view((self.vectors, self.problem.depth, self.lanes)),
        }


def float_depthwise(problem: Problem, target: Target) -> Depthwise:
    """The layer on the fastest tile that multiplies floats."""
    general = Depthwise(problem, target)
    return DepthwiseByColumns(problem, target) if general.suits_columns() else general


def _tile_lines(problem: Problem, target: Target) -> int:
    """Each vector of channels goes down a few lines while their input is in L1, which saved a fifth of the time.

    A band keeps those lines whole, so they must fit in a quarter of L2.
    """
    if problem.window.rank != 2:
        return 1
    usual = problem.typical()
    height, width = usual.window.out_size
    line_bytes = width * usual.groups * usual.out_channels * usual.dtype.itemsize
    return max(min(_MOST_LINES, height, target.l2_bytes // 4 // max(line_bytes, 1)), 1)


def _tile_pixels(width: int, target: Target) -> int:
    """The target's tile, or one that is an eighth shorter, if that leaves fewer pixels unused at the end of a line."""
    usual = target.depthwise_pixels
    if is_open(width):
        return usual
    return min(usual, usual - usual // 8, key=lambda pixels: round_up(int(width), pixels))
