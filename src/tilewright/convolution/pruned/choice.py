"""Compares `pruned` with the dense algorithms, for a step's report."""

from dataclasses import replace

from tilewright.convolution.selector import Choice, select
from tilewright.runtime.planner import Planner


def note_zeros(planner: Planner, choice: Choice) -> None:
    """Record in the current step how many weights are zero, and what skipping them gains."""
    problem = choice.algorithm.problem
    if problem.sparsity is None:
        return
    planner.step.zeros = problem.sparsity.zeros
    if choice.algorithm.skips_zeros:
        dense = select(
            replace(problem, sparsity=None), planner.target, "auto", planner.settings.exact, planner.optimistic
        )
        planner.step.gain = dense.algorithm.cost().cycles / max(choice.algorithm.cost().cycles, 1)
