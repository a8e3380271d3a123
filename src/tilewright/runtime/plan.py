"""A plan: tables of kernel calls over one arena, with host steps between them. Runs never change it."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.errors import Error, InvalidArgumentError
from tilewright.jit import Status
from tilewright.runtime.array import ARENA, FIRST_PORT, TABLES, WORDS, Array, Shape
from tilewright.runtime.dispatch import LINE, MAX_THREADS, CallWord, JobWord
from tilewright.runtime.interruption import check_interruption
from tilewright.runtime.memory import allocate, allocate_lasting
from tilewright.runtime.pool import thread_pool
from tilewright.sizes.program import SizeProgram
from tilewright.support.internals import address_of


class DirectSumsNeeded(Error):
    """An optimistic plan met data that its transforms or its rounding would harm. The run is repeated without them."""


@dataclass(slots=True)
class Step:
    """A piece of a plan as a user sees it: some ops, and how they are computed.

    Its shape, flops, bytes and tensors can be relied on only in a plan that is made for `explain`.
    """

    ops: tuple[str, ...]
    algorithm: str = ""
    reason: str = ""
    name: str = ""
    shape: tuple[int, ...] = ()
    flops: int = 0
    """Multiplications and additions by the ops' definition. An algorithm may do fewer."""
    bytes_moved: int = 0
    """The size of the tensors that the step reads and writes, with the weights as packed. Each tensor counts once."""
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """The ids of the graph's tensors, without constants. A view counts as written by the steps that fill it."""
    zeros: float = 0.0
    """The share of the step's constant weights that are zero."""
    gain: float = 1.0
    """The speed-up from skipping those zeros over the best dense algorithm, by the selector's estimates."""
    precision: str = ""
    """The type of the weights that the step's products really multiply, such as float32, int16 or int8."""
    is_host: bool = False
    seconds: float = 0.0
    kernels: list[str] = field(default_factory=list)
    onnx_types: tuple[str, ...] = ()
    """In an ONNX model, the types of the nodes that the step's ops came from."""

    @property
    def title(self) -> str:
        return "+".join(self.ops) + (f" {self.name!r}" if self.name else "")


class Segment(NamedTuple):
    """Rows of the table that run in one native call."""

    start: int
    stop: int


class HostCall(NamedTuple):
    """NumPy code between two segments. `function(*arrays)` writes its results into the last of its arguments."""

    function: Callable[..., object]
    arrays: Sequence[Array]
    step: Step


class OutputLayout(NamedTuple):
    """The arguments of `fresh_array` for one output."""

    shape: Shape
    dtype: np.dtype
    strides: Shape


Team = Callable[[int], None]
"""Runs the job at an address on threads other than the pool's."""


class Workspace:
    """The memory that one run changes. It serves any plan, and grows to fit."""

    def __init__(self, team: Team | None = None) -> None:
        self.team = team
        self.arena = allocate(0)
        self.arena_address = 0
        self.context = (ctypes.c_int64 * 0)()
        self._job_memory = allocate(8 * (JobWord.CURSORS + MAX_THREADS * LINE), MAX_THREADS)
        self.job_address = address_of(self._job_memory)
        self.job = (ctypes.c_int64 * JobWord.CURSORS).from_address(self.job_address)

    def fit(self, arena_bytes: int, ports: int) -> None:
        if arena_bytes > self.arena.size:
            self.arena = allocate(0)  # The old arena goes first, so that the two never exist together.
            arena = allocate_lasting(arena_bytes)
            # In one step: Ctrl-C between the two would leave the address of freed memory.
            self.arena, self.arena_address = arena, address_of(arena)
        if FIRST_PORT + ports > len(self.context):
            self.context = (ctypes.c_int64 * (FIRST_PORT + ports))()

    def run_calls(
        self,
        table_address: int,
        calls: int,
        threads: int,
        scratch: tuple[int, int] = (0, 0),
        times: np.ndarray | None = None,
    ) -> int:
        """Run the rows of a table, and give their `Status`. `scratch` is (offset, bytes for each thread)."""
        team = self.team if threads > 1 else None
        pool = thread_pool(1 if team else threads)
        context = self.context
        ctypes.memset(self.job_address, 0, 8 * (JobWord.CURSORS + threads * LINE))
        self.job[: JobWord.POOL + 1] = [
            table_address,
            calls,
            threads,
            ctypes.addressof(context),
            self.arena_address + scratch[0],
            scratch[1],
            0 if times is None else address_of(times),
            pool.address,
        ]
        status = Status.PAUSED.value
        while status == Status.PAUSED:
            check_interruption()
            context[0] = Status.OK
            (team or pool.run)(self.job_address)
            status = context[0]
        return status


