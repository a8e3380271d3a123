"""Picks a convolution's algorithm by its estimated time. The choice depends on the problem and the CPU alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from tilewright.convolution.algorithm import Algorithm, NotApplicable
from tilewright.convolution.depthwise import Depthwise
from tilewright.convolution.direct import Direct
from tilewright.convolution.fft import Fft
from tilewright.convolution.geometry import Problem
from tilewright.convolution.im2col import Im2col
from tilewright.convolution.pointwise import Pointwise
from tilewright.convolution.pruned.algorithm import Pruned
from tilewright.convolution.winograd import Winograd
from tilewright.errors import UnsupportedError
from tilewright.jit import Target
from tilewright.kernels.depthwise import PIXELS

ALGORITHMS: dict[str, Callable[[Problem, Target], Algorithm]] = {
    "pointwise": Pointwise,
    "depthwise": Depthwise,
    "direct": Direct,
    "im2col": Im2col,
    "winograd2": partial(Winograd, outputs=2),
    "winograd4": partial(Winograd, outputs=4),
    "winograd6": partial(Winograd, outputs=6),
    "fft": Fft,
    "pruned": Pruned,
}
AlgorithmName = Literal[
    "auto",
    "direct",
    "im2col",
    "pointwise",
    "depthwise",
    "winograd",
    "winograd2",
    "winograd4",
    "winograd6",
    "fft",
    "pruned",
]

# Skipping so few never pays, and many trained layers have some: they are planned as quickly as those with none.
_FEW_ZEROS = 0.2
# On a depthwise layer whose lines fill most of a tile, no other algorithm draws level before about a hundred taps.
_FEW_TAPS = 25


class Candidate(NamedTuple):
    name: str
    algorithm: Algorithm | None
    """None if it does not apply."""
    objection: str = ""
    """Why `auto` cannot take it, if it cannot."""


class Choice(NamedTuple):
    name: str
    algorithm: Algorithm
    reason: str


def candidates(problem: Problem, target: Target, exact: bool = False, finite: bool = True) -> list[Candidate]:
    result = []
    for name, make in ALGORITHMS.items():
        try:
            algorithm = make(problem, target)
        except NotApplicable as reason:
            result.append(Candidate(name, None, str(reason)))
            continue
        if (algorithm.transforms or algorithm.skips_zeros) and exact:
            result.append(Candidate(name, None, "exact=True rules it out"))
        elif problem.interleaved and not algorithm.interleaves:
            result.append(Candidate(name, None, "it cannot write one phase of a transposed convolution"))
        elif not algorithm.is_accurate:
            result.append(Candidate(name, algorithm, "its rounding error could be too large here"))
        else:
            result.append(Candidate(name, algorithm, "" if finite or not algorithm.transforms else "it spreads NaN"))
    return result


@lru_cache(maxsize=4096)
def select(problem: Problem, target: Target, asked: str = "auto", exact: bool = False, finite: bool = True) -> Choice:
    """`asked` is auto, an algorithm's name, or `winograd` for the best of that family."""
    if problem.pattern and problem.pattern.zeros < _FEW_ZEROS and asked == "auto":
        return select(replace(problem, pattern=None), target, asked, exact, finite)
    # Each new size is planned anew, so the common layers that have one clear winner are spared the estimates.
    if asked == "auto" and not problem.pattern:
        if problem.groups == 1 and problem.window.is_pointwise:
            return Choice("pointwise", Pointwise(problem, target), "it is a plain matrix product")
        is_depthwise = problem.groups > 1 and problem.channels == problem.out_channels == 1
        if is_depthwise and 0 < problem.depth <= _FEW_TAPS and problem.window.out_size[-1] > PIXELS // 2:
            return Choice("depthwise", Depthwise(problem, target), "it is depthwise, with a small kernel")
    if asked == "auto":
        return _fastest([each for each in candidates(problem, target, exact, finite) if not each.objection])
    family = [each for each in candidates(problem, target, exact) if each.name.startswith(asked)]
    usable = [each for each in family if not each.objection] or [each for each in family if each.algorithm][:1]
    if not usable:
        raise UnsupportedError(f"the algorithm {asked!r} does not apply: {family[0].objection}.")
    return _fastest(usable)._replace(reason=f"{asked} was asked for")


def _fastest(usable: list[Candidate]) -> Choice:
    timed = [(each.algorithm.cost().cycles, each.name, each.algorithm) for each in usable if each.algorithm]
    (cycles, name, algorithm), *others = sorted(timed, key=lambda entry: entry[0])
    if not others:
        return Choice(name, algorithm, "no other applies")
    return Choice(name, algorithm, f"estimated {others[0][0] / max(cycles, 1):.2f}x as fast as {others[0][1]}")
