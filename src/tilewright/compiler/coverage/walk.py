"""Walks a schedule as the native walker would, but on shapes, for many runs at once, and down every branch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial

import numpy as np

from tilewright.compiler.coverage.liveness import Need, Needs, needs_of, value_operands
from tilewright.compiler.coverage.outcomes import template_outcome, value_outcome
from tilewright.compiler.coverage.regions import Outcome, Part, Regions, TooManyRegions
from tilewright.compiler.coverage.states import Column, States, Tensor, merged, values_of
from tilewright.compiler.loops import Iterating
from tilewright.compiler.runner import Units
from tilewright.compiler.variables import has_products
from tilewright.errors import Error, InvalidArgumentError
from tilewright.jit import INT64
from tilewright.runtime.template_table import TemplateTable
from tilewright.runtime.walker.words import Mode, Opcode
from tilewright.sizes.classes import Classifier, SizeClass

# An op that pins a size needs a template for each, and a network takes about 0.1 s to lower.
_MOST_TEMPLATES = 4096
# Nobody has asked for the sizes that the data may set, so they get less time.
_MOST_TEMPLATES_FOR_DATA = 128
_MOST_ITERATIONS = 1024
# The limits on the runs at one instruction: their numbers, of 8 bytes each, and their structures.
_MOST_NUMBERS = 1 << 24
_MOST_STRUCTURES = 64
# The runs that counts and loops may add in all. A few million are checked in a second.
_MOST_ADDED_ROWS = 1 << 24
_SAMPLED_ROWS = 1024
_SAMPLED_COUNTS = np.unique([(1 << power) + step for power in range(41) for step in (-1, 0, 1)])
_UNBOUNDED = 1 << 40


class Doubt(Enum):
    """Why some runs may need a template that a walk has not made."""

    INPUT_VALUES = "the values of an input set shapes"
    DATA = "the data sets a size that has no known bound"
    HOST_STEP = "an op that runs in NumPy sets shapes"
    LOOP = "a loop's shapes do not repeat"
    TOO_MANY = "the data can set too many sizes to check"


_Next = Iterable[tuple[int, States]]
"""Where runs go on: the number of an instruction, and their states there."""


class Walk:
    """Makes the templates of all the runs that `follow` is given. It runs no kernel of theirs."""

    def __init__(self, units: Units, table: TemplateTable) -> None:
        self.doubts: set[Doubt] = set()
        self.is_accepted = False
        """Whether some run has reached the end."""
        self.refusal: Error | None = None
        """The error of the last run that a unit has refused."""
        self._units = units
        self._table = table
        self._schedule = units.scheduled.schedule
        self._instructions = self._schedule.instructions.tolist()
        self._programs = [unit.program for unit in units.scheduled.programs]
        self._needs = needs_of(self._schedule, self._programs)
        self._regions: dict[Hashable, Regions] = {}
        self._seen = defaultdict[int, set[Hashable]](set)
        """For each loop's counter, the states that have started an iteration after the first."""
        self._rows_left = _MOST_ADDED_ROWS
        self._follows_data = False
        """Whether the present runs have sizes that a count or a loop has added."""
        self._random = np.random.default_rng(0)

    def follow(self, inputs: Sequence[Tensor], rows: int) -> None:
        """Instructions are taken in order, so that the runs of two branches meet again, and add up."""
        registers = dict(enumerate(inputs))
        for register, x in registers.items():
            if self._needs[0].get(register) == Need.VALUE:
                self.doubts.add(Doubt.INPUT_VALUES)
            else:
                registers[register] = x.without_values()
        self._follows_data = False
        waiting = {0: [States(rows, registers)]}
        while waiting:
            pc = min(waiting)
            opcode, *operands = self._instructions[pc]
            instruction = getattr(self, f"_{Opcode(opcode).name.lower()}")
            arrived = [_trimmed(states, self._needs[pc]) for states in waiting.pop(pc)]
            if len(arrived) > 1 or pc > 0 and opcode == Opcode.RUN:
                arrived = self._thinned(merged(arrived))
            for states in arrived:
                for following, after in instruction(pc, states, *operands):
                    if after.rows:
                        waiting.setdefault(following, []).append(after)

    def _thinned(self, all_states: list[States]) -> list[States]:
        """The same runs, or a sample of them if they are too many."""
        if len(all_states) <= _MOST_STRUCTURES and sum(x.rows * _width(x) for x in all_states) <= _MOST_NUMBERS:
            return all_states
        self.doubts.add(Doubt.TOO_MANY)
        return [self._sample(states) for states in all_states[:_MOST_STRUCTURES]]

    def _sample(self, states: States) -> States:
        return states.taken(self._random.choice(states.rows, min(states.rows, _SAMPLED_ROWS), replace=False))

    def _spread(self, states: States, register: int) -> States:
        """A run for each value that a register's count may have."""
        count = states.registers[register]
        if count.values is None or count.most is None:
            return states
        self._follows_data = True
        lengths = np.broadcast_to(count.most - count.values[0] + 1, states.rows)
        total = lengths.sum(dtype=float)
        if total <= self._rows_left and total * _width(states) <= _MOST_NUMBERS:
            self._rows_left -= int(total)
            steps = np.arange(int(total)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            states = states.taken(np.repeat(np.arange(states.rows), lengths))
        else:
            self.doubts.add(Doubt.DATA if np.max(count.most) >= _UNBOUNDED else Doubt.TOO_MANY)
            states = self._sample(states)
            steps = np.tile(_SAMPLED_COUNTS, states.rows)
            states = states.taken(np.repeat(np.arange(states.rows), len(_SAMPLED_COUNTS)))
        count = states.registers[register]
        assert count.values is not None and count.most is not None
        most = np.where(count.most >= _UNBOUNDED, _MOST_ITERATIONS, count.most)
        values = np.minimum(count.values[0] + steps, most)
        return states.updated({register: count._replace(values=(values,), most=None)})

    def _run(self, pc: int, states: States, number: int, *_: int) -> _Next:
        unit = self._schedule.units[number]
        known = states.registers
        has_shapes = all(register in known for register in unit.inputs)
        if not has_shapes or any(known[unit.inputs[each]].values is None for each in unit.classifier.pinned):
            # Whatever has lost a shape has left its own doubt, unless it was a host step.
            self.doubts.add(Doubt.DATA if has_shapes else Doubt.HOST_STEP)
            yield pc + 1, states.updated(dict.fromkeys(unit.outputs))
            return
        valued = value_operands(unit, self._programs[number], self._needs[pc + 1])
        for place in valued:
            states = self._spread(states, unit.inputs[place])
        # Only a product can ask for a repeat by direct sums.
        for mode in (0, Mode.DIRECT_SUMS) if has_products(self._programs[number]) else (0,):
            work_out = partial(template_outcome, self._units, self._table, number, mode)
            for part in self._parts((number, mode), unit.classifier, work_out, states, unit.inputs):
                outputs = {
                    register: part.outcome.output(place, part.variables)
                    for place, register in enumerate(unit.outputs)
                    if register in self._needs[pc + 1]
                }
                for after in self._with_values(pc, number, valued, states.taken(part.rows).updated(outputs)):
                    yield pc + 1, _trimmed(after, self._needs[pc + 1])

    def _with_values(self, pc: int, number: int, valued: Sequence[int], states: States) -> Iterator[States]:
        """The states after a unit, with the values of its outputs that later instructions ask for."""
        unit = self._schedule.units[number]
        program = self._programs[number]
        needs = {x: self._needs[pc + 1].get(each, Need.NOTHING) for x, each in zip(program.outputs, unit.outputs)}
        wanted = {x: register for x, register in zip(program.outputs, unit.outputs) if needs[x] >= Need.HINT}
        if not wanted:
            yield states
            return
        given = tuple(place for place in valued if states.registers[unit.inputs[place]].is_known)
        stated = tuple(None if place in given else own for place, own in enumerate(unit.classifier.stated_shapes))
        classifier = unit.classifier._replace(stated_shapes=stated, pinned=given)
        work_out = partial(value_outcome, program, wanted, [x for x in wanted if needs[x] == Need.VALUE])
        for part in self._parts((number, given), classifier, work_out, states, unit.inputs):
            after = states.taken(part.rows)
            outputs = {
                register: after.registers[register]._replace(values=x.values, most=x.most)
                for place, register in enumerate(wanted.values())
                if (x := part.outcome.output(place, part.variables))
            }
            yield after.updated(outputs)

    def _parts(
        self,
        key: Hashable,
        classifier: Classifier,
        work_out: Callable[[SizeClass, Sequence[int]], Outcome],
        states: States,
        inputs: Sequence[int],
    ) -> Iterator[Part]:
        """The runs that a unit accepts, by the regions that are kept under `key`."""
        if key not in self._regions:
            self._regions[key] = Regions(classifier, work_out)
        most = _MOST_TEMPLATES_FOR_DATA if self._follows_data else _MOST_TEMPLATES
        try:
            for part in self._regions[key].parts([states.registers[x] for x in inputs], states.rows, most):
                if part.outcome.refusal is None:
                    yield part
                else:
                    self.refusal = part.outcome.refusal
        except TooManyRegions:
            if not self._follows_data:
                message = f"Over {most:,} sizes in these ranges each need a plan of their own. Narrow the ranges."
                refused = f" Some were refused: {self.refusal}" if self.refusal else ""
                raise InvalidArgumentError(message + refused) from None
            self.doubts.add(Doubt.TOO_MANY)

    def _host(self, pc: int, states: States, number: int, *_: int) -> _Next:
        # A body that Python drives has templates of its own.
        if isinstance(self._units.scheduled.dynamic_steps[number].node.operator, Iterating):
            self.doubts.add(Doubt.HOST_STEP)
        yield pc + 1, states.updated(dict.fromkeys(self._schedule.host_steps[number].outputs))

    def _move(self, pc: int, states: States, register: int, source: int, *_: int) -> _Next:
        yield pc + 1, states.updated({register: states.registers.get(source)})

    def _constant(self, pc: int, states: States, register: int, number: int, *_: int) -> _Next:
        x = self._schedule.constants[number]
        tensor = None if x.dtype.hasobject else Tensor.row_major(x.dtype, x.shape, values_of(x))
        yield pc + 1, states.updated({register: tensor})

    def _clear(self, pc: int, states: States, *_: int) -> _Next:
        yield pc + 1, states

    def _jump(self, pc: int, states: States, target: int, *_: int) -> _Next:
        yield target, states

    def _jump_unless(self, pc: int, states: States, target: int, condition: int, *_: int) -> _Next:
        value = _number_in(states, condition)
        yield target, states if value is None else states.where(value == 0)
        yield pc + 1, states if value is None else states.where(value != 0)

    def _start_loop(self, pc: int, states: States, counter: int, *_: int) -> _Next:
        self._seen[counter].clear()
        yield pc + 1, states.updated({counter: _counter(0)})

    def _jump_at_count(self, pc: int, states: States, target: int, counter: int, limit: int, *_: int) -> _Next:
        return self._jump_at(pc, states, target, counter, _number_in(states, limit))

    def _jump_at_length(self, pc: int, states: States, target: int, counter: int, tensor: int, *_: int) -> _Next:
        x = states.registers.get(tensor)
        return self._jump_at(pc, states, target, counter, x.shape[0] if x else None)

    def _jump_at(self, pc: int, states: States, target: int, counter: int, limit: Column | None) -> _Next:
        """Unless its count sets a shape, an iteration after the first stands for all later ones that start alike."""
        count = _least_in(states, counter)
        stands_for_later = np.all(count > 0) and self._needs[pc][counter] != Need.VALUE
        most = _UNBOUNDED if limit is None else np.clip(limit, 0, _UNBOUNDED)
        going_on = states.updated({counter: _counter(count, most if stands_for_later else None)})
        if limit is None:
            yield target, going_on
        else:
            is_reached = (count >= most) | stands_for_later & (most < _UNBOUNDED)
            yield target, states.updated({counter: _counter(most)}).where(is_reached)
        yield pc + 1, going_on.where(count < most)

    def _repeat(self, pc: int, states: States, target: int, counter: int, *_: int) -> _Next:
        self._follows_data = True
        self._rows_left -= states.rows
        count = _least_in(states, counter) + 1
        states = states.updated({counter: _counter(count)})
        if self._needs[target][counter] != Need.VALUE:
            states = states.where(self._first_sightings(states.updated({counter: None}), self._seen[counter]))
        if states.rows and (np.any(count > _MOST_ITERATIONS) or self._rows_left < 0):
            self.doubts.add(Doubt.LOOP)
            # The loop may end here, so the rest of the schedule is still sampled.
            yield pc + 1, states
        else:
            yield target, states

    @staticmethod
    def _first_sightings(states: States, seen: set[Hashable]) -> np.ndarray:
        """Which runs are not among those `seen`. They all are afterwards."""
        matrix = np.empty((states.rows, len(states.columns())), INT64)
        for place, column in enumerate(states.columns()):
            matrix[:, place] = column
        structure = states.structure()
        keys = [(structure, row.tobytes()) for row in matrix]
        is_new = np.array([key not in seen for key in keys])
        seen.update(keys)
        return is_new

    def _jump_if_started(self, pc: int, states: States, target: int, counter: int, *_: int) -> _Next:
        """This follows a loop, whose stacks get their length here."""
        has_started = _least_in(states, counter) > 0
        yield pc + 1, states.where(np.logical_not(has_started))
        states = states.where(has_started)
        appended = [row[1] for row in self._instructions if row[0] == Opcode.APPEND and row[3] == counter]
        if states.rows and (stacks := [register for register in appended if register in states.registers]):
            states = self._spread(states, counter)
            count = _least_in(states, counter)
            items = {register: states.registers[register] for register in stacks}
            states = states.updated({each: Tensor.row_major(x.dtype, (count, *x.shape)) for each, x in items.items()})
        yield target, states

    def _append(self, pc: int, states: States, stack: int, item: int, *_: int) -> _Next:
        """Until its loop ends, a stack is known by its last item."""
        return self._move(pc, states, stack, item)

    def _count(self, pc: int, states: States, register: int, counter: int, rank: int, *_: int) -> _Next:
        values = (_least_in(states, counter),) if self._needs[pc][counter] == Need.VALUE else None
        yield pc + 1, states.updated({register: Tensor.row_major(INT64, (1,) * rank, values)})

    def _rank(self, pc: int, states: States, register: int, source: int, rank: int, *_: int) -> _Next:
        x = states.registers.get(source)
        yield pc + 1, states.updated({register: x and x._replace(shape=(1,) * rank, strides=(1,) * rank)})

    def _item(self, pc: int, states: States, register: int, source: int, *_: int) -> _Next:
        x = states.registers.get(source)
        yield pc + 1, states.updated({register: x and Tensor(x.dtype, x.shape[1:], x.strides[1:])})

    def _move_axis(
        self, pc: int, states: States, register: int, source: int, axis: int, place: int, reverses: int
    ) -> _Next:
        if x := states.registers.get(source):
            rank = len(x.shape)
            if not (-rank <= axis < rank and -rank <= place < rank):
                self.refusal = InvalidArgumentError(f"A Scan's axis is out of range for a tensor of rank {rank}.")
                return
            axes = list(zip(x.shape, x.strides))
            size, stride = axes.pop(axis)
            axes.insert(place % rank, (size, -stride if reverses else stride))
            x = Tensor(x.dtype, *zip(*axes))
        yield pc + 1, states.updated({register: x})

    def _same_length(self, pc: int, states: States, first: int, second: int, *_: int) -> _Next:
        if first in states.registers and second in states.registers:
            is_same = states.registers[first].shape[0] == states.registers[second].shape[0]
            if not np.all(is_same):
                self.refusal = InvalidArgumentError("A Scan's inputs must all have one length.")
            states = states.where(is_same)
        yield pc + 1, states

    def _end(self, pc: int, states: States, *_: int) -> _Next:
        self.is_accepted = True
        return ()


def _trimmed(states: States, needs: Needs) -> States:
    """The states, with no more than is needed."""
    kept: Mapping[int, Tensor] = {
        register: x if needs[register] > Need.SHAPE else x.without_values()
        for register, x in states.registers.items()
        if register in needs
    }
    return States(states.rows if kept else 1, kept)


def _width(states: States) -> int:
    """How many numbers each run takes."""
    return 1 + sum(map(np.ndim, states.columns()))


def _counter(least: Column, most: Column | None = None) -> Tensor:
    return Tensor(INT64, (), (), (least,), most)


def _least_in(states: States, counter: int) -> Column:
    values = states.registers[counter].values
    assert values is not None
    return values[0]


def _number_in(states: States, register: int) -> Column | None:
    """The one element of a register's tensor, if that is known."""
    x = states.registers.get(register)
    return x.values[0] if x and x.is_known and x.values and len(x.values) == 1 else None
