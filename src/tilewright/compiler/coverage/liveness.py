"""Finds what the rest of a schedule needs to know about each register. Runs that agree on that much are alike."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum

from tilewright.compiler.control_flow import needed_values
from tilewright.compiler.program import Program
from tilewright.runtime.schedule import Schedule, Unit
from tilewright.runtime.walker.words import Opcode


class Need(IntEnum):
    """Each need includes those before it."""

    NOTHING = 0
    SHAPE = 1
    HINT = 2
    """Its value decides a jump. Without the value, both ways are taken."""
    VALUE = 3
    """Its value sets a shape."""


Needs = Mapping[int, Need]

_BRANCHES = (Opcode.JUMP_UNLESS, Opcode.JUMP_AT_COUNT, Opcode.JUMP_AT_LENGTH, Opcode.JUMP_IF_STARTED)
_VIEWS = (Opcode.MOVE, Opcode.RANK)
_RESHAPINGS = (Opcode.ITEM, Opcode.APPEND, Opcode.MOVE_AXIS)


def needs_of(schedule: Schedule, programs: Sequence[Program]) -> list[Needs]:
    """The needs before each instruction. `programs` has one for each unit."""
    instructions = schedule.instructions.tolist()
    needs: list[Needs] = [{} for _ in instructions]
    has_changed = True
    while has_changed:
        has_changed = False
        for pc, (opcode, *operands) in reversed(list(enumerate(instructions))):
            following = _successors(pc, opcode, operands)
            after = _greatest(pair for each in following for pair in needs[each].items())
            before = _before(schedule, programs, opcode, operands, after)
            has_changed |= before != needs[pc]
            needs[pc] = before
    return needs


def value_operands(unit: Unit, program: Program, after: Needs) -> list[int]:
    """The numbers of a unit's inputs whose values set shapes, in the unit itself or by way of its outputs.

    A count follows from no value: every number up to its bound is tried.
    """
    results = [x for x, register in zip(program.outputs, unit.outputs) if after.get(register) == Need.VALUE]
    sources = needed_values([node for node in program.nodes if not hasattr(node.operator, "largest_count")], results)
    return [number for number, x in enumerate(program.inputs) if x in sources or number in unit.classifier.pinned]


def _successors(pc: int, opcode: int, operands: Sequence[int]) -> list[int]:
    if opcode in (Opcode.JUMP, Opcode.REPEAT):
        return [operands[0]]
    if opcode in _BRANCHES:
        return [operands[0], pc + 1]
    return [] if opcode == Opcode.END else [pc + 1]


def _greatest(pairs: Iterable[tuple[int, Need]]) -> dict[int, Need]:
    needs: dict[int, Need] = {}
    for register, need in pairs:
        if need > needs.get(register, Need.NOTHING):
            needs[register] = need
    return needs


def _before(
    schedule: Schedule, programs: Sequence[Program], opcode: int, operands: Sequence[int], after: dict[int, Need]
) -> Needs:
    """The needs before an instruction. This takes the registers that it writes out of `after`."""
    first, second, third, *_ = operands
    reads: list[tuple[int, Need]] = []
    if opcode == Opcode.RUN:
        unit = schedule.units[first]
        valued = value_operands(unit, programs[first], after)
        reads = [(each, Need.VALUE if number in valued else Need.SHAPE) for number, each in enumerate(unit.inputs)]
        for register in unit.outputs:
            after.pop(register, None)
    elif opcode == Opcode.HOST:
        for register in schedule.host_steps[first].outputs:
            after.pop(register, None)
    elif opcode in _VIEWS:
        reads = [(second, after.pop(first, Need.NOTHING))]
    elif opcode in _RESHAPINGS:
        reads = [(second, min(after.pop(first, Need.NOTHING), Need.SHAPE))]
    elif opcode == Opcode.COUNT:
        reads = [(second, max(after.pop(first, Need.NOTHING), Need.HINT))]
    elif opcode in (Opcode.CONSTANT, Opcode.CLEAR, Opcode.START_LOOP):
        after.pop(first, None)
    elif opcode in (Opcode.JUMP_UNLESS, Opcode.JUMP_IF_STARTED, Opcode.REPEAT):
        reads = [(second, Need.HINT)]
    elif opcode in (Opcode.JUMP_AT_COUNT, Opcode.JUMP_AT_LENGTH):
        reads = [(second, Need.HINT), (third, Need.HINT if opcode == Opcode.JUMP_AT_COUNT else Need.SHAPE)]
    elif opcode == Opcode.SAME_LENGTH:
        reads = [(first, Need.SHAPE), (second, Need.SHAPE)]
    return _greatest([*after.items(), *reads])
