"""The forms of `direct`, `pointwise` and `depthwise` that work on planes, and so save an NCX layer its two reorders.

Each adds its terms in the order of the algorithm that it stands in for. So an input's layout never shows in the bits
of a result.
"""

import math
from dataclasses import fields
from typing import Any

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable
from tilewright.convolution.geometry import Window
from tilewright.convolution.planar import OnPlanes, PlanarProduct
from tilewright.convolution.problem import Problem
from tilewright.jit import RegisterTile, Target
from tilewright.kernels.convolution.planar import PlanarOptions
from tilewright.kernels.convolution.planar_depthwise import planar_depthwise
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.routines.elementwise import as_rows
from tilewright.routines.matmul import depth_block
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

# A block of a depthwise layer is at most this many pixels wide.
_MOST_COLUMNS = 1024


def direct_on_planes(problem: Problem, target: Target) -> Algorithm:
    return PlanarProduct(problem, target, problem.channels, taps_first=True)


def pointwise_on_planes(problem: Problem, target: Target) -> Algorithm:
    if problem.groups == 1 and problem.window.is_pointwise:
        return PlanarProduct(problem, target, depth_block(target, problem.number_format, problem.channels))
    return direct_on_planes(problem, target)


def depthwise_on_planes(problem: Problem, target: Target) -> Algorithm:
    if problem.channels != 1:
        raise NotApplicable("it needs one input channel in each group")
    if problem.out_channels < target.gemm_tiles[0].rows:
        return PlanarDepthwise(problem, target)
    return direct_on_planes(problem, target)


class PlanarDepthwise(OnPlanes):
    """One input channel in each group. A 1-D layer runs as a 2-D one of one line."""

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        if problem.window.rank > 2:
            raise NotApplicable("it needs 1 or 2 spatial axes")
        is_line = problem.window.rank == 1
        sums = target.depthwise_pixels
        self.window = window = _as_one_line(problem.window) if is_line else problem.window
        self.tile = RegisterTile(1, sums) if is_line else RegisterTile(sums, 1)

        # The block holds the widest map of this class of sizes, and as many lines as fill half of L1.
        down, across = ((taps - 1) * dilation + 1 for taps, dilation in zip(window.taps, window.dilations))
        columns = min(_MOST_COLUMNS, 2 * max(typical(window.out_size[1]), 1))
        columns = round_up(columns, self.tile.vectors * self.lanes)
        row = round_up(columns + ceil_div(across, window.strides[1]), self.lanes) + self.lanes
        line_bytes = math.prod(window.strides) * row * problem.dtype.itemsize
        rows = 1 if is_line else max(1, target.l1_bytes // 2 // line_bytes // sums) * sums
        self.block = (rows, columns)
        self.padded_shape = (window.strides[1], (rows - 1) * window.strides[0] + down, row)
        self.scratch_bytes = math.prod(self.padded_shape) * problem.dtype.itemsize
        if self.scratch_bytes > target.l2_bytes // 2:
            raise NotApplicable("a block of its input would outgrow the cache")

    def cost(self) -> Cost:
        problem = self.problem.typical()
        window = self.window.typical()
        timings = self.target.timings
        height, width = window.out_size
        vectors = round_up(height, self.tile.rows) * round_up(ceil_div(width, self.lanes), self.tile.vectors)
        copying = math.prod(window.strides) * timings.planar_copy_cycles
        summing = problem.out_channels * (problem.depth * timings.planar_tap_cycles + timings.planar_sum_cycles)
        plane = timings.planar_plane_cycles + vectors * (copying + summing)
        cycles = problem.batch * problem.groups * plane
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes, self.scratch_bytes)

    def call(
        self, planner: Planner, x: Array, weights: Array, epilogue_options: EpilogueOptions, out: dict[str, Any]
    ) -> None:
        problem = self.problem
        window = self.window
        last = weights.rank - 1
        weights = weights.transposed((0, last, *range(1, last)))
        blocks = problem.batch * problem.groups * math.prod(map(ceil_div, window.out_size, self.block))
        each = planner.share(blocks, self.cost().cycles / max(typical(blocks), 1))
        options = PlanarOptions(problem.dtype, 2, window.strides[1], self.tile, epilogue_options)
        planner.call(
            planner.kernel(planar_depthwise, options),
            ceil_div(blocks, each),
            x=x.view((*x.shape[:2], *window.size)),
            window=window.arguments(),
            weights=as_rows(planner, weights, (problem.groups, problem.out_channels, *window.taps)),
            each=each,
            block=self.block,
            padded=planner.scratch(self.padded_shape, problem.dtype),
            **out,
        )


def _as_one_line(window: Window) -> Window:
    return Window(*[(0 if "padding" in field.name else 1, *getattr(window, field.name)) for field in fields(Window)])
