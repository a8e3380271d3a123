"""Winograd for large weights that change from call to call, as in training. It gives the bits of the plain form.

Their transform is four times their size, and would go to memory and back. So each task transforms a few channels at a
time, just before it multiplies them.
"""

import math
from contextlib import suppress
from typing import Any

from tilewright.convolution.algorithm import NotApplicable
from tilewright.convolution.problem import Problem
from tilewright.convolution.winograd import Winograd
from tilewright.jit import Target
from tilewright.runtime.array import Array
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div

# Parts of 32 channels were 10% slower, since their sums are stored twice as often. Parts of 128 gained nothing.
_MOST_CHANNELS_IN_PART = 64


def winograd_for(problem: Problem, target: Target, outputs: int) -> Winograd:
    """Winograd with its weights transformed where that takes the least time."""
    if not problem.has_constant_weights:
        usual = problem.typical()
        with suppress(NotApplicable):
            if InBlocks(usual, target, outputs).cycles() < Winograd(usual, target, outputs).cycles():
                return InBlocks(problem, target, outputs)
    return Winograd(problem, target, outputs)


class InBlocks(Winograd):
    in_blocks = True

    def __init__(self, problem: Problem, target: Target, outputs: int) -> None:
        if problem.has_constant_weights or problem.quantisation or not problem.number_format.is_plain:
            raise NotApplicable("it is for float weights that change from call to call")
        if problem.has_open_depth or problem.has_open_out_channels:
            raise NotApplicable("it needs weights of a fixed shape")
        super().__init__(problem, target, outputs)
        if self.slots != 1 or self.weight_bytes <= target.l2_bytes:
            raise NotApplicable("it is for large 2-D kernels with no stride")

    def preparing_cycles(self) -> float:
        """What a run takes beyond `cost`. That stays the plain form's, by which `tw.conv` follows `tw.Conv`."""
        problem = self.problem
        timings = self.target.timings
        cost = self.cost()
        blocks = ceil_div(self.tiling.rows, self.block)
        vectors = cost.weight_bytes // self.target.vector_bytes
        arithmetic = cost.arithmetic_cycles + blocks * vectors * timings.l2_cycles_per_line
        packing = problem.weight_bytes * timings.packing_cycles_per_byte
        return (
            self.blocked_cost(arithmetic, problem.weight_bytes, blocks, cost.scratch_bytes).cycles
            + packing
            - cost.cycles
        )

    def _points_record(
        self, planner: Planner, weights: Array, plain_panels: Array | None, block: int
    ) -> dict[str, Any]:
        """The fields of the kernel's `WeightsInBlocks`."""
        assert plain_panels is not None
        points = self.scheme.points
        width = self.tiling.width
        most = min(self.target.l2_bytes * 2 // 3 // (points * width * self.dtype.itemsize), _MOST_CHANNELS_IN_PART)
        part = ceil_div(self.depth, ceil_div(self.depth, most))
        row = odd_lines(self.depth + -self.depth % self.input_lanes, self.dtype)
        return {
            "weights": plain_panels.view((*plain_panels.shape[:2], math.prod(self.scheme.taps), self.depth, width)),
            "spans": self.phases.spans,
            "part": part,
            "values": planner.scratch((points, block, row), self.dtype, ((block // 2 * 2 + 1) * row, row, 1)),
            "transformed": planner.scratch((points, odd_lines(part * width, self.dtype)), self.dtype),
        }
