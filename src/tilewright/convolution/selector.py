"""Lists every way to run a convolution, and picks one by its estimated time.

A candidate is one form of one algorithm, in one number format. The choice depends only on the problem and the CPU.
`tuning.py` times the same candidates, and `layers/candidates.py` shows them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from tilewright.convolution.algorithm import Algorithm, NotApplicable, Operands
from tilewright.convolution.depthwise import float_depthwise
from tilewright.convolution.direct import Direct
from tilewright.convolution.dot import Dot
from tilewright.convolution.fft import Fft
from tilewright.convolution.gradients.algorithms import GRADIENT_ALGORITHMS, OTHER_GRADIENT_FORMS
from tilewright.convolution.im2col import Im2col
from tilewright.convolution.integer_depthwise import IntegerDepthwise
from tilewright.convolution.planar import OnPlanes, Planar
from tilewright.convolution.planar_forms import (
    depthwise_by_pixels,
    direct_by_patches,
    direct_by_pixels,
    pointwise_by_patches,
)
from tilewright.convolution.planes.direct import DirectByPixels
from tilewright.convolution.planes.dots import PlanarDots
from tilewright.convolution.planes.fft import FftByPixels
from tilewright.convolution.pointwise import Pointwise
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.algorithm import Pruned
from tilewright.convolution.stem import Stem
from tilewright.convolution.strips import Strips
from tilewright.convolution.winograd_in_blocks import winograd_for
from tilewright.convolution.winograd_on_the_fly import OnTheFly
from tilewright.errors import UnsupportedError
from tilewright.jit import Target
from tilewright.routines.formats.scaled_int16 import WORTH_ROUNDING
from tilewright.runtime.planner import Planner

Build = Callable[[Problem, Target], Algorithm]
"""Makes one form of an algorithm for a problem, or raises `NotApplicable`."""


def _depthwise(problem: Problem, target: Target) -> Algorithm:
    return float_depthwise(problem, target) if problem.number_format.is_plain else IntegerDepthwise(problem, target)


ALGORITHMS: dict[str, Build] = {
    "pointwise": Pointwise,
    "depthwise": _depthwise,
    "dot": Dot,
    "direct": Direct,
    "stem": Stem,
    "im2col": Im2col,
    "winograd2": partial(winograd_for, outputs=2),
    "winograd4": partial(winograd_for, outputs=4),
    "winograd6": partial(winograd_for, outputs=6),
    "fft": Fft,
    "pruned": Pruned,
    "planar": Planar,
}
"""The plain form of each algorithm."""
OTHER_FORMS: dict[str, dict[str, Build]] = {
    "depthwise": {"in strips": Strips},
    "direct": {"by pixels": DirectByPixels},
    "fft": {"by pixels": FftByPixels},
    "planar": {"by dot products": PlanarDots},
    "winograd4": {
        "on the fly": partial(OnTheFly, outputs_down=4),
        # Patches of two rows keep the weights smaller still, and waste less on the smallest maps.
        "on the fly, 2 rows": partial(OnTheFly, outputs_down=2),
    },
}
"""An algorithm's further forms."""
FORMS_ON_PLANES: dict[str, dict[str, Build]] = {
    "pointwise": {"on planes": pointwise_by_patches},
    "depthwise": {"on planes": depthwise_by_pixels},
    "direct": {"on planes": direct_by_pixels, "on planes, as patches": direct_by_patches},
    "stem": {"on planes": direct_by_pixels, "on planes, as patches": direct_by_patches},
}
"""The forms that give the bits of an algorithm's plain form, but read and write NCX arrays where they lie."""
_MATMUL_ALGORITHMS = ("pointwise", "pruned")
AlgorithmName = Literal[
    "auto",
    "direct",
    "im2col",
    "pointwise",
    "depthwise",
    "dot",
    "stem",
    "winograd",
    "winograd2",
    "winograd4",
    "winograd6",
    "fft",
    "pruned",
    "planar",
]

# `tw.conv` keeps the transform that `tw.Conv` takes, and so its bits, unless another algorithm is this much faster.
_WORTH_OTHER_BITS = 1.25


