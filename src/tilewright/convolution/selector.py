"""Picks a convolution's algorithm by its estimated time. The choice depends on the problem and the CPU alone."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from tilewright.convolution.algorithm import Algorithm, NotApplicable
from tilewright.convolution.direct import Direct
from tilewright.convolution.geometry import Problem
from tilewright.convolution.pointwise import Pointwise
from tilewright.convolution.winograd import Winograd
from tilewright.errors import UnsupportedError
from tilewright.jit import Target

ALGORITHMS: dict[str, Callable[[Problem, Target], Algorithm]] = {
    "pointwise": Pointwise,
    "direct": Direct,
    "winograd2": partial(Winograd, outputs=2),
    "winograd4": partial(Winograd, outputs=4),
}


class Choice(NamedTuple):
    name: str
    algorithm: Algorithm
    reason: str


@lru_cache(maxsize=4096)
def select(problem: Problem, target: Target, forced: str = "auto", may_transform: bool = True) -> Choice:
    if forced != "auto":
        try:
            return Choice(forced, ALGORITHMS[forced](problem, target), "it was asked for")
        except NotApplicable as reason:
            raise UnsupportedError(f"the algorithm {forced!r} does not apply: {reason}.") from None
    candidates = []
    for name, make in ALGORITHMS.items():
        try:
            algorithm = make(problem, target)
        except NotApplicable:
            continue
        if may_transform or not algorithm.transforms:
            candidates.append((algorithm.cost().cycles, name, algorithm))
    (cycles, name, algorithm), *others = sorted(candidates, key=lambda candidate: candidate[0])
    if not others:
        return Choice(name, algorithm, "no other applies")
    return Choice(name, algorithm, f"estimated {others[0][0] / max(cycles, 1):.2f}x as fast as {others[0][1]}")
