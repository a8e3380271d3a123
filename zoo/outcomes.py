"""Compares the results that one of the programs gives on two engines."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.cli.measuring.accuracy import Verdict, judge, largest_difference
from zoo.programs import Result, run_program


def difference(ours: Sequence[Result], theirs: Sequence[Result]) -> float:
    """The worst gap in an array, over that array's largest magnitude. It is infinite if anything else differs."""
    worst = 0.0
    for our, their in zip(ours, theirs, strict=True):
        for key, expected in their.items():
            if isinstance(expected, np.ndarray):
                worst = max(worst, largest_difference([our[key]], [expected]).relative)
            elif our[key] != expected:
                return math.inf
    return worst


def verdict_on(name: str, ours: Sequence[Result], theirs: Sequence[Result]) -> Verdict:
    """Run the program once more, with its models in float64, and judge the arrays in its results by that."""
    exact = run_program(name, len(ours) - 1, on_tilewright=False, in_float64=True).results

    def arrays(results: Sequence[Result]) -> list[np.ndarray]:
        return [value for result in results for value in result.values() if isinstance(value, np.ndarray)]

    return judge(arrays(ours), arrays(theirs), arrays(exact))