class Candidate(NamedTuple):
    """One form of an algorithm, in one number format."""

    name: str
    """The algorithm's name."""
    form: str
    """Empty for the algorithm's plain form."""
    build: Build
    algorithm: Algorithm | None = None
    """Built for the typical sizes. None if the form does not apply."""
    cycles: float = 0
    """The estimated time of one run."""
    objection: str = ""
    """Why `auto` cannot take this candidate, if it cannot."""

    @property
    def label(self) -> str:
        """A name that no other candidate for the problem has, such as `pointwise (int16)`."""
        details = [self.form] if self.form else []
        if self.algorithm and not self.algorithm.problem.number_format.is_plain:
            details.append(self.algorithm.problem.number_format.name)
        return f"{self.name} ({', '.join(details)})" if details else self.name


class Choice(NamedTuple):
    """The candidate that will run, and why."""

    candidate: Candidate
    reason: str

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def algorithm(self) -> Algorithm:
        """The chosen form, built for the typical sizes."""
        return _algorithm_of(self.candidate)

    def for_sizes(self, problem: Problem) -> Algorithm:
        """The chosen form in the chosen number format, built for the real sizes."""
        problem = replace(problem, chosen_format=self.algorithm.problem.chosen_format)
        return self.candidate.build(problem, self.algorithm.target)

    def lower(self, planner: Planner, problem: Problem, operands: Operands) -> None:
        self.for_sizes(problem).lower(planner, operands)


def candidates(problem: Problem, target: Target, exact: bool = False, optimistic: bool = True) -> list[Candidate]:
    """Each form of each algorithm in each format. Unless `optimistic`, nothing may spread NaN or round it away."""
    exact = exact or (problem.quantisation is not None and problem.quantisation.needs_exact_sums)
    variants = _in_each_format(problem, may_round=optimistic and not exact)
    listed = []
    algorithms = GRADIENT_ALGORITHMS if problem.is_weights_gradient else ALGORITHMS
    other_forms = OTHER_GRADIENT_FORMS if problem.is_weights_gradient else OTHER_FORMS
    for name in _MATMUL_ALGORITHMS if problem.is_matmul else algorithms:
        for variant in variants:
            for form, build in {"": algorithms[name], **other_forms.get(name, {})}.items():
                candidate = _tried(Candidate(name, form, build), variant, target, exact, optimistic)
                if candidate.algorithm or not form:
                    listed.append(candidate)
    return listed


def layout_candidates(choice: Choice) -> list[Candidate]:
    """The ways to run a choice on NCX arrays: between two reorders, or on the planes.

    They all give the same bits. The algorithm is chosen first, whatever the layout, so strides never change a result.
    """
    chosen = choice.candidate
    algorithm = choice.algorithm
    if isinstance(algorithm, OnPlanes):
        return [chosen]
    reordering = algorithm.problem.data_bytes * algorithm.target.timings.reorder_cycles_per_byte
    reordered = chosen._replace(form="with reorders", cycles=chosen.cycles + reordering)
    on_planes = [Candidate(chosen.name, *form) for form in FORMS_ON_PLANES.get(chosen.name, {}).items()]
    return [reordered, *(_tried(each, algorithm.problem, algorithm.target) for each in on_planes)]


def _in_each_format(problem: Problem, may_round: bool) -> list[Problem]:
    formats = [each for each in problem.offered_formats if may_round or not each.rounds]
    return [replace(problem, chosen_format=each) for each in (None, *formats)]


def _tried(
    candidate: Candidate, problem: Problem, target: Target, exact: bool = False, optimistic: bool = True
) -> Candidate:
    """The candidate with its algorithm and estimate if it applies, and with any objection to it."""
    try:
        algorithm = candidate.build(problem, target)
    except NotApplicable as reason:
        return candidate._replace(objection=str(reason))
    if (algorithm.transforms or algorithm.skips_zeros) and exact:
        return candidate._replace(objection="exact=True rules it out")
    if problem.interleaved and not algorithm.interleaves:
        return candidate._replace(objection="it cannot write one phase of a transposed convolution")
    objection = ""
    if not algorithm.is_accurate:
        objection = "its rounding error could be too large here"
    elif algorithm.transforms and not optimistic:
        objection = "it spreads NaN"
    return candidate._replace(algorithm=algorithm, cycles=algorithm.cycles(), objection=objection)


