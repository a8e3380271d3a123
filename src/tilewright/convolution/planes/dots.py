"""The form of `planar` for outputs of a few pixels. A vector holds neighbouring weights of one filter, as in OIX."""

import math
from typing import Any

from tilewright.convolution.algorithm import Cost, NotApplicable, Operands
from tilewright.convolution.planar import OnPlanes, filter_rows
from tilewright.convolution.planes.unfolding import unfold_patches
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.kernels.convolution.planes.copying import RANK
from tilewright.kernels.convolution.planes.dots import TILE_FILTERS, filter_dots
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.routines.elementwise import as_rows, reshaped
from tilewright.routines.tiling import MOST_UNBROKEN_TERMS
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical


class PlanarDots(OnPlanes):
    def __init__(self, problem: Problem, target: Target) -> None:
        if problem.has_constant_weights:
            raise NotApplicable("it is for weights that change from call to call")
        super().__init__(problem, target)
        if problem.window.rank > RANK or problem.depth > self.lanes * MOST_UNBROKEN_TERMS:
            raise NotApplicable(f"it needs up to {RANK} spatial axes, and {MOST_UNBROKEN_TERMS} terms in each lane")

    def cost(self) -> Cost:
        problem = self.problem.typical()
        timings = self.target.timings
        # Each multiply-add loads its own weights, which mostly span two cache lines.
        summing = ceil_div(problem.depth, self.lanes) * 2 / timings.loads_per_cycle
        finishing = math.log2(self.lanes) * timings.halving_cycles + timings.planar_sum_cycles
        filters = round_up(problem.out_channels, TILE_FILTERS)
        gathering = problem.depth * (
            timings.gather_vector_cycles if problem.window.is_pointwise else timings.planar_line_cycles
        )
        cycles = problem.pixels * problem.groups * (filters * (summing + finishing) + gathering)
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes)

    def call(
        self, planner: Planner, x: Array, operands: Operands, epilogue_options: EpilogueOptions, out: dict[str, Any]
    ) -> None:
        problem = self.problem
        window = problem.window
        pixels = math.prod(window.out_size)
        if not window.is_pointwise:
            unfolded = planner.empty((problem.batch, problem.groups * problem.depth, pixels), problem.dtype)
            unfold_patches(planner, x, window, unfolded)
            x = unfolded
        patches = reshaped(planner, x, (problem.batch, problem.groups, problem.depth, pixels)).transposed((0, 1, 3, 2))
        rank = window.rank
        tiles = problem.groups * ceil_div(problem.out_channels, TILE_FILTERS)
        each = planner.share(tiles, self.cost().cycles / max(typical(tiles), 1))
        planner.call(
            planner.kernel(filter_dots, problem.dtype, epilogue_options),
            ceil_div(tiles, each),
            patches=as_rows(planner, patches, patches.shape),
            weights=filter_rows(planner, operands.weights.transposed((0, rank + 2, rank + 1, *range(1, rank + 1)))),
            each=each,
            **out,
        )
