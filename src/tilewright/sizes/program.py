"""The expressions and guards of one lowering as straight-line code. It is plain data, and a loop interprets it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tilewright.sizes.size import ARITHMETIC, GUARDS, Operation, Size, Trace

_ON_INTEGERS: dict[str, Callable[[Any, Any], Any]] = {**ARITHMETIC, **GUARDS}
_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {**_ON_INTEGERS, "minimum": np.minimum, "maximum": np.maximum}

Instruction = tuple[str, int, int]
"""An operation's name, and the slots of its two operands. Its result takes the next slot."""


class SizeProgram(NamedTuple):
    """Code on a list of slots: first the variables, then the constants, then a result for each instruction."""

    constants: tuple[int, ...] = ()
    checks: tuple[Instruction, ...] = ()
    """The guards and the instructions that they need. These run first, to reject a template that does not fit."""
    guards: tuple[int, ...] = ()
    """The slots that must all be true."""
    body: tuple[Instruction, ...] = ()

    def evaluate(self, variables: Sequence[int]) -> list[int] | None:
        """All the slots, or None if a guard fails."""
        slots = [*variables, *self.constants]
        try:
            _interpret(self.checks, slots, _ON_INTEGERS)
        except ZeroDivisionError:
            return None  # Every divisor that may be 0 has a guard.
        if not all(map(slots.__getitem__, self.guards)):
            return None
        _interpret(self.body, slots, _ON_INTEGERS)
        return slots

    def admits(self, variables: Sequence[np.ndarray | int]) -> Any:
        """Whether the guards hold, for each of many sets of variables. Each variable is an array, or one number."""
        return reduce(operator.and_, self.verdicts(variables), True)

    def verdicts(self, variables: Sequence[np.ndarray | int]) -> list[Any]:
        """As `admits`, for each guard alone, in the order of the trace."""
        slots = [*map(np.asarray, variables), *self.constants]
        with np.errstate(all="ignore"):
            _interpret(self.checks, slots, _ON_ARRAYS)
        return [slots[guard] for guard in self.guards]

    def computed(self, variables: Sequence[np.ndarray | int], wanted: Iterable[int]) -> dict[int, Any]:
        """The `wanted` slots, and those that they follow from, for many sets of variables that the guards admit."""
        slots: dict[int, Any] = dict(enumerate((*variables, *self.constants)))
        instructions = list(enumerate((*self.checks, *self.body), len(slots)))
        needed = set(wanted)
        for slot, (_, left, right) in reversed(instructions):
            if slot in needed:
                needed.update((left, right))
        for slot, (name, left, right) in instructions:
            if slot in needed:
                slots[slot] = _ON_ARRAYS[name](slots[left], slots[right])
        return slots


def _interpret(instructions: Iterable[Instruction], slots: list[Any], functions: dict[str, Any]) -> None:
    for name, left, right in instructions:
        slots.append(functions[name](slots[left], slots[right]))


def extract_program(trace: Trace, results: Sequence[Size]) -> tuple[SizeProgram, list[int]]:
    """The program that checks a trace's guards and computes `results`, and the slot of each result."""
    guards = [operation for operation in trace.operations if operation.result is None]
    checks = _needed(trace.operations, [operand for guard in guards for operand in (guard.left, guard.right)])
    checked = set(map(id, checks))
    body = [operation for operation in _needed(trace.operations, results) if id(operation) not in checked]

    operands = [operand for operation in (*checks, *guards, *body) for operand in (operation.left, operation.right)]
    constants = sorted({operand for operand in operands if not isinstance(operand, Size)})
    constant_slots = {constant: slot for slot, constant in enumerate(constants, len(trace.variables))}
    size_slots = {id(variable): slot for slot, variable in enumerate(trace.variables)}

    def slot_of(operand: Size | int) -> int:
        return size_slots[id(operand)] if isinstance(operand, Size) else constant_slots[operand]

    instructions = []
    first_result = len(trace.variables) + len(constants)
    for slot, (name, left, right, result) in enumerate((*checks, *guards, *body), first_result):
        instructions.append((name, slot_of(left), slot_of(right)))
        size_slots[id(result)] = slot
    end_of_checks = len(checks) + len(guards)
    program = SizeProgram(
        constants=tuple(constants),
        checks=tuple(instructions[:end_of_checks]),
        guards=tuple(range(first_result + len(checks), first_result + end_of_checks)),
        body=tuple(instructions[end_of_checks:]),
    )
    return program, [slot_of(result) for result in results]


def _needed(operations: Sequence[Operation], results: Iterable[Size | int]) -> list[Operation]:
    """The operations that `results` are computed by, in order."""
    wanted = {id(result) for result in results}
    kept = []
    for operation in reversed(operations):
        if operation.result is not None and id(operation.result) in wanted:
            kept.append(operation)
            wanted.update((id(operation.left), id(operation.right)))
    return kept[::-1]
