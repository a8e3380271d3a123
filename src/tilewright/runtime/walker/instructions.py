"""The walker's entry, which Python and C share, and the instructions that branch and loop."""

import inspect

from tilewright.jit import BOOL, INT64, Builder, Effort, Value
from tilewright.runtime.dispatch import PAUSE_NANOSECONDS, now
from tilewright.runtime.walker.memory import State, Tensor, copy_words
from tilewright.runtime.walker.types import TYPE_WORDS
from tilewright.runtime.walker.units import UnitRun
from tilewright.runtime.walker.words import (
    INSTRUCTION_WORDS,
    BufferWord,
    Opcode,
    Phase,
    RegisterWord,
    Request,
    ScheduleWord,
    StateWord,
)


def walk_schedule(k: Builder) -> None:
    """Run the schedule of the workspace at `arguments`, from where it stopped, up to its next `Request`."""
    k.effort = Effort.LIGHT
    started = k.variable(0)
    with k.repeat() as leave_if:
        state = State(k, leave_if)
        schedule = state.table(StateWord.SCHEDULE)
        with k.when(state[StateWord.PHASE].equals(int(Phase.START))):
            _start(state)
        pc = state[StateWord.PC]
        instruction = k.memory(schedule.load(ScheduleWord.INSTRUCTIONS)).moved(pc * INSTRUCTION_WORDS)
        instructions = _Instructions(state, pc)
        for opcode in Opcode:
            with k.when(instruction.load(0).equals(int(opcode))):
                method = getattr(instructions, opcode.name.lower())
                method(*(instruction.load(1 + word) for word in range(len(inspect.signature(method).parameters))))
        state[StateWord.PC] = instructions.next_pc.value
        with k.when(pc >= state[StateWord.TRACE_FROM]):
            state.request(Request.TRACE, pc)
        # The host needs pauses to see Ctrl-C. A long job pauses itself, but not many short jobs, nor an empty loop.
        is_later_unit = (pc > 0) & instruction.load(0).equals(int(Opcode.RUN))
        with k.when(is_later_unit | instruction.load(0).equals(int(Opcode.REPEAT))):
            time = now(k, state.table(StateWord.POOL))
            started.value = k.select(started.value > 0, started.value, time)
            with k.when(~(time - started.value).within(PAUSE_NANOSECONDS)):
                state.request(Request.PAUSE)


def _start(state: State) -> None:
    """Forget the last run. The host has put the inputs in the first registers."""
    k = state.k
    schedule = state.table(StateWord.SCHEDULE)
    with k.loop(schedule.load(ScheduleWord.INPUTS), schedule.load(ScheduleWord.REGISTERS)) as number:
        state.register(number).words.store(RegisterWord.BLOCK, value=0)
    with k.loop(state[StateWord.BLOCK_COUNT]) as number:
        state.block(number).store(BufferWord.USERS, value=0)
    state[StateWord.PC] = 0
    state[StateWord.IS_REPEATED] = 0
    state[StateWord.PHASE] = Phase.CHOOSING


