"""The figures that a report shows for each step, worked out once."""

from dataclasses import dataclass

from tilewright.profiling.explanation import Explanation, by_algorithm
from tilewright.profiling.names import algorithm_name, op_names
from tilewright.runtime.step import Step

# Okabe and Ito's palette, which stays distinct under colour blindness. Rarer algorithms share the grey.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a900")
_GREY = "#8c959f"


@dataclass(frozen=True)
class Row:
    """The figures of one step. Rates are per second, and 0 if no time was measured."""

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
        return f"{self.number}. {'+'.join(op_names(step))} {step.name}\n{self.algorithm}, {step.seconds * 1e3:.3f} ms"


@dataclass(frozen=True)
class Profile:
    rows: list[Row]
    seconds: float
    peak_flops: float
    bandwidth: float

    @classmethod
    def of(cls, explanation: Explanation, bandwidth: float) -> "Profile":
        steps = explanation.steps
        total = sum(step.seconds for step in explanation.steps)
        colours = dict(zip(by_algorithm(steps), _COLOURS))
        rows = []
        for number, step in enumerate(steps, 1):
            algorithm = algorithm_name(step)
            rates = [amount / step.seconds if step.seconds else 0 for amount in (step.flops, step.bytes_moved)]
            rows.append(
                Row(number, step, algorithm, colours.get(algorithm, _GREY), step.seconds / (total or 1), *rates)
            )
        return cls(rows, total, explanation.peak_flops, bandwidth)
