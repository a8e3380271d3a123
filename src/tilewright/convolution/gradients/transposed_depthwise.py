"""A strided depthwise transposed convolution with all its phases at once. It is a depthwise layer's input gradient."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, Operands
from tilewright.convolution.problem import Problem
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.gradients.transposed_depthwise import TABLE_COLUMNS, transposed_depthwise
from tilewright.routines.elementwise import copy
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, typical

# Each product here loads its own weight. With more taps in a phase, the depthwise kernel's tile wins.
_MOST_TAPS_IN_PHASE = 4
# Each line lists its taps anew, and has room for all of them in each phase.
_MOST_TAPS = 64
# Four vectors share the work of finding a tap's pixel.
_MOST_VECTORS = 4


def suits_one_pass(problem: Problem, target: Target) -> bool:
    """Whether the phases of a float problem have so little arithmetic that a pass for each would wait for memory."""
    window = problem.window
    if is_open(problem.groups, problem.depth, problem.out_channels) or problem.groups < target.lanes(problem.dtype):
        return False
    phases = math.prod(window.strides)
    has_few_taps = 0 < problem.depth <= min(_MOST_TAPS_IN_PHASE * phases, _MOST_TAPS)
    return problem.channels == problem.out_channels == 1 and 1 < phases <= _MOST_TAPS and has_few_taps


class DepthwiseInOnePass(Algorithm):
    def cost(self) -> Cost:
        problem = self.problem.typical()
        vectors = problem.pixels * ceil_div(problem.groups, self.target.lanes(problem.dtype))
        taps = problem.depth / math.prod(problem.window.strides)
        timings = self.target.timings
        cycles = vectors * (timings.finishing_cycles + 2 * taps * timings.depthwise_load_cycles)
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        window = problem.window
        groups = int(problem.groups)
        lanes = self.target.lanes(problem.dtype)
        vectors = min(range(_MOST_VECTORS, 1, -1), key=lambda each: round_up(groups, each * lanes))
        given = operands.weights.transposed((*range(1, window.rank + 3), 0))
        weights = planner.prepare(given, "groups last", given.shape, lambda planner, out: copy(planner, given, out))
        epilogue, arguments = operands.epilogue.bind(planner, operands.out, operands.x)
        lines = problem.batch * math.prod(window.out_size[:-1])
        each = planner.share(lines, self.cost().cycles / max(typical(lines), 1))
        is_ragged = groups % (vectors * lanes) != 0
        planner.call(
            planner.kernel(transposed_depthwise, problem.dtype, window.rank, vectors, is_ragged, epilogue),
            ceil_div(lines, each),
            x=operands.x,
            weights=weights.view((problem.depth, groups)),
            zeros=operands.padding_pixel(planner, vectors * lanes),
            window=window.arguments(),
            each=each,
            table=planner.scratch((window.strides[-1], problem.depth, TABLE_COLUMNS), INT64),
            counts=planner.scratch((window.strides[-1],), INT64),
            **arguments,
        )
