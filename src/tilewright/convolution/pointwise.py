"""The algorithm `pointwise`: a convolution with one tap is a matrix product."""

from tilewright.convolution.algorithm import Cost, NotApplicable, Operands
from tilewright.convolution.direct import Direct
from tilewright.convolution.geometry import Problem
from tilewright.jit import Target
from tilewright.routines.matmul import multiply
from tilewright.runtime.planner import Planner


class Pointwise(Direct):
    def __init__(self, problem: Problem, target: Target) -> None:
        if any(taps != 1 for taps in problem.window.taps):
            raise NotApplicable(f"it needs a kernel of one tap, not {problem.window.taps}")
        super().__init__(problem, target)

    def cost(self) -> Cost:
        return super().cost()._replace(arithmetic_cycles=self.problem.groups * self.tiling.cycles(self.problem.depth))

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem, window = self.problem, self.problem.window
        is_plain = problem.groups == 1 and not problem.interleaved and window.is_pointwise
        matrix = operands.x.reshaped((1, problem.pixels, problem.channels)) if is_plain else None
        if matrix is None:
            # The rows are not evenly spaced, so the product takes them from a table, as `direct` does.
            return super().lower(planner, operands)
        weights = operands.weights.view((1, problem.channels, problem.out_channels))
        multiply(planner, matrix, weights, operands.out, operands.tail, problem.is_delicate)
