"""`Conv.explain`: the candidates for a layer, with their estimates, as a table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tilewright.convolution import selector, tuning
from tilewright.convolution.algorithm import Algorithm, NotApplicable
from tilewright.convolution.problem import Problem
from tilewright.runtime.planner import Settings

# The cost model counts cycles, and its memory speeds assume this clock.
_CYCLES_PER_SECOND = 3e9


@dataclass(frozen=True)
class Candidate:
    """One form of an algorithm on one problem. If it does not apply, it has no numbers."""

    name: str
    reason: str = ""
    """Why the form does not apply, or why `auto` does not take it even so."""
    estimated_seconds: float | None = None
    scratch_bytes: int | None = None
    """The scratch memory of each thread."""
    arithmetic_intensity: float | None = None
    """The convolution's operations, by its definition, for each byte that this algorithm moves."""
    measured_seconds: float | None = None
    precision: str = ""
    """The type of the operands: the layer's own, or int16 where `precision="fast"` gains."""
    form: str = ""
    """Which form of the algorithm this is, such as "on planes". Empty for the plain form."""
    label: str = ""
    """The name with the form and any integer type, as the table prints it."""

    @property
    def applies(self) -> bool:
        return self.estimated_seconds is not None


@dataclass(frozen=True)
class LayerExplanation:
    """The algorithm that a layer takes for one input, and all the candidates. It prints as a table."""

    algorithm: str
    reason: str
    candidates: Sequence[Candidate]
    """One form of each algorithm. The algorithms that apply come first, in the order of their estimates."""
    target: str
    threads: int
    other_forms: Sequence[Candidate] = field(compare=False)
    """The other forms that can run. Unlike the fields above, these depend on the input's layout."""
    form: str = field(compare=False)
    """The label of the form that runs."""

    def __str__(self) -> str:
        marked = [(each.name == self.algorithm, each) for each in self.candidates]
        marked += [(each.label == self.form, each) for each in self.other_forms]
        rows = [["  algorithm", "estimated ms", "measured ms", "scratch KiB", "FLOP/byte", ""]]
        rows += [
            [
                f"{'*' if runs else ' '} {each.label}",
                _cell(each.estimated_seconds, 1e3, 3),
                _cell(each.measured_seconds, 1e3, 3),
                _cell(each.scratch_bytes, 1 / 1024, 1),
                _cell(each.arithmetic_intensity, 1, 1),
                each.reason,
            ]
            for runs, each in marked
        ]
        if all(each.measured_seconds is None for each in self.candidates):
            rows = [row[:2] + row[3:] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), reason]).rstrip()
            for name, *numbers, reason in rows
        ]
        if self.other_forms:
            lines.insert(1 + len(self.candidates), "Other forms:")
        footer = f"Estimates are for {self.target} at {_CYCLES_PER_SECOND / 1e9:g} GHz, threads: {self.threads}."
        return "\n".join([*lines, f"It runs {self.algorithm}: {self.reason}.", footer])

    __repr__ = __str__


def explain_layer(
    problem: Problem, typical_problem: Problem, settings: Settings, asked: str, measure: bool, on_planes: bool
) -> LayerExplanation:
    """The choice for a layer, and its candidates. `on_planes` says that the input and the result are plain NCX arrays.

    The choice is made at the typical size of the problem's class, so the estimates are scaled from there.
    """
    choice = tuning.choose(typical_problem, settings, asked)
    listed = selector.candidates(typical_problem, settings.target, settings.exact)
    # An empty result is never computed.
    measure = measure and bool(problem.pixels and problem.out_channels)
    rows = _rows(listed, problem, settings, measure)
    shown = [choice.candidate if each.name == choice.name else each for each in selector.best_of_each_algorithm(listed)]
    main = [rows.pop(each.label) if each.algorithm else _without_numbers(each) for each in shown]
    main.sort(key=lambda row: (not row.applies, row.estimated_seconds or 0))
    form = choice.candidate.label
    layouts = [each for each in selector.layout_candidates(choice) if each.algorithm]
    if on_planes and len(layouts) > 1:
        rows |= _rows(layouts, problem, settings, measure, on_planes=True)
        form = tuning.choose_layout(choice, settings, asked).candidate.label
    others = tuple(rows.values())
    return LayerExplanation(
        choice.name, choice.reason, tuple(main), settings.target.name, settings.threads, others, form
    )


def _rows(
    listed: Sequence[selector.Candidate], problem: Problem, settings: Settings, measure: bool, on_planes: bool = False
) -> dict[str, Candidate]:
    """A row for each candidate that applies, by its label. `problem` has the input's real sizes."""
    at_real_sizes: dict[str, Algorithm] = {}
    for each in listed:
        if each.algorithm:
            with suppress(NotApplicable):
                at_real_sizes[each.label] = selector.Choice(each, "").for_sizes(problem)
    times = tuning.measure(problem, at_real_sizes, settings, on_planes=on_planes) if measure else {}
    rows = {}
    for each in listed:
        if each.algorithm is None:
            continue
        typical = each.algorithm.problem
        algorithm = at_real_sizes.get(each.label, each.algorithm)
        cost = algorithm.cost()
        scale = problem.pixels / typical.pixels if typical.pixels else 1
        rows[each.label] = replace(
            _without_numbers(each),
            estimated_seconds=scale / settings.threads * each.cycles / _CYCLES_PER_SECOND,
            scratch_bytes=cost.scratch_bytes,
            arithmetic_intensity=algorithm.problem.flops / max(cost.weight_bytes + cost.data_bytes, 1),
            measured_seconds=times.get(each.label),
            precision=typical.number_format.name,
        )
    return rows


def _without_numbers(candidate: selector.Candidate) -> Candidate:
    return Candidate(candidate.name, candidate.objection, form=candidate.form, label=candidate.label)


def _cell(value: float | None, scale: float, digits: int) -> str:
    return "-" if value is None else f"{value * scale:.{digits}f}"