class _Instructions:
    """A method for each `Opcode`, which documents its operands. A counter's register has its count at `ADDRESS`."""

    def __init__(self, state: State, pc: Value) -> None:
        self._k = state.k
        self._state = state
        self.next_pc = state.k.variable(pc + 1)

    def run(self, unit: Value, first_operand: Value, inputs: Value, outputs: Value) -> None:
        UnitRun(self._state, unit, first_operand, inputs, outputs).run()

    def host(self, step: Value) -> None:
        self._state[StateWord.PC] = self.next_pc.value
        self._state.request(Request.HOST_STEP, step)

    def move(self, register: Value, source: Value) -> None:
        self._view(register, source)

    def constant(self, register: Value, number: Value) -> None:
        state = self._state
        constants = self._k.memory(state.table(StateWord.SCHEDULE).load(ScheduleWord.CONSTANTS))
        state.share(state.register(register), Tensor(constants.moved(number * int(RegisterWord.WORDS))))

    def clear(self, register: Value) -> None:
        self._state.clear(self._state.register(register))

    def jump(self, target: Value) -> None:
        self.next_pc.value = target

    def jump_unless(self, target: Value, condition: Value) -> None:
        tensor = self._state.register(condition)
        self._state.require(tensor.has_type(BOOL) & tensor.elements().equals(1))
        self._jump_if(tensor.element(0).equals(0), target)

    def start_loop(self, counter: Value) -> None:
        self._state.register(counter).words.store(RegisterWord.ADDRESS, value=0)

    def jump_at_count(self, target: Value, counter: Value, limit: Value) -> None:
        tensor = self._state.register(limit)
        self._state.require(tensor.is_integer() & tensor.elements().equals(1))
        self._jump_if(self._count(counter) >= tensor.as_count(), target)

    def jump_at_length(self, target: Value, counter: Value, tensor: Value) -> None:
        self._jump_if(self._count(counter) >= self._state.register(tensor).shape.load(0), target)

    def jump_if_started(self, target: Value, counter: Value) -> None:
        self._jump_if(self._count(counter) > 0, target)

    def repeat(self, target: Value, counter: Value) -> None:
        self._state.register(counter).words.store(RegisterWord.ADDRESS, value=self._count(counter) + 1)
        self.jump(target)

    def count(self, register: Value, counter: Value, rank: Value) -> None:
        state = self._state
        tensor = state.register(register)
        state.place_in(tensor, state.free_block(self._k.index(INT64.itemsize)))
        tensor.words.store(RegisterWord.TYPE, value=TYPE_WORDS[INT64])
        self._k.memory(tensor.address).store(0, value=self._count(counter))
        self._give_one_element(tensor, rank)

    def rank(self, register: Value, source: Value, rank: Value) -> None:
        self._state.require(self._state.register(source).elements().equals(1))
        self._give_one_element(self._view(register, source), rank)

    def item(self, register: Value, source: Value, counter: Value) -> None:
        whole = self._state.register(source)
        item = self._view(register, source)
        item.words.store(RegisterWord.RANK, value=whole.rank - 1)
        item.words.store(RegisterWord.ADDRESS, value=whole.address + self._count(counter) * whole.strides.load(0))
        copy_words(self._k, whole.shape.moved(1), item.shape, item.rank)
        copy_words(self._k, whole.strides.moved(1), item.strides, item.rank)

    def append(self, register: Value, source: Value, counter: Value) -> None:
        k = self._k
        state = self._state
        stack = state.register(register)
        item = state.register(source)
        count = self._count(counter)
        item_bytes = item.elements() * item.item_bytes
        state.require(2 * (item.rank + 1) + int(RegisterWord.SHAPE) <= int(RegisterWord.WORDS))
        room = k.variable(-1)
        with k.when(count > 0):
            state.require(stack.type_word.equals(item.type_word) & stack.rank.equals(item.rank + 1))
            with k.loop(item.rank) as axis:
                state.require(stack.shape.load(axis + 1).equals(item.shape.load(axis)))
            room.value = k.memory(stack.words.load(RegisterWord.BLOCK)).load(BufferWord.BYTES)
        with k.when(room.value < (count + 1) * item_bytes):
            # The stack's room doubles, so that copying it costs a constant time for each item.
            block = state.free_block((2 * count + 1) * item_bytes)
            with k.when(count > 0):
                stack.copy_to(block.load(BufferWord.ADDRESS))
            state.place_in(stack, block)
        stack.words.store(RegisterWord.TYPE, value=item.type_word)
        stack.words.store(RegisterWord.RANK, value=item.rank + 1)
        stack.shape.store(0, value=count + 1)
        copy_words(k, item.shape, stack.shape.moved(1), item.rank)
        stack.make_row_major()
        item.copy_to(stack.address + count * item_bytes)

    def move_axis(self, register: Value, source: Value, axis: Value, place: Value, reverses: Value) -> None:
        k = self._k
        old = self._state.register(source)
        axis, place = (k.select(each < 0, each + old.rank, each) for each in (axis, place))
        self._state.require(axis.within(old.rank) & place.within(old.rank))
        new = self._view(register, source)
        with k.loop(old.rank) as position:
            among_others = position - (position > place).astype(INT64)
            origin = k.select(position.equals(place), axis, among_others + (among_others >= axis).astype(INT64))
            new.shape.store(position, value=old.shape.load(origin))
            new.strides.store(position, value=old.strides.load(origin))
        with k.when(reverses > 0):
            stride = old.strides.load(axis)
            new.words.store(RegisterWord.ADDRESS, value=old.address + k.maximum(old.shape.load(axis) - 1, 0) * stride)
            new.strides.store(place, value=-stride)

    def same_length(self, tensor: Value, other: Value) -> None:
        first, second = (self._state.register(each).shape.load(0) for each in (tensor, other))
        self._state.require(first.equals(second))

    def end(self) -> None:
        self._state.request(Request.DONE)

    def _view(self, register: Value, source: Value) -> Tensor:
        tensor = self._state.register(register)
        self._state.share(tensor, self._state.register(source))
        return tensor

    def _give_one_element(self, tensor: Tensor, rank: Value) -> None:
        tensor.words.store(RegisterWord.RANK, value=rank)
        with self._k.loop(rank) as axis:
            tensor.shape.store(axis, value=1)
        tensor.make_row_major()

    def _count(self, counter: Value) -> Value:
        return self._state.register(counter).address

    def _jump_if(self, condition: Value, target: Value) -> None:
        self.next_pc.value = self._k.select(condition, target, self.next_pc.value)
