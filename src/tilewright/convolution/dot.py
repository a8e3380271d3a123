"""The algorithm `dot`, for a layer with so few output channels that they would leave most of a vector idle.

Such a layer ends most networks that make an image or a mask. Here a vector holds input channels.
"""

import math

from tilewright.convolution.algorithm import NotApplicable
from tilewright.convolution.depthwise import FloatTiles
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.routines.packing import pack_panels
from tilewright.routines.tiling import MOST_UNBROKEN_TERMS
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div

# With more output channels, even the widest vector is half used by the other algorithms.
_MOST_OUT_CHANNELS = 8


class Dot(FloatTiles):
    def __init__(self, problem: Problem, target: Target) -> None:
        if problem.out_channels > _MOST_OUT_CHANNELS:
            raise NotApplicable(
                f"it needs up to {_MOST_OUT_CHANNELS} output channels in each group, not {problem.out_channels}"
            )
        if not 0 < problem.depth <= MOST_UNBROKEN_TERMS:
            raise NotApplicable(f"it needs sums of 1 to {MOST_UNBROKEN_TERMS} terms, not {problem.depth}")
        super().__init__(problem, target)
        self.vectors = problem.groups * problem.out_channels
        self.steps = ceil_div(problem.channels, self.lanes)
        self._options = self._options._replace(ragged=problem.channels % self.lanes != 0, sums_lanes=True)

    def tile_cycles(self) -> float:
        adding_up = self.tile_pixels * math.log2(self.lanes) * self.target.timings.halving_cycles
        return super().tile_cycles() + self.vectors * adding_up

    def _packed(self, planner: Planner, weights: Array) -> Array:
        """[output channel, line of taps, vector of input channels, tap, lane]"""
        problem = self.problem
        rank = self.problem.window.rank
        taps = self.problem.window.taps

        def pack(planner: Planner, out: Array) -> None:
            # To `pack_panels`, the input channels are the columns, and the output channels a part of the depth.
            source = weights.transposed((0, rank + 2, *range(1, rank + 2)))
            by_tap = out.view((problem.groups, problem.out_channels, *taps[:-1], self.steps, taps[-1], self.lanes))
            pack_panels(planner, source, by_tap.transposed((0, rank + 1, *range(1, rank + 1), rank + 2, rank + 3)))

        shape = (self.vectors, math.prod(taps[:-1]), self.steps, taps[-1], self.lanes)
        return planner.prepare(weights, ("dot", self.lanes), shape, pack)
