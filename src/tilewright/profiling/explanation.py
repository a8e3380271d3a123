"""The result of `explain`, and its text: the time by algorithm, the slowest steps, and then every step."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.profiling.names import algorithm_name, op_names, reason_for
from tilewright.profiling.text_table import Column, Row, table_lines
from tilewright.runtime.step import Step

_SLOWEST = 5
_OPS = Column("ops", least_width=20)
_ALGORITHM = Column("algorithm")
_NAME = Column("name", least_width=14, keeps_end=True)
_OUTPUT = Column("output")
_NUMBERS = [Column(title, ">") for title in ("ms", "time", "of peak", "skipped", "zeros", "gain")]
_REASON = Column("reason", least_width=48)


@dataclass(frozen=True)
class Explanation:
    """The steps of one run. It prints as tables that fit the terminal, or 80 columns if there is none."""

    steps: Sequence[Step]
    peak_flops: float
    """The float32 operations in a second that these threads reach when they do nothing else."""
    target: str
    threads: int

    def __str__(self) -> str:
        return _Text(self, shutil.get_terminal_size().columns).whole()

    __repr__ = __str__


def by_algorithm(steps: Sequence[Step]) -> dict[str, list[Step]]:
    """The steps under the name of each algorithm, from the one that takes the most time."""
    groups: dict[str, list[Step]] = {}
    for step in steps:
        groups.setdefault(algorithm_name(step), []).append(step)
    return dict(sorted(groups.items(), key=lambda group: -sum(step.seconds for step in group[1])))


class _Text:
    """Formats an explanation for a given width. Each section's method gives a list of lines."""

    def __init__(self, explanation: Explanation, width: int) -> None:
        self._explanation = explanation
        self._steps = explanation.steps
        self._width = width
        self._seconds = sum(step.seconds for step in self._steps)

    def whole(self) -> str:
        if not self._steps:
            return "\n".join(self._wrapped("This run has no steps."))
        sections = {
            "Time by algorithm": self._algorithms(),
            "Slowest steps": self._slowest(),
            "Outside the kernels": self._host_steps(),
            "Every step, in running order": self._every_step(),
        }
        parts = [[*self._wrapped(title), *lines] for title, lines in sections.items() if lines]
        return "\n\n".join("\n".join(lines) for lines in [*parts, self._footer()])

    def _algorithms(self) -> list[str]:
        groups = by_algorithm(self._steps) | {"total": self._steps}
        rows = [{"algorithm": name, "steps": str(len(steps)), **self._timing(steps)} for name, steps in groups.items()]
        spare = ("steps", "skipped", "of peak")
        table = table_lines([_ALGORITHM, Column("steps", ">"), *_NUMBERS], rows, self._width, spare)
        return [line for lines in table for line in lines]

    def _slowest(self) -> list[str]:
        """The table of the slowest steps. A step's name and reason stand below it, so they show at any width."""
        steps = sorted(self._steps, key=lambda step: -step.seconds)[:_SLOWEST]
        rows = list(map(self._row, steps))
        spare = ("output", "gain", "zeros", "skipped", "of peak", "time")
        lines, *row_lines = table_lines([_OPS, _OUTPUT, _ALGORITHM, *_NUMBERS], rows, self._width, spare)
        for row, own_lines in zip(rows, row_lines):
            note = ": ".join(filter(None, (row["name"], row["reason"])))
            lines += [*own_lines, *self._wrapped(note, indent=2)]
        return lines

    def _host_steps(self) -> list[str]:
        """The steps that NumPy or PyTorch ran, counted by their ops and reason."""
        rows = [self._row(step) for step in self._steps if step.is_host]
        lines = []
        for (ops, reason), count in Counter((row["ops"], row["reason"]) for row in rows).most_common():
            lines += self._wrapped(ops + (f" ({count} steps)" if count > 1 else "") + (f": {reason}" if reason else ""))
        return lines

    def _every_step(self) -> list[str]:
        columns = [_OPS, _NAME, _OUTPUT, _ALGORITHM, *_NUMBERS, _REASON]
        rows = list(map(self._row, self._steps))
        spare = ("reason", "time", "of peak", "output", "gain", "zeros", "skipped", "name")
        return [line for lines in table_lines(columns, rows, self._width, spare) for line in lines]

    def _footer(self) -> list[str]:
        explanation = self._explanation
        text = (
            f"The FMA peak is {explanation.peak_flops / 1e9:.0f} GFLOP/s ({explanation.target}, threads: "
            f"{explanation.threads}). Shares of it count the work by the op's definition, so Winograd can pass 100%."
        )
        if any("int" in step.precision for step in self._steps):
            text += " So can integers."
        if any(step.skipped for step in self._steps):
            text += " So can steps that have skipped a share of their products, whose inputs were zero."
        if any(step.zeros for step in self._steps):
            text += " So can skipping zero weights, whose gain is an estimate against the best dense algorithm."
        return self._wrapped(text)

    def _row(self, step: Step) -> Row:
        return {
            "ops": _escaped("+".join(op_names(step))),
            "name": _escaped(step.name),
            "output": "x".join(map(str, step.shape)),
            "algorithm": algorithm_name(step),
            **self._timing([step]),
            "zeros": f"{step.zeros:.1%}" if step.zeros else "",
            "gain": f"{step.gain:.2f}x" if step.zeros else "",
            "reason": _escaped(reason_for(step)),
        }

    def _timing(self, steps: Sequence[Step]) -> Row:
        seconds = sum(step.seconds for step in steps)
        flops = sum(step.flops for step in steps)
        skipped_flops = sum(step.skipped * step.flops for step in steps)
        return {
            "skipped": f"{skipped_flops / flops:.0%}" if skipped_flops else "",
            "ms": f"{seconds * 1e3:.3f}",
            "time": f"{seconds / (self._seconds or 1):.1%}",
            "of peak": f"{flops / seconds / self._explanation.peak_flops:.0%}" if flops and seconds else "",
        }

    def _wrapped(self, text: str, indent: int = 0) -> list[str]:
        margin = " " * min(indent, self._width - 1)
        return textwrap.wrap(text, self._width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)


def _escaped(text: str) -> str:
    """The text in printable ASCII, in which each letter takes one column on any terminal."""
    return text.encode("unicode_escape").decode()
