"""A compiled model as plain data: instructions over registers that hold tensors. It has no address and no callable."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.runtime.step import Step
from tilewright.runtime.walker.words import INSTRUCTION_WORDS, Opcode
from tilewright.sizes.classes import Classifier


class Unit(NamedTuple):
    """Ops whose shapes all follow from their inputs. Each class of those inputs has its own templates."""

    classifier: Classifier
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """The registers that it reads and writes."""


class HostStep(NamedTuple):
    """An op that the host runs between two units, with the registers that it reads and writes."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    step: Step


class Scope(NamedTuple):
    """The instructions from `start` up to `stop`, which an error blames on `subject`."""

    start: int
    stop: int
    subject: str
    counter: int | None = None
    """For a loop's body, the register whose count follows the subject."""


class Schedule(NamedTuple):
    """The inputs are in the first registers. At the end, the results are in the registers `results`."""

    instructions: np.ndarray
    """A row for each: its `Opcode`, and then its operands. `RUN` has only its unit until the schedule is linked."""
    inputs: int
    results: tuple[int, ...]
    registers: int
    units: tuple[Unit, ...]
    host_steps: tuple[HostStep, ...] = ()
    constants: tuple[np.ndarray, ...] = ()
    scopes: tuple[Scope, ...] = ()
    """Inner ones come first."""
    loops: tuple[tuple[int, int, Step], ...] = ()
    """Each loop's first instruction, its last, and the one step that it is reported as."""

    @classmethod
    def of_one_unit(cls, classifier: Classifier, inputs: int, outputs: int) -> "Schedule":
        unit = Unit(classifier, tuple(range(inputs)), tuple(range(inputs, inputs + outputs)))
        return cls(encoded([[Opcode.RUN, 0], [Opcode.END]]), inputs, unit.outputs, inputs + outputs, (unit,))

    def __str__(self) -> str:
        lines = [f"inputs {list(range(self.inputs))}"]
        parts: dict[int, Sequence[Unit | HostStep]] = {Opcode.RUN: self.units, Opcode.HOST: self.host_steps}
        for number, (opcode, *operands) in enumerate(self.instructions.tolist()):
            if opcode in parts:
                part = parts[opcode][operands[0]]
                operands = [operands[0], part.inputs, "->", part.outputs]
            lines.append(" ".join(map(str, [number, Opcode(opcode).name, *operands])))
        return "\n".join([*lines, f"results {list(self.results)}"])


def encoded(instructions: list[list[int]]) -> np.ndarray:
    return np.array([row + [0] * (INSTRUCTION_WORDS - len(row)) for row in instructions], np.int64)
