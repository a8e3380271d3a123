"""The algorithm `pointwise`: a convolution with one tap is a matrix product."""

from tilewright.convolution.algorithm import Cost, NotApplicable, Operands
from tilewright.convolution.direct import Direct
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.routines.elementwise import as_rows
from tilewright.routines.matmul import multiply
from tilewright.runtime.planner import Planner


class Pointwise(Direct):
    def __init__(self, problem: Problem, target: Target) -> None:
        if any(taps != 1 for taps in problem.window.taps):
            raise NotApplicable(f"it needs a kernel of one tap, not {problem.window.taps}")
        self.is_matrix = problem.groups == 1 and not problem.interleaved and problem.window.is_pointwise
        """Whether the input's pixels are the product's rows. If not, it takes them from a table, as `direct` does."""
        super().__init__(problem, target)

    def check_format(self) -> None:
        if not (self.is_matrix and self.problem.number_format.converts_rows and self.problem.depth):
            super().check_format()

    def cost(self) -> Cost:
        problem = self.problem
        number_format = problem.number_format
        cycles = self.tiling.cycles(problem.depth) - self.skipped_cycles()
        cycles += problem.pixels * number_format.conversion_cycles(self.target, problem.depth)
        if not problem.has_constant_weights:
            cycles += number_format.encoding_cycles(self.target, problem.depth * problem.out_channels)
        return super().cost()._replace(arithmetic_cycles=problem.groups * cycles)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        x, weights, out, epilogue = operands[:4]
        if not self.is_matrix:
            return super().lower(planner, operands)
        matrix = as_rows(planner, x, (1, problem.pixels, problem.channels))
        weights = weights.view((1, problem.channels, problem.out_channels))
        multiply(
            planner, matrix, weights, out, epilogue, problem.number_format, operands.zero_point, problem.input_zeros
        )
