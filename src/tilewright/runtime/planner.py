"""Builds a plan, one kernel call at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tilewright.errors import OutOfMemoryError
from tilewright.jit import Kernel, Target, compile_kernel, current_target
from tilewright.runtime.arena import lay_out
from tilewright.runtime.array import ABSOLUTE, ARENA, FIRST_PORT, SCRATCH, Array, Buffer, Shape, dense_strides
from tilewright.runtime.dispatch import CallWord
from tilewright.runtime.memory import CACHE_LINE, address_of, allocate_lasting, ceil_div, round_up
from tilewright.runtime.plan import HostCall, Plan, Segment, Step, Workspace

# Far above any machine's memory, and low enough that no offset or task number can overflow.
_MAX_BYTES = 1 << 46
# Handing a task to another thread costs about a microsecond, so it should hold a few.
_MIN_TASK_CYCLES = 10_000
# Ctrl-C is seen only between tasks.
_MAX_TASK_CYCLES = 100_000_000


Precision = Literal["float32", "fast"]


@dataclass(frozen=True)
class Settings:
    """What all the plans of one model or layer share."""

    threads: int
    exact: bool = False
    tune: bool = False
    target: Target = field(default_factory=current_target)
    precision: Precision = "float32"


class Planner:
    """Collects buffers and calls. `finish` lays out the arena and fills the table."""

    def __init__(self, settings: Settings, *, finite: bool = True) -> None:
        self.settings, self.target, self.threads = settings, settings.target, settings.threads
        self.finite = finite
        """Whether algorithms may assume finite data. If it is not, their plan stops with `NotFiniteError`."""
        self.step = Step(())
        self.copies: dict[Hashable, Array] = {}
        """Arrays in another layout that earlier calls have made."""
        self._steps: list[Step] = []
        self._call_steps: list[Step] = []
        self._rows: list[int] = []
        self._words: list[int] = []
        self._parts: list[Segment | HostCall] = []
        self._owned: list[object] = []
        self._buffers: list[Buffer] = []
        self._unplaced_scratch: list[Buffer] = []
        self._relocations: list[tuple[int, Buffer]] = []
        self._writers: dict[int, list[Step]] = {}
        self._moved: dict[tuple[int, Buffer], int] = {}
        self._ports = self._moment = self._tasks = self._scratch_bytes = self._most_tasks = 0

    def begin(self, *ops: str, name: str = "") -> Step:
        """Start a step. It is listed only if it comes to do any work."""
        if not self.step.kernels:
            self._record_view(self.step)
        self.step = Step(ops, name=name)
        return self.step

    @contextmanager
    def aside(self, step: Step) -> Iterator[None]:
        """Put some calls in a step of their own, and then go on with the present one."""
        present, self.step = self.step, step
        yield
        self.step = present

    def port(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Array:
        """The next of the arrays that the caller gives to each run."""
        self._ports += 1
        buffer = Buffer(_size_in_bytes(shape, dtype), FIRST_PORT + self._ports - 1)
        return Array(buffer, dtype, shape, dense_strides(shape) if strides is None else strides)

    def empty(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Array:
        """A tensor in the arena, with its axes in `order`."""
        shape = tuple(shape)
        return Array(Buffer(_size_in_bytes(shape, dtype)), dtype, shape, dense_strides(shape, order))

    def scratch(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Array:
        """A tensor that each thread has to itself, during the call that it is given to."""
        strides = strides or dense_strides(shape)
        size = round_up(_size_in_bytes((shape[0], strides[0]), dtype), CACHE_LINE)
        self._unplaced_scratch.append(buffer := Buffer(size, SCRATCH))
        return Array(buffer, dtype, shape, strides)

    def prepare(
        self,
        source: Array,
        form: Hashable,
        shape: Shape,
        fill: Callable[[Planner, Array], None],
        dtype: np.dtype | None = None,
    ) -> Array:
        """An array that `fill(planner, out)` derives from `source`: once if that is constant, or else in every run."""
        dtype = source.dtype if dtype is None else dtype
        if not source.is_constant:
            out = self.empty(shape, dtype)
            fill(self, out)
            return out
        key, prepared = (source[1:], form), source.buffer.prepared
        if key not in prepared:
            data = allocate_lasting(_size_in_bytes(shape, dtype)).view(dtype).reshape(shape)
            planner = Planner(self.settings)
            fill(planner, planner.port(shape, dtype))
            planner.finish().run([data], Workspace())
            prepared[key] = Array.of(data)
        return prepared[key]

    def share(self, units: int, unit_cycles: float, each_thread: int = 4) -> int:
        """How many of `units` equal pieces of work one task should take, so that a thread has `each_thread` tasks."""
        even = units if self.threads == 1 else ceil_div(units, each_thread * self.threads)
        unit_cycles = max(unit_cycles, 1e-3)
        return max(1, min(max(even, int(_MIN_TASK_CYCLES / unit_cycles)), int(_MAX_TASK_CYCLES / unit_cycles), units))

    def kernel(self, function: Callable[..., None], *options: Hashable) -> Kernel:
        return compile_kernel(self.target, function, *options)

    def call(self, kernel: Kernel, tasks: int, /, **arguments: Any) -> None:
        """Run `kernel` once for each task number below `tasks`, on any threads, after all earlier calls.

        An argument that the kernel declares by `Builder.record` is a dict of the record's fields.
        """
        arguments = _flattened(arguments)
        scratch_bytes = self._place_scratch(arguments.values()) if self._unplaced_scratch else 0
        if tasks == 0:
            return
        words = self._words
        self._rows += (kernel.code.address, 8 * len(words), self._tasks, tasks)
        assert len(arguments) == len(kernel.parameters), f"{kernel.name} takes {kernel.parameters}"
        for name, length, dtype, contiguous in kernel.parameters:
            value = arguments[name]
            if length is None:
                words.append(value)
            elif dtype is None:
                assert len(value) == length, f"{kernel.name}: {name} is {value}"
                words += value
            else:
                assert value.dtype == dtype and len(value.shape) == length, f"{kernel.name}: {name} is {value}"
                assert not (contiguous and length) or value.strides[-1] == 1 or value.shape[-1] <= 1, name
                self._encode(value)
        start = len(self._call_steps)
        if self._tasks:
            previous = self._parts.pop()
            assert isinstance(previous, Segment)
            start = previous.start
        self._call_steps.append(self.step)
        self._parts.append(Segment(start, len(self._call_steps)))
        self._tasks += tasks
        self._most_tasks = max(self._most_tasks, tasks)
        self._scratch_bytes = max(self._scratch_bytes, scratch_bytes)
        self._owned.append(kernel)
        self._record(kernel.name)

    def host(self, function: Callable[..., object], *arrays: Array) -> None:
        """Call `function` with the NumPy form of each array, between two native segments."""
        for array in arrays:
            self._use(array)
        self._parts.append(HostCall(function, arrays, self.step))
        self._tasks = 0
        self.step.is_host = True
        self._record("numpy")

    def finish(self) -> Plan:
        arena_bytes = lay_out(self._buffers)
        for position, buffer in self._relocations:
            self._words[position] += buffer.offset
        words = np.array(self._words, np.int64)
        table = np.array(self._rows, np.int64).reshape(-1, CallWord.WORDS)
        table[:, CallWord.ARGUMENTS] += address_of(words)
        return Plan(
            table=table,
            parts=self._parts,
            steps=self._steps,
            call_steps=self._call_steps,
            arena_bytes=arena_bytes,
            scratch_bytes=self._scratch_bytes,
            threads=max(1, min(self.threads, self._most_tasks)),
            flush_subnormals=not self.settings.exact,
            checked=self.target.checked,
            table_address=address_of(table),
            owned=[words, *self._owned],
        )

    def _place_scratch(self, arguments: Iterable[Any]) -> int:
        """Lay out a call's scratch, and give its size. The rest waits, for this call may only pack or reorder."""
        given, total = {x.buffer for x in arguments if type(x) is Array}, 0
        waiting, self._unplaced_scratch = self._unplaced_scratch, []
        for buffer in waiting:
            if buffer in given:
                buffer.offset, total = total, total + buffer.size
            else:
                self._unplaced_scratch.append(buffer)
        return total

    def _encode(self, array: Array) -> None:
        """Append a tensor's words, in the order that `Builder.tensor` reads them."""
        words, buffer = self._words, array.buffer
        start = array.offset * array.dtype.itemsize
        if buffer.base == ARENA:
            self._relocations.append((len(words) + 1, buffer))
        words += (buffer.base, start + buffer.offset)
        self._use(array)
        if self.target.checked:
            low, high = array.extent()
            if buffer.base in (ARENA, SCRATCH):
                low, high = max(low, -start), min(high, buffer.size - start)
            words += (low, high)
        words += array.shape
        words += array.strides

    def _use(self, array: Array) -> None:
        buffer = array.buffer
        if buffer.base != SCRATCH:
            # Broadcasts, windows and several calls see the same bytes again, so the buffer's size is the limit.
            counted = self._moved.get(key := (id(self.step), buffer), 0)
            self._moved[key] = total = min(buffer.size, counted + math.prod(array.shape) * array.dtype.itemsize)
            self.step.bytes_moved += total - counted
        if buffer.base == ARENA:
            if buffer.first < 0:
                buffer.first = self._moment
                self._buffers.append(buffer)
            buffer.last = self._moment
        elif buffer.base == ABSOLUTE:
            self._owned.append(buffer)

    def _record(self, kernel_name: str) -> None:
        if not self.step.kernels:
            self._steps.append(self.step)
            for tensor in self.step.writes:
                self._writers[tensor] = [self.step]
        self.step.kernels.append(kernel_name)
        self.step.algorithm = self.step.algorithm or kernel_name
        self._moment += 1

    def _record_view(self, view: Step) -> None:
        """A step that did no work is not listed, so its results pass to the steps that wrote what it reads."""
        writers = {id(step): step for tensor in view.reads for step in self._writers.get(tensor, ())}
        for step in writers.values():
            step.writes += view.writes
        self._writers.update(dict.fromkeys(view.writes, list(writers.values())))


def _flattened(arguments: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The arguments with each record's fields named `record.field`, as a kernel's parameters are."""
    flat = {}
    for name, value in arguments.items():
        if type(value) is dict:
            flat.update(_flattened(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def _size_in_bytes(shape: Shape, dtype: np.dtype) -> int:
    size = math.prod(shape) * dtype.itemsize
    if (size or math.prod(filter(None, shape)) * dtype.itemsize) > _MAX_BYTES:
        raise OutOfMemoryError(f"A {dtype} tensor of shape {shape} is larger than any memory.")
    return size