class Workspaces:
    """A pool of workspaces. Each concurrent caller takes its own, so the pool grows to the most callers at once."""

    def __init__(self, team: Team | None = None) -> None:
        self._team = team
        self._idle: list[Workspace] = []

    def take(self) -> Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return Workspace(self._team)

    def give_back(self, workspace: Workspace) -> None:
        self._idle.append(workspace)

    @contextmanager
    def borrowed(self) -> Iterator[Workspace]:
        workspace = self.take()
        try:
            yield workspace
        finally:
            self.give_back(workspace)

    def release(self) -> None:
        self._idle.clear()


@dataclass(frozen=True)
class Plan:
    table: np.ndarray
    words: np.ndarray
    """The arguments that the table's rows point to."""
    tables: np.ndarray
    """Lookup tables that are computed from the sizes for the kernels to read, such as a Resize's positions."""
    parts: Sequence[Segment | HostCall]
    outputs: Sequence[OutputLayout]
    steps: Sequence[Step]
    call_steps: Sequence[Step]
    """The step that each row of the table belongs to."""
    arena_bytes: int
    scratch_bytes: int
    """The size of each thread's scratch, which follows the arena in memory."""
    threads: int
    checked: bool
    table_address: int
    words_address: int
    tables_address: int
    sizes: SizeProgram
    """The size program of the plan's template."""
    owner: object
    """The object that keeps the kernels and the constants alive."""

    def run(self, ports: Sequence[np.ndarray], workspace: Workspace, seconds: dict[int, float] | None = None) -> None:
        """Run on `ports`, which must be laid out as when the plan was built.

        If `seconds` is given, each step's time is added to it, under the step's `id`.
        """
        workspace.fit(self.arena_bytes + self.threads * self.scratch_bytes, len(ports))
        if self.checked:
            workspace.arena[: self.arena_bytes] = 0xFF
        context = workspace.context
        context[ARENA] = workspace.arena_address
        context[WORDS] = self.words_address
        context[TABLES] = self.tables_address
        context[FIRST_PORT : FIRST_PORT + len(ports)] = list(map(address_of, ports))
        for part in self.parts:
            if isinstance(part, Segment):
                self._run_segment(part, workspace, seconds)
                continue
            check_interruption()
            started = time.perf_counter()
            with np.errstate(all="ignore"):
                part.function(*(array.numpy(context[array.buffer.base]) for array in part.arrays))
            if seconds is not None:
                seconds[id(part.step)] = seconds.get(id(part.step), 0) + time.perf_counter() - started

    def _run_segment(self, segment: Segment, workspace: Workspace, seconds: dict[int, float] | None) -> None:
        table = self.table_address + 8 * CallWord.WORDS * segment.start
        calls = segment.stop - segment.start
        times = None if seconds is None else np.zeros(calls, np.int64)
        scratch = (self.arena_bytes, self.scratch_bytes)
        status = workspace.run_calls(table, calls, self.threads, scratch, times)
        if status:
            # The task that failed is counted as done, and no later call has started.
            first_tasks = self.table[segment.start : segment.stop, CallWord.FIRST_TASK]
            started = int(np.count_nonzero(first_tasks < workspace.job[JobWord.DONE]))
            raise _failure(Status(status), self.call_steps[segment.start + started - 1])
        if seconds is not None and times is not None:
            for step, nanoseconds in zip(self.call_steps[segment.start :], times.tolist()):
                seconds[id(step)] = seconds.get(id(step), 0) + nanoseconds * 1e-9


def _failure(status: Status, step: Step) -> Error:
    subject = step.title
    if status == Status.NEEDS_DIRECT_SUMS:
        return DirectSumsNeeded(f"{subject}: its data needs direct sums.")
    if status == Status.BAD_INDEX:
        return InvalidArgumentError(f"{subject}: an index is out of range.")
    return Error(f"{subject}: a kernel ({', '.join(step.kernels)}) reached outside its tensor. Please report this bug.")
