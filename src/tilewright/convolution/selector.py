"""Picks a convolution's algorithm and types by their estimated time. The choice depends on the problem and the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from tilewright.convolution.algorithm import Algorithm, NotApplicable, Operands
from tilewright.convolution.depthwise import Depthwise
from tilewright.convolution.direct import Direct
from tilewright.convolution.dot import Dot
from tilewright.convolution.fft import Fft
from tilewright.convolution.im2col import Im2col
from tilewright.convolution.planar import Planar
from tilewright.convolution.pointwise import Pointwise
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.algorithm import Pruned
from tilewright.convolution.winograd import Winograd
from tilewright.convolution.winograd_on_the_fly import winograd4
from tilewright.errors import UnsupportedError
from tilewright.jit import Target
from tilewright.jit.products import INT16_PRODUCTS, byte_products
from tilewright.runtime.planner import Planner

ALGORITHMS: dict[str, Callable[[Problem, Target], Algorithm]] = {
    "pointwise": Pointwise,
    "depthwise": Depthwise,
    "dot": Dot,
    "direct": Direct,
    "im2col": Im2col,
    "winograd2": partial(Winograd, outputs=2),
    "winograd4": winograd4,
    "winograd6": partial(Winograd, outputs=6),
    "fft": Fft,
    "pruned": Pruned,
    "planar": Planar,
}
AlgorithmName = Literal[
    "auto",
    "direct",
    "im2col",
    "pointwise",
    "depthwise",
    "dot",
    "winograd",
    "winograd2",
    "winograd4",
    "winograd6",
    "fft",
    "pruned",
    "planar",
]

# Rounding to int16 costs digits, so it has to be this many times as fast, which is more than the estimates' error.
_WORTH_ROUNDING = 1.08
# `tw.conv` keeps the transform that `tw.Conv` takes, and so its bits, unless another algorithm is this much faster.
_WORTH_OTHER_BITS = 1.25


class Candidate(NamedTuple):
    """An algorithm, in the types that suit it best."""

    name: str
    algorithm: Algorithm | None
    """None if it does not apply."""
    objection: str = ""
    """Why `auto` cannot take it, if it cannot."""


class Choice(NamedTuple):
    name: str
    algorithm: Algorithm
    """For the typical sizes."""
    reason: str

    def for_sizes(self, problem: Problem) -> Algorithm:
        """The chosen algorithm in the chosen types, for the real sizes."""
        return ALGORITHMS[self.name](replace(problem, types=self.algorithm.problem.types), self.algorithm.target)

    def lower(self, planner: Planner, problem: Problem, operands: Operands) -> None:
        self.for_sizes(problem).lower(planner, operands)


def candidates(problem: Problem, target: Target, exact: bool = False, optimistic: bool = True) -> list[Candidate]:
    """One for each algorithm. If the data is not `optimistic`, nothing may spread NaN or round it away."""
    exact = exact or (problem.levels is not None and problem.levels.needs_exact_sums)
    variants = list(_with_each_type(problem, target, may_round=problem.may_round and optimistic and not exact))
    result = []
    for name in ALGORITHMS:
        tried = [_candidate(name, variant, target, exact, optimistic) for variant in variants]
        usable = [each for each in tried if not each.objection] or [each for each in tried if each.algorithm]
        result.append(min(usable, key=_handicapped_cycles) if usable else tried[0])
    return result


def _with_each_type(problem: Problem, target: Target, may_round: bool) -> Iterator[Problem]:
    yield replace(problem, types=None)
    if problem.levels and not (problem.levels.has_wide_weights and problem.depth):
        yield replace(problem, types=byte_products(target))
    if problem.levels or may_round:
        yield replace(problem, types=INT16_PRODUCTS)


def _candidate(name: str, problem: Problem, target: Target, exact: bool, optimistic: bool) -> Candidate:
    try:
        algorithm = ALGORITHMS[name](problem, target)
    except NotApplicable as reason:
        return Candidate(name, None, str(reason))
    if (algorithm.transforms or algorithm.skips_zeros) and exact:
        return Candidate(name, None, "exact=True rules it out")
    if problem.interleaved and not algorithm.interleaves:
        return Candidate(name, None, "it cannot write one phase of a transposed convolution")
    if not algorithm.is_accurate:
        return Candidate(name, algorithm, "its rounding error could be too large here")
    return Candidate(name, algorithm, "it spreads NaN" if algorithm.transforms and not optimistic else "")


@lru_cache(maxsize=4096)
def select(
    problem: Problem, target: Target, asked: str = "auto", exact: bool = False, optimistic: bool = True
) -> Choice:
    """`asked` is auto, an algorithm's name, or `winograd` for the best of that family. The sizes must be plain."""
    listed = candidates(problem, target, exact, optimistic)
    if asked == "auto":
        usable = [each for each in listed if not each.objection]
        fastest = _fastest(usable)
        return fastest if problem.has_constant_weights else _as_for_constant_weights(usable, fastest)
    family = [each for each in listed if each.name.startswith(asked)]
    applying = [each for each in family if each.algorithm]
    if not applying:
        raise UnsupportedError(f"the algorithm {asked!r} does not apply: {family[0].objection}.")
    accurate = [each for each in applying if each.algorithm and each.algorithm.is_accurate]
    return _fastest(accurate or applying[:1])._replace(reason=f"{asked} was asked for")


def _fastest(usable: list[Candidate]) -> Choice:
    best, *others = sorted(usable, key=_handicapped_cycles)
    assert best.algorithm is not None
    if not others:
        return Choice(best.name, best.algorithm, "no other applies")
    gain = _handicapped_cycles(others[0]) / max(_handicapped_cycles(best), 1)
    return Choice(best.name, best.algorithm, f"estimated {gain:.2f}x as fast as {others[0].name}")


def _as_for_constant_weights(usable: list[Candidate], fastest: Choice) -> Choice:
    """The transform that constant weights would get, if it is nearly as fast, so that both give the same bits."""
    choices = [Choice(each.name, each.algorithm, "as for constant weights") for each in usable if each.algorithm]
    usual = min(choices, key=lambda choice: choice.algorithm.cost().cycles)
    is_near = usual.algorithm.cycles() < _WORTH_OTHER_BITS * fastest.algorithm.cycles()
    is_plain = not usual.algorithm.problem.arithmetic.is_scaled
    return usual if usual.name != fastest.name and usual.algorithm.transforms and is_near and is_plain else fastest


def _handicapped_cycles(candidate: Candidate) -> float:
    assert candidate.algorithm is not None
    cycles = candidate.algorithm.cycles()
    return cycles * _WORTH_ROUNDING if candidate.algorithm.problem.arithmetic.is_scaled else cycles
