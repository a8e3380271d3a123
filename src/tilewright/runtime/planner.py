"""Builds a template, one kernel call at a time."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import OutOfMemoryError
from tilewright.jit import INT64, Kernel, compile_kernel
from tilewright.runtime.arena import lay_out
from tilewright.runtime.array import (
    ABSOLUTE,
    ARENA,
    FIRST_PORT,
    GENERATOR,
    SCRATCH,
    TABLES,
    WORDS,
    Array,
    Buffer,
    FormKey,
    Shape,
    dense_strides,
)
from tilewright.runtime.memory import CACHE_LINE, WeightPages
from tilewright.runtime.plan import Plan
from tilewright.runtime.report import Report
from tilewright.runtime.settings import Settings
from tilewright.runtime.step import Step
from tilewright.runtime.template import HostPart, Place, Segment, Template
from tilewright.runtime.walker.words import HeadWord
from tilewright.runtime.workspace import Workspace
from tilewright.sizes.program import extract_program
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import Size, Trace, is_open, maximum, minimum, settled, size_hint, typical
from tilewright.support import progress
from tilewright.support.forking import cached_property

_log = logging.getLogger("tilewright")

# Far above any machine's memory, and low enough that no offset or task number can overflow.
_MAX_BYTES = 1 << 46
# Handing a task to another thread costs about a microsecond, so it should hold a few.
_MIN_TASK_CYCLES = 10_000
# Ctrl-C is seen only between tasks.
_MAX_TASK_CYCLES = 100_000_000


class Planner:
    """Collects a template's buffers and calls.

    Any open sizes among them belong to `trace`. With `reports`, each step gets the figures that `explain` shows.
    """

    def __init__(
        self, settings: Settings, *, optimistic: bool = True, trace: Trace | None = None, reports: bool = False
    ) -> None:
        self.settings = settings
        self.target = settings.target
        self.threads = settings.threads
        self.optimistic = optimistic
        """Whether algorithms may transform or round. On data that this harms, they stop with `DirectSumsNeeded`."""
        self.report = Report() if reports else None
        self.step = Step(())
        self.copies: dict[Buffer, dict[Hashable, Array]] = {}
        """The reordered copies that earlier calls have made: by the source's buffer, and by its view and layout."""
        self._trace = trace
        self._steps: list[Step] = []
        self._words: list[Any] = [0] * HeadWord.WORDS
        self._calls: list[tuple[int, int]] = []
        self._call_steps: list[Step] = []
        self._call_flushes: list[bool] = []
        self._flushes = False
        self._parts: list[Segment | HostPart] = []
        self._fills: list[HostPart] = []
        self._kernels: dict[int, tuple[int, Kernel]] = {}
        """The number of each kernel, and the kernel, by its `id`."""
        self._constants: dict[Buffer, int] = {}
        self._constant_words: list[tuple[int, int]] = []
        self._arena_buffers: list[Buffer] = []
        self._arena_words: list[tuple[int, Buffer]] = []
        self._unplaced_scratch: list[Buffer] = []
        self._packed_sources: list[np.ndarray | None] = []
        """Keeps what this step has packed from in memory until the step ends, since it may pack a second form."""
        self._packing_kernels: set[Kernel] = set()
        """Keeps the kernels that have packed weights loaded, since the next layer needs the same ones."""
        self._weight_pages = WeightPages()
        self._ports = self._moment = 0

    def begin(self, *ops: str, name: str = "", may_flush: bool = False) -> Step:
        """Start a step. The plan lists the step only if some call is added to it.

        With `may_flush`, its kernels count subnormal numbers as 0, unless the settings say `exact`.
        """
        if self.report and not self.step.kernels:
            self.report.add_view(self.step)
        self.step = Step(ops, name=name)
        self._packed_sources.clear()
        self._flushes = may_flush and not self.settings.exact
        return self.step

    @contextmanager
    def aside(self, step: Step) -> Iterator[None]:
        """Put some calls in a step of their own, and then go on with the current step."""
        outer = self.step
        self.step = step
        yield
        self.step = outer

    def port(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Array:
        """Declare the next input or output, an array that the caller gives to each run."""
        self._ports += 1
        buffer = Buffer(_size_in_bytes(shape, dtype), FIRST_PORT + self._ports - 1)
        return Array(buffer, dtype, shape, dense_strides(shape) if strides is None else strides)

    def empty(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Array:
        """A tensor in the arena, with its axes in `order`."""
        shape = tuple(shape)
        return Array(Buffer(_size_in_bytes(shape, dtype)), dtype, shape, dense_strides(shape, order))

    def forget_copies(self, changed: Array) -> None:
        """Keep later calls from sharing the reordered copies of an array that is about to be changed in place."""
        self.copies.pop(changed.buffer, None)

    def scratch(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Array:
        """A tensor that each thread has to itself, during the call that it is given to."""
        strides = strides or dense_strides(shape)
        size = round_up(_size_in_bytes((shape[0], strides[0]), dtype), CACHE_LINE)
        buffer = Buffer(size, SCRATCH)
        self._unplaced_scratch.append(buffer)
        return Array(buffer, dtype, shape, strides)

    def numbers(self, sizes: Sequence[int], shape: Shape, dtype: np.dtype = INT64) -> Array:
        """A small table of integers, which may be open sizes. Each takes one of the plan's words."""
        if not is_open(*sizes):
            return Array.of(np.array([int(size) for size in sizes], dtype).reshape(shape))
        buffer = Buffer(8 * len(sizes), WORDS, 8 * len(self._words))
        buffer.numbers = tuple(sizes)
        self._words += sizes
        # Words are little-endian, so a narrower integer is the first bytes of its word.
        return Array(buffer, dtype, shape, tuple(stride * 8 // dtype.itemsize for stride in dense_strides(shape)))

    def generator(self) -> Array:
        """The state of the workspace's random generator, which lasts from run to run."""
        return Array(Buffer(8, GENERATOR), np.dtype(np.uint64), (), ())

    def table(self, shape: Shape, dtype: np.dtype) -> Array:
        """A tensor that each plan keeps to itself, for `fill_tables` to write."""
        buffer = Buffer(_size_in_bytes(shape, dtype), TABLES, self._words[HeadWord.TABLE_BYTES])
        self._words[HeadWord.TABLE_BYTES] += round_up(buffer.size, CACHE_LINE)
        return Array(buffer, dtype, shape, dense_strides(shape))

    def fill_tables(self, function: Callable[..., object], *arrays: Array) -> None:
        """Call `function` as `host` does, but once for each plan. The arrays are constants, `numbers` and tables."""
        assert all(array.buffer.base in (ABSOLUTE, WORDS, TABLES) for array in arrays)
        self._fills.append(HostPart(function, tuple(map(self._place, arrays)), Step(self.step.ops)))

    def prepare(
        self,
        source: Array,
        form: Hashable,
        shape: Shape,
        fill: Callable[[Planner, Array], None],
        dtype: np.dtype | None = None,
        is_permutation: bool = False,
    ) -> Array:
        """An array that `fill(planner, out)` derives from `source`: once if that is constant, or else in every run.

        A form that the constant has no room for is derived in every run too, with the same bits.
        """
        dtype = source.dtype if dtype is None else dtype
        key = FormKey(source[1:], form, is_permutation)
        is_lasting = source.is_constant and not source.buffer.is_transient and not is_open(*shape)
        if not is_lasting or not source.buffer.has_room_for(key):
            out = self.empty(shape, dtype)
            fill(self, out)
            return out
        prepared = source.buffer.prepared
        if key not in prepared:
            started = time.perf_counter()
            if is_permutation:
                self._packed_sources.append(source.buffer.data)
            shape = tuple(map(int, shape))
            data = self._weight_pages.allocate(_size_in_bytes(shape, dtype)).view(dtype).reshape(shape)
            with progress.activity("packing weights"):
                packed = self._pack(self.settings, fill, data)
            # Another thread may have done the same meanwhile.
            prepared.setdefault(key, packed)
            milliseconds = 1e3 * (time.perf_counter() - started)
            _log.debug("Packed %s weights as %s for %s in %.1f ms.", source.shape, form, self.step.title, milliseconds)
        return prepared[key]

    def _pack(self, settings: Settings, fill: Callable[[Planner, Array], None], data: np.ndarray) -> Array:
        """`data` as a constant, which the calls of `fill` write."""
        planner = Planner(settings)
        planner.begin(may_flush=self._flushes)
        fill(planner, planner.port(data.shape, data.dtype))
        template = planner.template()
        self._packing_kernels.update(template.kernels)
        packed = Array.of(data)
        if settings.packings is not None:
            settings.packings.by_array[id(data)] = data, template
        if settings.packings is None or settings.packings.can_run:
            for buffer in planner._constants:
                buffer.complete()
            Plan(template, 1).run([data], self._packing_workspace)
        else:
            # Planning reads only plain copies of weights, which this CPU's own kernels make alike.
            packed.buffer.pending_fill = partial(self._pack, Settings(self.threads), fill, data)
        return packed

    @cached_property
    def _packing_workspace(self) -> Workspace:
        """One workspace for packing all the layers, so that only the first layer pays for its page faults."""
        return Workspace()

    def share(self, units: int, unit_cycles: float, each_thread: int = 4) -> int:
        """How many of `units` equal pieces of work one task should take, so that a thread has `each_thread` tasks."""
        even = units if self.threads == 1 else ceil_div(units, each_thread * self.threads)
        unit_cycles = max(typical(unit_cycles) if isinstance(unit_cycles, Size) else unit_cycles, 1e-3)
        least = int(_MIN_TASK_CYCLES / unit_cycles)
        most = int(_MAX_TASK_CYCLES / unit_cycles)
        return maximum(1, minimum(maximum(even, least), most, units))

    def kernel(self, function: Callable[..., None], *options: Hashable) -> Kernel:
        return compile_kernel(self.target, function, *[int(x) if type(x) is Size else x for x in options])

    def call(self, kernel: Kernel, tasks: int, /, **arguments: Any) -> None:
        """Run `kernel` once for each task number below `tasks`, on any threads, after all earlier calls.

        An argument that the kernel declares by `Builder.record` is a dict of the record's fields.
        """
        arguments = _flattened(arguments)
        scratch_bytes = self._place_scratch(arguments.values()) if self._unplaced_scratch else 0
        if tasks == 0:
            return
        words = self._words
        kernel_number, _ = self._kernels.setdefault(id(kernel), (len(self._kernels), kernel))
        self._calls.append((kernel_number, len(words)))
        words.append(tasks)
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
                self._encode(value, with_bounds=self.target.checked)
        words[HeadWord.SCRATCH_BYTES] = maximum(words[HeadWord.SCRATCH_BYTES], scratch_bytes)
        self._call_steps.append(self.step)
        self._call_flushes.append(self._flushes)
        if self._parts and isinstance(self._parts[-1], Segment):
            self._parts[-1] = Segment(self._parts[-1].start, len(self._calls))
        else:
            self._parts.append(Segment(len(self._calls) - 1, len(self._calls)))
        self._record(kernel.name)

    def host(self, function: Callable[..., object], *arrays: Array) -> None:
        """Call `function` with the NumPy form of each array, between two native segments.

        The function may hold no open size: pass those through `numbers`. A file can store it only if it is a `HostOp`.
        """
        self._parts.append(HostPart(function, tuple(map(self._place, arrays)), self.step))
        self.step.is_host = True
        self._record("numpy")

    def template(self, outputs: Sequence[Array] = ()) -> Template:
        """Lay out the arena, and build the template. Its plans will report the layouts of the ports in `outputs`."""
        self.step = Step(())
        words = self._words
        places = tuple(map(self._place, outputs))
        words[HeadWord.ARENA_BYTES] = lay_out(self._arena_buffers)
        for position, buffer in self._arena_words:
            words[position] += buffer.offset
        positions = [position for position, word in enumerate(words) if type(word) is Size]
        open_sizes = {position: words[position] for position in positions if is_open(words[position])}
        sizes, slots = extract_program(self._trace or Trace(), list(open_sizes.values()))
        for position in positions:
            words[position] = 0 if position in open_sizes else settled(words[position])
        for step in self._steps:
            step.shape = tuple(map(size_hint, step.shape)) if self.report else ()
            step.flops = size_hint(step.flops)
        return Template(
            words=np.array(words, np.int64),
            sizes=sizes,
            open_words=_pairs(list(zip(open_sizes, slots))),
            constants=tuple(np.asarray(buffer.value) for buffer in self._constants),
            constant_words=_pairs(self._constant_words),
            kernels=tuple(kernel for _, kernel in self._kernels.values()),
            calls=_pairs(self._calls),
            call_flushes=np.array(self._call_flushes, np.int64),
            parts=tuple(self._parts),
            fills=tuple(self._fills),
            outputs=places,
            steps=tuple(self._steps),
            call_steps=tuple(self._call_steps),
            threads=self.threads,
            checked=self.target.checked,
        )

    def finish(self) -> Plan:
        """The one plan of a planner that has met no open size."""
        return Plan(self.template(), self._ports)

    def _place_scratch(self, arguments: Iterable[Any]) -> int:
        """Lay out the scratch that a call is given, and return its size.

        An op may declare its scratch, and then add calls that pack or reorder, before the call that uses the scratch.
        So scratch that is not among `arguments` stays unplaced until its own call.
        """
        given = {x.buffer for x in arguments if type(x) is Array}
        total = 0
        waiting = self._unplaced_scratch
        self._unplaced_scratch = []
        for buffer in waiting:
            if buffer in given:
                buffer.offset = total
                total = total + buffer.size
            else:
                self._unplaced_scratch.append(buffer)
        return total

    def _place(self, array: Array) -> Place:
        position = len(self._words)
        self._encode(array, with_bounds=False)
        return Place(array.dtype, array.rank, position)

    def _encode(self, array: Array, with_bounds: bool) -> None:
        """Append a tensor's words, in the order that `Builder.tensor` reads them."""
        words = self._words
        buffer = array.buffer
        start = array.offset * array.dtype.itemsize
        if buffer.base == ARENA:
            if buffer.first < 0:
                buffer.first = self._moment
                self._arena_buffers.append(buffer)
            buffer.last = self._moment
            self._arena_words.append((len(words) + 1, buffer))
            words += (ARENA, start)
        elif buffer.base == ABSOLUTE:
            self._constant_words.append((len(words) + 1, self._constants.setdefault(buffer, len(self._constants))))
            words += (ABSOLUTE, start)
        else:
            words += (buffer.base, start + buffer.offset)
        if with_bounds:
            low, high = array.extent()
            if buffer.base in (ARENA, SCRATCH):
                low, high = maximum(low, -start), minimum(high, buffer.size - start)
            words += (low, high)
        words += array.shape
        words += array.strides
        if self.report and buffer.base != SCRATCH:
            self.report.add_traffic(self.step, array)

    def _record(self, kernel_name: str) -> None:
        if not self.step.kernels:
            self._steps.append(self.step)
            if self.report:
                self.report.add_step(self.step)
        self.step.kernels.append(kernel_name)
        self.step.algorithm = self.step.algorithm or kernel_name
        self._moment += 1


def _pairs(pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs, np.int64).reshape(-1, 2)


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
