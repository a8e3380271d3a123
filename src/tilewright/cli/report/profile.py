"""The figures that a report shows for each step, worked out once."""

from dataclasses import dataclass

from tilewright.profiling import Explanation
from tilewright.runtime.plan import Step

# Okabe and Ito's palette, which stays distinct under colour blindness. Rarer algorithms share the grey.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a900")
_GREY = "#8c959f"


@dataclass(frozen=True)
class Row:
    """One step. Rates are for each second, and 0 if no time was measured."""

    number: int
    step: Step
    algorithm: str
    colour: str
    share: float
    flop_rate: float
    byte_rate: float

    @property
    def link(self) -> str:
        return f"#step-{self.number}"

    @property
    def summary(self) -> str:
        step = self.step
        return f"{self.number}. {'+'.join(step.ops)} {step.name}\n{self.algorithm}, {step.seconds * 1e3:.3f} ms"


@dataclass(frozen=True)
class Profile:
    rows: list[Row]
    seconds: float
    peak_flops: float
    bandwidth: float

    @classmethod
    def of(cls, explanation: Explanation, bandwidth: float) -> "Profile":
        steps, total = explanation.steps, sum(step.seconds for step in explanation.steps)
        algorithms = [_algorithm(step) for step in steps]
        seconds: dict[str, float] = {}
        for algorithm, step in zip(algorithms, steps):
            seconds[algorithm] = seconds.get(algorithm, 0) + step.seconds
        colours = dict(zip(sorted(seconds, key=lambda algorithm: -seconds[algorithm]), _COLOURS))
        rows = []
        for number, (algorithm, step) in enumerate(zip(algorithms, steps), 1):
            rates = [amount / step.seconds if step.seconds else 0 for amount in (step.flops, step.bytes_moved)]
            rows.append(
                Row(number, step, algorithm, colours.get(algorithm, _GREY), step.seconds / (total or 1), *rates)
            )
        return cls(rows, total, explanation.peak_flops, bandwidth)

    def by_algorithm(self) -> list[list[Row]]:
        """The rows of each algorithm, from the one that takes the most time."""
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.algorithm, []).append(row)
        return sorted(groups.values(), key=lambda rows: -sum(row.share for row in rows))


def _algorithm(step: Step) -> str:
    if step.is_host:
        return f"{step.algorithm} (host)"
    return f"{step.algorithm} ({step.precision})" if "int" in step.precision else step.algorithm