def best_of_each_algorithm(listed: Sequence[Candidate]) -> list[Candidate]:
    """One candidate for each algorithm: its fastest that `auto` may take, or else that applies, or else its first."""
    by_name: dict[str, list[Candidate]] = {}
    for each in listed:
        by_name.setdefault(each.name, []).append(each)
    return [_best_candidate(own) for own in by_name.values()]


def _best_candidate(listed: list[Candidate]) -> Candidate:
    usable = allowed(listed) or [each for each in listed if each.algorithm]
    if not usable:
        return listed[0]
    best = min(usable, key=_handicapped_cycles)
    number_format = _algorithm_of(best).problem.number_format
    forms = [each for each in usable if _algorithm_of(each).problem.number_format == number_format]
    # Forms are ranked without the packing of weights, so that `tw.conv` takes the form, and the bits, of `tw.Conv`.
    usual = min(forms, key=_cycles_without_packing) if len(forms) > 1 else best
    return usual if usual.cycles <= _WORTH_OTHER_BITS * best.cycles else best


def allowed(listed: Sequence[Candidate]) -> list[Candidate]:
    """The candidates that `auto` may take."""
    return [each for each in listed if not each.objection]


@lru_cache(maxsize=4096)
def select(
    problem: Problem, target: Target, asked: str = "auto", exact: bool = False, optimistic: bool = True
) -> Choice:
    """`asked` is auto, an algorithm's name, or `winograd` for the best of that family. The sizes must be plain."""
    listed = best_of_each_algorithm(candidates(problem, target, exact, optimistic))
    if asked == "auto":
        usable = allowed(listed)
        choice = fastest(usable)
        return choice if problem.has_constant_weights else _as_for_constant_weights(usable, choice)
    family = [each for each in listed if each.name.startswith(asked)]
    if not family:
        raise UnsupportedError(f"there is no algorithm {asked!r}, only {', '.join(each.name for each in listed)}.")
    applying = [each for each in family if each.algorithm]
    if not applying:
        raise UnsupportedError(f"the algorithm {asked!r} does not apply: {family[0].objection}.")
    accurate = [each for each in applying if _algorithm_of(each).is_accurate]
    return fastest(accurate or applying[:1])._replace(reason=f"{asked} was asked for")


def fastest(usable: Sequence[Candidate]) -> Choice:
    """The candidate with the lowest estimate. A tie goes to the earlier one."""
    best, *others = sorted(usable, key=_handicapped_cycles)
    if not others:
        return Choice(best, "no other applies")
    gain = _handicapped_cycles(others[0]) / max(_handicapped_cycles(best), 1)
    return Choice(best, f"estimated {gain:.2f}x as fast as {others[0].label}")


def _as_for_constant_weights(usable: list[Candidate], choice: Choice) -> Choice:
    """The transform that constant weights would get, if it is nearly as fast, so that both give the same bits."""
    usual = min(usable, key=_cycles_without_packing)
    algorithm = _algorithm_of(usual)
    is_near = usual.cycles < _WORTH_OTHER_BITS * choice.candidate.cycles
    # Packing takes as long on a class's smallest input, where it could make the transform several times slower.
    is_mostly_packing = algorithm.preparing_cycles() > algorithm.cost().cycles
    keeps_digits = not algorithm.problem.number_format.rounds
    if usual.name != choice.name and algorithm.transforms and is_near and not is_mostly_packing and keeps_digits:
        return Choice(usual, "as for constant weights")
    return choice


def _algorithm_of(candidate: Candidate) -> Algorithm:
    assert candidate.algorithm is not None
    return candidate.algorithm


def _cycles_without_packing(candidate: Candidate) -> float:
    return _algorithm_of(candidate).cost().cycles


def _handicapped_cycles(candidate: Candidate) -> float:
    algorithm = _algorithm_of(candidate)
    if not algorithm.problem.number_format.rounds:
        return candidate.cycles
    # Where zeros are expected, the float estimate hopes to skip them. That favours floats, so int16 needs no margin.
    rivals_a_guess = algorithm.problem.input_zeros and not algorithm.transforms
    return candidate.cycles * (min(WORTH_ROUNDING, 1) if rivals_a_guess else WORTH_ROUNDING)
