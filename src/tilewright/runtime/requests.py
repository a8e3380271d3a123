"""What Python does for the walker: it lowers, allocates, runs host steps, keeps a log, and words the errors."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright.errors import Error, InvalidArgumentError
from tilewright.jit import Status
from tilewright.runtime.array import WORDS
from tilewright.runtime.interruption import check_interruption
from tilewright.runtime.linking import LinkedTemplate
from tilewright.runtime.memory import address_of
from tilewright.runtime.step import Step
from tilewright.runtime.template import HostPart, Place, Segment, Template
from tilewright.runtime.walker.pool_words import CallWord, JobWord
from tilewright.runtime.walker.types import TYPES
from tilewright.runtime.walker.words import HeadWord, Mode, Opcode, RegisterWord, Request, StateWord
from tilewright.runtime.workspace import Workspace, array_at, words_at
from tilewright.sizes.classes import EXACT, Into
from tilewright.support.boxes import is_box

if TYPE_CHECKING:
    from tilewright.runtime.machine import Machine

# The results of host steps that no register holds any more are dropped once there may be so many, or so many bytes.
_MOST_UNSWEPT = 64
_MOST_UNSWEPT_BYTES = 1 << 20


class DirectSumsNeeded(Error):
    """An optimistic plan met data that its transforms or its rounding would harm. The run is repeated without them."""


class PlanRun(NamedTuple):
    """A template that has run, with its `words` filled in."""

    template: Template
    words: np.ndarray
    sums_directly: bool
    """Whether it is a repeat after a failed check."""

    @property
    def arena_bytes(self) -> int:
        return int(self.words[HeadWord.ARENA_BYTES])

    @property
    def scratch_bytes(self) -> int:
        """The scratch of each thread."""
        return int(self.words[HeadWord.SCRATCH_BYTES])


@dataclass
class RunLog:
    """What a run did. With `reports`, its steps have all their figures. A loop is one step."""

    reports: bool = False
    seconds: dict[int, float] = field(default_factory=dict)
    """Each step's time, by its `id`."""
    steps: list[Step] = field(default_factory=list)
    plans: list[PlanRun] = field(default_factory=list)

    def add_time(self, step: Step, seconds: float) -> None:
        self.seconds[id(step)] = self.seconds.get(id(step), 0.0) + seconds


