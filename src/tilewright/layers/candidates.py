"""Sets a layer's algorithm beside the others that could compute it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.convolution import selector, tuning
from tilewright.convolution.algorithm import Algorithm
from tilewright.convolution.problem import Problem
from tilewright.runtime.planner import Settings

# The cost model counts cycles, and its memory speeds assume this clock.
_CYCLES_PER_SECOND = 3e9


@dataclass(frozen=True)
class Candidate:
    """One algorithm on one problem. If it does not apply, it has no numbers."""

    name: str
    reason: str = ""
    """Why it does not apply, or why `auto` does not take it even so."""
    estimated_seconds: float | None = None
    scratch_bytes: int | None = None
    """For each thread."""
    arithmetic_intensity: float | None = None
    """The convolution's operations, by its definition, for each byte that this algorithm moves."""
    measured_seconds: float | None = None
    precision: str = ""
    """The type that it multiplies: the layer's own, or int16 where `precision="fast"` gains."""

    @property
    def applies(self) -> bool:
        return self.estimated_seconds is not None


@dataclass(frozen=True)
class LayerExplanation:
    """The algorithm that a layer takes for one input, and all the candidates. It prints as a table."""

    algorithm: str
    reason: str
    candidates: Sequence[Candidate]
    """Those that apply come first, in the order of their estimates."""
    target: str
    threads: int

    def __str__(self) -> str:
        rows = [["  algorithm", "estimated ms", "measured ms", "scratch KiB", "FLOP/byte", ""]]
        rows += [
            [
                f"{'*' if each.name == self.algorithm else ' '} {each.name}"
                + (" (int16)" if each.precision == "int16" else ""),
                _cell(each.estimated_seconds, 1e3, 3),
                _cell(each.measured_seconds, 1e3, 3),
                _cell(each.scratch_bytes, 1 / 1024, 1),
                _cell(each.arithmetic_intensity, 1, 1),
                each.reason,
            ]
            for each in self.candidates
        ]
        if all(each.measured_seconds is None for each in self.candidates):
            rows = [row[:2] + row[3:] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), reason]).rstrip()
            for name, *numbers, reason in rows
        ]
        footer = f"Estimates are for {self.target} at {_CYCLES_PER_SECOND / 1e9:g} GHz, threads: {self.threads}."
        return "\n".join([*lines, f"It runs {self.algorithm}: {self.reason}.", footer])

    __repr__ = __str__


def explain_layer(
    problem: Problem, typical_problem: Problem, settings: Settings, asked: str, measure: bool
) -> LayerExplanation:
    """The choice is made at the typical size of the problem's class, so the estimates are scaled from there."""
    choice = tuning.choose(typical_problem, settings, asked)
    listed = selector.candidates(typical_problem, settings.target, settings.exact)
    at_this_size = selector.candidates(problem, settings.target, settings.exact)
    applying = {each.name: each.algorithm for each in at_this_size if each.algorithm}
    # An empty result is never computed.
    has_work = problem.pixels and problem.out_channels
    times = tuning.measure(problem, applying, settings) if measure and has_work else {}
    scale = problem.pixels / typical_problem.pixels if typical_problem.pixels else 1
    rows = [_row(each, applying.get(each.name), scale / settings.threads, times.get(each.name)) for each in listed]
    rows.sort(key=lambda row: (not row.applies, row.estimated_seconds or 0))
    return LayerExplanation(choice.name, choice.reason, tuple(rows), settings.target.name, settings.threads)


def _row(
    candidate: selector.Candidate, at_this_size: Algorithm | None, scale: float, measured_seconds: float | None
) -> Candidate:
    name, typical, objection = candidate
    if typical is None:
        return Candidate(name, objection)
    algorithm = at_this_size or typical
    cost = algorithm.cost()
    intensity = algorithm.problem.flops / max(cost.weight_bytes + cost.data_bytes, 1)
    seconds = scale * typical.cycles() / _CYCLES_PER_SECOND
    return Candidate(
        name, objection, seconds, cost.scratch_bytes, intensity, measured_seconds, typical.problem.arithmetic.name
    )


def _cell(value: float | None, scale: float, digits: int) -> str:
    return "-" if value is None else f"{value * scale:.{digits}f}"
