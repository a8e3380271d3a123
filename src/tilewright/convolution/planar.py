"""The algorithm `planar`, which reads the weights where they lie, and packs the pixels instead."""

import math
from abc import abstractmethod
from typing import Any

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.geometry import Window
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.kernels.convolution.planar import PlanarOptions, planar
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.routines.elementwise import as_rows, copy, reordered, with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.tiling import MOST_UNBROKEN_TERMS
from tilewright.runtime.array import Array, is_always_one
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

# A vector of pixels is picked from as many vectors of the input as the stride is long.
_MOST_STRIDE = 4
# Short sums get a block of several tiles' width, whose rows are then written in longer runs.
_MOST_TILES_IN_L1 = 8
_MOST_TILES_IN_L2 = 3


class OnPlanes(Algorithm):
    """An algorithm whose kernel reads and writes planes. Its operands may have any layout, at the price of reorders."""

    interleaves = False

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        if not problem.depth:
            raise NotApplicable("the kernel is empty")
        self.lanes = target.lanes(problem.dtype)

    def preparing_cycles(self) -> float:
        """Nothing is charged for the weights, which these kernels read without packing them into panels."""
        return 0

    def lower(self, planner: Planner, operands: Operands) -> None:
        rank = operands.x.rank
        order = (0, rank - 1, *range(1, rank - 1))
        x = with_rows(planner, operands.x.transposed(order))
        out = operands.out.transposed(order)
        planes = out if out.is_dense() else planner.empty(out.shape, out.dtype)
        epilogue = operands.epilogue.transposed(operands.out.shape, order)
        epilogue_options, arguments = _bind(planner, epilogue, planes, x, operands.weights)
        if planes.size:
            self.call(planner, x, operands, epilogue_options, arguments)
        copy(planner, planes, out)

    @abstractmethod
    def call(
        self, planner: Planner, x: Array, operands: Operands, epilogue_options: EpilogueOptions, out: dict[str, Any]
    ) -> None:
        """`x` is [batch, channel, *space], and `out` is the argument of that name. Both replace those of `operands`."""


def _bind(planner: Planner, epilogue: Epilogue, out: Array, *sources: Array) -> tuple[EpilogueOptions, dict[str, Any]]:
    """As `Epilogue.bind`, for an output with one row for each plane. The weights are among the `sources`."""
    batch, channels, *size = out.shape
    shape = (batch * channels, math.prod(size))

    def by_plane(operand: Array) -> Array:
        if all(is_always_one(n) or stride == 0 for n, stride in zip(size, operand.strides[2:])):
            # A bias is repeated for each image, not for each pixel.
            numbers = operand.restrided(operand.shape[:2], operand.strides[:2])
            return (numbers.reshaped(shape[:1]) or reordered(planner, numbers)).view((shape[0], 1))
        return as_rows(planner, operand, shape)

    return Epilogue(epilogue.formula, tuple(map(by_plane, epilogue.operands))).bind(planner, out.view(shape), *sources)