class Requests:
    """Answers the requests of one run."""

    def __init__(
        self,
        machine: Machine,
        workspace: Workspace,
        inputs: Sequence[np.ndarray],
        into: Into | None,
        log: RunLog | None,
    ) -> None:
        self._machine = machine
        self._schedule = machine.schedule
        self._workspace = workspace
        self._state = workspace.state
        self._inputs = inputs
        self._into = into
        self._log = log
        self._held: dict[int, np.ndarray] = {}
        """The results of host steps, by the word `BLOCK` of the registers that hold them, which is below 0."""
        self._last_handle = 0
        self._unswept = self._unswept_bytes = 0
        self._open_loop: tuple[Step, float] | None = None

    def answer(self, request: Request) -> None:
        check_interruption()
        # The walker has passed a host step by the time that it asks for it.
        pc = self._state[StateWord.PC] - (request is Request.HOST_STEP)
        try:
            _ANSWERS[request](self, pc, self._state[StateWord.WANTED])
        except Error as error:
            if subjects := self._subjects(pc):
                raise type(error)(": ".join([*subjects, str(error)])) from None
            raise

    def copy_of(self, register: int) -> np.ndarray:
        """A register's tensor in new row-major memory. The copy of a box shares the box's contents."""
        return self._array(register).copy()

    def _array(self, register: int) -> np.ndarray:
        workspace = self._workspace
        if not TYPES[workspace.word(register, RegisterWord.TYPE)].hasobject:
            return workspace.view(register)
        if handle := workspace.word(register, RegisterWord.BLOCK):
            return self._held[handle]
        address = workspace.word(register, RegisterWord.ADDRESS)
        return next(x for x in (*self._inputs, *self._schedule.constants) if is_box(x) and address_of(x) == address)

    def _subjects(self, pc: int) -> list[str]:
        subjects = []
        for start, stop, subject, counter in reversed(self._schedule.scopes):
            if start <= pc < stop:
                count = "" if counter is None else f" {self._workspace.word(counter, RegisterWord.ADDRESS)}"
                subjects.append(subject + count)
        return subjects

    def _is_traced(self, pc: int) -> bool:
        return bool(pc >= self._state[StateWord.TRACE_FROM])

    def _give_memory(self, pc: int, size: int) -> None:
        self._workspace.grow(self._state[StateWord.WANTED_BUFFER], size)

    def _start_workers(self, pc: int, threads: int) -> None:
        self._workspace.pool.start_workers(threads)

    def _go_on(self, pc: int, wanted: int) -> None:
        """Python has had its turn to handle signals."""

    def _provide_template(self, pc: int, mode: int) -> None:
        number = int(self._schedule.instructions[pc, 1])
        table = self._machine.templates
        if table.listing_address(number) != self._state[StateWord.TEMPLATE]:
            return  # Another thread has added one meanwhile.
        unit = self._schedule.units[number]
        operands = [self._array(register) for register in unit.inputs]
        optimistic = not mode & Mode.DIRECT_SUMS
        try:
            table.provide(number, *unit.classifier.classify(operands, self._into, optimistic), mode)
            if table.listing_address(number) == self._state[StateWord.TEMPLATE]:
                # One is listed that admits the sizes, but its size program overflows int64. Exact sizes need none.
                exact = unit.classifier._replace(ratio=EXACT)
                table.provide(number, *exact.classify(operands, self._into, optimistic), mode)
                assert table.listing_address(number) != self._state[StateWord.TEMPLATE], (
                    "a template misses its own class"
                )
        except DirectSumsNeeded:
            # Packing has met weights that cannot be rounded.
            if not optimistic:
                raise
            self._state[StateWord.IS_REPEATED] = 1

    def _run_host_step(self, pc: int, number: int) -> None:
        inputs, outputs, step = self._schedule.host_steps[number]
        started = time.perf_counter()
        # A result may keep a view of an input, and the input's block is soon used again.
        results = self._machine.run_host_step(number, [self.copy_of(register) for register in inputs])
        self._sweep()
        for register, result in zip(outputs, results):
            self._last_handle -= 1
            self._held[self._last_handle] = result = np.require(result, requirements="A")
            self._workspace.clear(register)
            self._workspace.put(register, result, self._last_handle)
            self._unswept += 1
            self._unswept_bytes += result.nbytes
        if self._log and self._is_traced(pc):
            self._log.steps.append(step)
            self._log.add_time(step, time.perf_counter() - started)

    def _sweep(self) -> None:
        if self._unswept > _MOST_UNSWEPT or self._unswept_bytes > _MOST_UNSWEPT_BYTES:
            blocks = self._workspace.column(RegisterWord.BLOCK, self._schedule.registers)
            self._held = {handle: self._held[handle] for handle in blocks if handle < 0}
            self._unswept = self._unswept_bytes = 0

    def _linked(self) -> LinkedTemplate:
        return self._machine.templates.by_address[self._state[StateWord.TEMPLATE]]

    def _plan_words(self, template: Template) -> Sequence[int]:
        return words_at(self._workspace.context[WORDS], len(template.words))  # type: ignore[return-value]

    def _run_host_part(self, pc: int, number: int) -> None:
        linked = self._linked()
        part = linked.parts[number]
        assert isinstance(part, HostPart)
        words = self._plan_words(linked.template)
        started = time.perf_counter()
        with np.errstate(all="ignore"):
            part.function(*(self._placed(place, words) for place in part.arrays))
        if self._log and self._is_traced(pc):
            self._log.add_time(part.step, time.perf_counter() - started)

    def _placed(self, place: Place, words: Sequence[int]) -> np.ndarray:
        base, offset, *sizes = words[place.position : place.position + 2 + 2 * place.rank]
        address = self._workspace.context[base] + offset
        return array_at(address, place.dtype, tuple(sizes[: place.rank]), tuple(sizes[place.rank :]))

    def _trace(self, _: int, pc: int) -> None:
        log = self._log
        assert log is not None
        opcode = self._schedule.instructions[pc, 0]
        if self._open_loop is not None:
            step, started = self._open_loop
            log.add_time(step, time.perf_counter() - started)
            self._open_loop = None
        elif opcode == Opcode.START_LOOP:
            _, last, step = next(loop for loop in self._schedule.loops if loop[0] == pc)
            log.steps.append(step)
            self._state[StateWord.TRACE_FROM] = last
            self._open_loop = step, time.perf_counter()
        elif opcode == Opcode.RUN:
            linked = self._linked()
            template = linked.template
            words = np.array(self._plan_words(template))
            log.steps += template.steps
            log.plans.append(PlanRun(template, words, bool(linked.mode & Mode.DIRECT_SUMS)))
            times = words_at(self._state[StateWord.TIMES], len(template.calls))
            for step, nanoseconds in zip(template.call_steps, times):
                log.add_time(step, nanoseconds * 1e-9)

    def _fail_in_kernel(self, pc: int, status: int) -> None:
        linked = self._linked()
        segment = linked.parts[self._state[StateWord.PART]]
        assert isinstance(segment, Segment)
        job = self._workspace.job
        # The task that failed is counted as done, and no later call has started.
        table = words_at(job[JobWord.TABLE], job[JobWord.CALLS] * CallWord.WORDS)
        started = sum(first < job[JobWord.DONE] for first in table[CallWord.FIRST_TASK :: CallWord.WORDS])
        step = linked.template.call_steps[segment.start + started - 1]
        if status == Status.NEEDS_DIRECT_SUMS:
            raise DirectSumsNeeded(f"{step.title}: its data needs direct sums.")
        if status == Status.BAD_INDEX:
            raise InvalidArgumentError(f"{step.title}: an index is out of range.")
        kernels = ", ".join(step.kernels)
        raise Error(f"{step.title}: a kernel ({kernels}) reached outside its tensor. Please report this bug.")

    def _refuse_operand(self, pc: int, _: int) -> None:
        opcode, *operands = self._schedule.instructions[pc].tolist()
        raise InvalidArgumentError(self._complaint(Opcode(opcode), operands))

    def _complaint(self, opcode: Opcode, operands: list[int]) -> str:
        first, second, third, fourth, _ = operands
        if opcode in (Opcode.JUMP_UNLESS, Opcode.RANK):
            return f"the condition is {_described(self._array(second))}, not one bool."
        if opcode is Opcode.JUMP_AT_COUNT:
            return f"the trip count is {_described(self._array(third))}, not one integer."
        if opcode is Opcode.SAME_LENGTH:
            lengths = [len(self._array(register)) for register in (first, second)]
            return f"its scan inputs have the lengths {lengths}, but must all have one."
        if opcode is Opcode.MOVE_AXIS:
            return f"axis {third or fourth} is out of range for a tensor of rank {self._array(second).ndim}."
        count = self._workspace.word(third, RegisterWord.ADDRESS)
        item = _described(self._array(second))
        if not count:
            return f"a scan output is {item}, which leaves no room for another axis."
        earliest = _described(self._array(first)[0, ...])
        return f"a scan output is {earliest} at first and {item} in iteration {count}, but must stay the same."


def _described(x: np.ndarray) -> str:
    return f"{x.dtype}{list(x.shape)}"


_ANSWERS: dict[Request, Callable[[Requests, int, int], None]] = {
    Request.MEMORY: Requests._give_memory,
    Request.TEMPLATE: Requests._provide_template,
    Request.WORKERS: Requests._start_workers,
    Request.HOST_STEP: Requests._run_host_step,
    Request.HOST_PART: Requests._run_host_part,
    Request.PAUSE: Requests._go_on,
    Request.TRACE: Requests._trace,
    Request.KERNEL_FAILED: Requests._fail_in_kernel,
    Request.BAD_OPERAND: Requests._refuse_operand,
}
