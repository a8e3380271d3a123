"""Collects the instructions of a schedule, with its registers, jumps, units and host steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.compiler.dynamic_step import DynamicStep
from tilewright.compiler.program import Program
from tilewright.compiler.variables import classifier_of
from tilewright.runtime.schedule import HostStep, Schedule, Scope, Unit, encoded
from tilewright.runtime.step import Step
from tilewright.runtime.walker.words import Opcode


class UnitProgram(NamedTuple):
    """What a unit's templates are lowered from."""

    program: Program
    any_layout: bool
    """Whether the outputs may keep the layout that the kernels write. If not, they are row-major."""


class Assembler:
    """A schedule under construction. Each instruction that is emitted follows the one before."""

    def __init__(self) -> None:
        self.programs: list[UnitProgram] = []
        self.dynamic_steps: list[DynamicStep] = []
        self._instructions: list[list[int]] = []
        self._registers = 0
        self._units: list[Unit] = []
        self._host_steps: list[HostStep] = []
        self._constants: list[np.ndarray] = []
        self._scopes: list[Scope] = []
        self._loops: list[tuple[int, int, Step]] = []

    @property
    def position(self) -> int:
        """The number of the next instruction."""
        return len(self._instructions)

    def new_registers(self, count: int) -> list[int]:
        self._registers += count
        return list(range(self._registers - count, self._registers))

    def new_register(self) -> int:
        return self.new_registers(1)[0]

    def emit(self, opcode: Opcode, *operands: int) -> None:
        self._instructions.append([opcode, *operands])

    def jump_ahead(self, opcode: Opcode, *operands: int) -> int:
        """Emit a forward jump, and return its number. `land` sets its target later."""
        self.emit(opcode, -1, *operands)
        return self.position - 1

    def land(self, *jumps: int) -> None:
        """Have these jumps go to the next instruction."""
        for jump in jumps:
            self._instructions[jump][1] = self.position

    def move(self, registers: Sequence[int], sources: Sequence[int]) -> None:
        for register, source in zip(registers, sources):
            self.emit(Opcode.MOVE, register, source)

    def clear(self, *registers: int) -> None:
        for register in registers:
            self.emit(Opcode.CLEAR, register)

    def load(self, register: int, value: np.ndarray) -> None:
        self.emit(Opcode.CONSTANT, register, len(self._constants))
        self._constants.append(np.require(value, requirements=["C", "A"]))

    def run(self, unit: UnitProgram, pinned: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Emit the run of a unit between registers. `pinned` are its input tensors whose values set shapes."""
        self.emit(Opcode.RUN, len(self._units))
        self._units.append(Unit(classifier_of(unit.program, pinned), tuple(inputs), tuple(outputs)))
        self.programs.append(unit)

    def host(self, dynamic: DynamicStep, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.emit(Opcode.HOST, len(self._host_steps))
        self._host_steps.append(HostStep(tuple(inputs), tuple(outputs), dynamic.step))
        self.dynamic_steps.append(dynamic)

    @contextmanager
    def scope(self, subject: object, counter: int | None = None) -> Iterator[None]:
        """An error in the instructions emitted inside will name `subject`, and the count of `counter` if given."""
        start = self.position
        yield
        self._scopes.append(Scope(start, self.position, str(subject), counter))

    @contextmanager
    def loop(self, step: Step) -> Iterator[int]:
        """Start a loop, and yield its counter's register. The instructions emitted inside are reported as `step`."""
        counter = self.new_register()
        first = self.position
        self.emit(Opcode.START_LOOP, counter)
        yield counter
        self._loops.append((first, self.position, step))
        self.clear(counter)

    def schedule(self, inputs: int, results: Sequence[int]) -> Schedule:
        return Schedule(
            instructions=encoded([*self._instructions, [Opcode.END]]),
            inputs=inputs,
            results=tuple(results),
            registers=self._registers,
            units=tuple(self._units),
            host_steps=tuple(self._host_steps),
            constants=tuple(self._constants),
            scopes=tuple(self._scopes),
            loops=tuple(self._loops),
        )
