"""Sets `pruned` against the dense algorithms for a step's report, and for a matrix product."""

from dataclasses import replace

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.geometry import Problem, slide
from tilewright.convolution.pruned.weights import pattern_of
from tilewright.convolution.selector import Choice, select
from tilewright.convolution.tuning import choose
from tilewright.routines.tail import Tail
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner


def note_zeros(planner: Planner, problem: Problem, choice: Choice) -> None:
    """Record in the present step how many weights are zero, and what skipping them gains."""
    assert problem.pattern is not None
    planner.step.zeros = problem.pattern.zeros
    if choice.algorithm.skips_zeros:
        dense = select(replace(problem, pattern=None), planner.target, "auto", planner.settings.exact, planner.finite)
        planner.step.gain = dense.algorithm.cost().cycles / max(choice.algorithm.cost().cycles, 1)


def multiply_pruned(planner: Planner, x: Array, weights: Array, out: Array, tail: Tail) -> bool:
    """Do what `routines.matmul.multiply` does, if skipping zeros is the faster way. Say whether it was."""
    batch, rows, depth = x.shape
    if batch != 1 or x.dtype.kind != "f" or (pattern := pattern_of(weights)) is None:
        return False
    # The product is a convolution with one tap, whose pixels are the rows.
    problem = Problem(x.dtype, 1, 1, depth, weights.shape[2], slide((rows,), (1,)), pattern=pattern)
    choice = choose(problem, planner.settings, "auto", planner.finite)
    note_zeros(planner, problem, choice)
    if choice.algorithm.skips_zeros:
        planner.step.algorithm, planner.step.reason = choice.name, choice.reason
        choice.algorithm.lower(planner, Operands(x, weights.view((1, *weights.shape)), out, tail, 0, (rows, 1)))
    return choice.algorithm.skips_zeros