class PlanarProduct(OnPlanes):
    """The weights times the patch matrix, in depth blocks of `block_channels`, whose sums are then added up.

    With `taps_first`, the terms come in the order of `direct`, for which the weights are copied. If not, they come
    as OIX weights lie.
    """

    def __init__(self, problem: Problem, target: Target, block_channels: int, taps_first: bool = False) -> None:
        super().__init__(problem, target)
        if shuffled_stride(problem.window) is None:
            raise NotApplicable(f"its stride on the last axis may be at most {_MOST_STRIDE}")
        # The blocks follow from the shape of the weights, so `int` pins it if it is open.
        self.tile = target.gemm_tiles[0]
        self.taps = int(math.prod(problem.window.taps))
        self.block_channels = min(int(block_channels), int(problem.channels))
        self.taps_first = taps_first
        width = self.tile.vectors * self.lanes
        self.terms = self.block_channels * self.taps
        if self.terms > MOST_UNBROKEN_TERMS:
            raise NotApplicable(f"one depth block would sum {self.terms} terms, and the most is {MOST_UNBROKEN_TERMS}")
        tile_bytes = self.terms * width * problem.dtype.itemsize
        in_l1 = min(target.l1_bytes // 2 // tile_bytes, _MOST_TILES_IN_L1)
        in_l2 = min(target.l2_bytes // 8 // tile_bytes, _MOST_TILES_IN_L2)
        self.block_pixels = width * max(1, in_l1, in_l2)
        self.patch_bytes = self.terms * self.block_pixels * problem.dtype.itemsize
        if self.patch_bytes > target.l2_bytes * 3 // 4:
            raise NotApplicable("a block of its patches would outgrow the cache")

    def cost(self) -> Cost:
        problem = self.problem.typical()
        timings = self.target.timings
        pixels = math.prod(problem.window.out_size)
        line = max(flattened(problem.window).out_size[-1], 1)
        blocks = ceil_div(pixels, self.block_pixels)
        copies = pixels // line * ceil_div(line, self.lanes) + blocks
        gathering = copies * (self.taps * timings.planar_line_cycles + problem.depth * timings.planar_copy_cycles)
        sums = ceil_div(pixels, self.lanes) * round_up(problem.out_channels, self.tile.rows)
        multiplying = sums * (problem.depth / timings.multiply_adds + timings.planar_sum_cycles)
        cycles = problem.batch * problem.groups * (gathering + multiplying)
        # Weights that L2 cannot hold are read again for each block, slowly enough to hide behind its arithmetic.
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes, self.patch_bytes)

    def call(
        self, planner: Planner, x: Array, operands: Operands, epilogue_options: EpilogueOptions, out: dict[str, Any]
    ) -> None:
        problem = self.problem
        rank = self.problem.window.rank
        window = flattened(problem.window)
        taps = range(1, rank + 1)
        weights = operands.weights.transposed(
            (0, rank + 2, *((*taps, rank + 1) if self.taps_first else (rank + 1, *taps)))
        )
        pixel_blocks = problem.batch * problem.groups * ceil_div(math.prod(window.out_size), self.block_pixels)
        block_filters = self._block_filters(planner, typical(pixel_blocks))
        blocks = pixel_blocks * ceil_div(problem.out_channels, block_filters)
        each = planner.share(blocks, self.cost().cycles / max(typical(blocks), 1), each_thread=8)
        waiting_filters = block_filters if self.block_channels < problem.channels else self.tile.rows
        waiting = planner.scratch((waiting_filters, self.block_pixels), problem.dtype)
        options = PlanarOptions(problem.dtype, window.rank, window.strides[-1], self.tile, epilogue_options)
        planner.call(
            planner.kernel(planar, options),
            ceil_div(blocks, each),
            x=as_rows(planner, x, (*x.shape[:2], *window.size)),
            window=window.arguments(),
            weights=filter_rows(planner, weights),
            channels=problem.channels,
            term_steps=(1, problem.channels) if self.taps_first else (self.taps, 1),
            each=each,
            block_filters=block_filters,
            block_pixels=self.block_pixels,
            patches=planner.scratch((self.terms, self.block_pixels), problem.dtype),
            depth_blocks={"length": self.block_channels, "waiting": waiting},
            **out,
        )

    def _block_filters(self, planner: Planner, pixel_blocks: int) -> int:
        """The filters of one block. Each block gathers its own pixels, so filters are split only to fill threads."""
        parts = planner.threads if pixel_blocks < 4 * planner.threads else 1
        most = self.target.l2_bytes // 4 // (self.block_pixels * self.problem.dtype.itemsize)
        filters = int(self.problem.out_channels)
        return round_up(ceil_div(filters, round_up(ceil_div(filters, most), parts)), self.tile.rows)


def filter_rows(planner: Planner, weights: Array) -> Array:
    """[group, filter, term], from the weights as they lie if they can be."""
    shape = (*weights.shape[:2], math.prod(weights.shape[2:]))
    if weights.is_dense():
        return weights.view(shape)
    dense = planner.prepare(weights, "filters", weights.shape, lambda planner, out: copy(planner, weights, out))
    return dense.view(shape)


def shuffled_stride(window: Window) -> int | None:
    """The stride on the last axis, unless it is too long for shuffles to pick a vector of pixels."""
    return window.strides[-1] if window.strides[-1] <= _MOST_STRIDE else None


def flattened(window: Window) -> Window:
    """A pointwise window on one axis, so that a vector's pixels run on from line to line."""
    if not window.is_pointwise:
        return window
    size = (math.prod(window.size),)
    return Window(size, (1,), (1,), (1,), (0,), (0,), size)


class Planar(PlanarProduct):
    """The algorithm `planar`. It gains where packing the weights takes longer than reordering input and result."""

    def __init__(self, problem: Problem, target: Target) -> None:
        if problem.has_constant_weights:
            raise NotApplicable("it is for weights that change from call to call")
        tile_bytes = target.gemm_tiles[0].vectors * target.vector_bytes
        most = max(1, target.l2_bytes // 4 // tile_bytes // max(typical(math.prod(problem.window.taps)), 1))
        channels = max(typical(problem.channels), 1)
        super().__init__(problem, target, block_channels=ceil_div(channels, ceil_div(channels, most)))

    def preparing_cycles(self) -> float:
        return self.problem.data_bytes * self.target.timings.reorder_cycles_per_byte
