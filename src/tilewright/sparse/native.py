"""Runs the sparse kernels on NumPy arrays, and wraps the kernels that need no schedule as functions."""

import math
from collections.abc import Callable, Hashable
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import Kernel, Status, Target, compile_kernel, current_target
from tilewright.kernels.sparse import order as sparse_order
from tilewright.kernels.sparse.merge import CHUNKS_AT_ONCE, merge_keys
from tilewright.runtime.array import dense_strides
from tilewright.runtime.immediate import Call, Scratch, call_now, call_on_threads
from tilewright.runtime.memory import CACHE_LINE, allocate, fresh_array
from tilewright.runtime.threads import resolve_threads
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.support.internals import environment_watcher

WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
"""The types in which kernels move values bit for bit, by their bytes."""
# Waking a thread takes about as long as moving this many entries.
ENTRIES_PER_THREAD = 1 << 15
# Ctrl-C is seen only between tasks, and this many entries take about 0.1 s.
_MAX_TASK_ENTRIES = 1 << 24
# Arrays of up to this many bytes in all share a block. Larger ones get huge pages each, and tiny ones no pages at all.
_LEAST_SHARED_BYTES = 64 << 10
_MOST_SHARED_BYTES = 16 << 20
_target_variables = environment_watcher("TILEWRIGHT_ISA", "TILEWRIGHT_CHECK")

KernelFunction = Callable[..., None]


class Calls:
    """Kernel calls that run one after another, as one job of the thread pool."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._calls: list[Call] = []
        self._scratch_bytes = 0

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> Scratch:
        offset = self._scratch_bytes
        self._scratch_bytes += round_up(math.prod(shape) * dtype.itemsize, CACHE_LINE)
        return Scratch(offset, shape, dtype)

    def add(self, function: KernelFunction, options: tuple[Hashable, ...], tasks: int, **arguments: Any) -> None:
        self._target, kernel = _loaded(_target_variables(), function, options)
        self._calls.append(Call(kernel, tasks, [arguments[parameter.name] for parameter in kernel.parameters]))

    def run(self) -> None:
        if self._scratch_bytes or any(call.tasks > 1 for call in self._calls):
            return _check(call_on_threads(self._target, self._calls, self._threads, self._scratch_bytes))
        for kernel, _, arguments in self._calls:
            _check(call_now(self._target, kernel, *arguments))


def call(function: KernelFunction, options: tuple[Hashable, ...], *arguments: Any) -> None:
    """Run a kernel as one task, with its arguments in order."""
    if status := call_now(*_loaded(_target_variables(), function, options), *arguments):
        _check(status)


@cache
def _loaded(variables: Hashable, function: KernelFunction, options: tuple[Hashable, ...]) -> tuple[Target, Kernel]:
    """The target that the environment's `variables` choose, and its kernel. No plan keeps these kernels loaded."""
    target = current_target()
    return target, compile_kernel(target, function, *options)


def _check(status: int) -> None:
    if status == Status.BAD_INDEX:
        raise InvalidArgumentError("transpose: an index is out of range.")
    assert status == Status.OK, f"a transpose stopped with {Status(status).name}"


def threads_for(entries: int, threads: int | None) -> int:
    """How many threads these entries can keep busy."""
    useful = max(1, entries // ENTRIES_PER_THREAD)
    return 1 if useful == 1 and threads is None else min(resolve_threads(threads), useful)


def chunks_for(entries: int, threads: int) -> int:
    return threads * ceil_div(entries, threads * _MAX_TASK_ENTRIES)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return fresh_array(shape, dtype, [stride * dtype.itemsize for stride in dense_strides(shape)])


def empty_together(*kinds: tuple[int, np.dtype]) -> list[np.ndarray]:
    """An array of each length and type, for one result.

    glibc keeps freed memory only up to twice its largest block. So it would hand a result of several blocks back to the
    system, and the next result's page faults would take longer than its sort.
    """
    if sum([length * dtype.itemsize for length, dtype in kinds]) < _LEAST_SHARED_BYTES:
        return [np.empty(length, dtype) for length, dtype in kinds]
    sizes = [round_up(length * dtype.itemsize, CACHE_LINE) for length, dtype in kinds]
    # A buffer hides the block from SciPy, which copies any array that is a small part of its base.
    if sum(sizes) > _MOST_SHARED_BYTES:
        return [np.frombuffer(allocate(size).data, dtype, length) for size, (length, dtype) in zip(sizes, kinds)]
    block = allocate(sum(sizes)).data
    starts = accumulate(sizes, initial=0)
    return [np.frombuffer(block, dtype, length, start) for start, (length, dtype) in zip(starts, kinds)]


def row_bytes(values: np.ndarray) -> int:
    return math.prod(values.shape[1:]) * values.itemsize


def as_words(values: np.ndarray) -> np.ndarray:
    """The rows of a contiguous array as unsigned integers, which a kernel moves bit for bit."""
    word = WORDS[math.gcd(row_bytes(values), 8)]
    return values.reshape(-1).view(word).reshape(len(values), -1)


def ordered_axes(indices: np.ndarray, threads: int) -> int:
    """The number of leading axes by which COO entries are sorted."""
    return min(_sortedness(indices, threads), len(indices))


def is_coalesced(indices: np.ndarray, threads: int) -> bool:
    """Whether COO entries are sorted, and no index is repeated."""
    return _sortedness(indices, threads) > len(indices)


def _sortedness(indices: np.ndarray, threads: int) -> int:
    rank, entries = indices.shape
    if entries < 2 or rank == 0:
        return rank + (entries < 2)
    calls = Calls(threads)
    chunk = ceil_div(entries - 1, chunks_for(entries, threads))
    out = np.empty(ceil_div(entries - 1, chunk), indices.dtype)
    calls.add(sparse_order.ordered_axes, (indices.dtype,), len(out), indices=indices, out=out, chunk=chunk)
    calls.run()
    return int(min(out.tolist()))


def move_rows(
    x: np.ndarray, order: np.ndarray, threads: int, *, inverse: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """`x[order]` for a permutation `order`. With `inverse`, the array `y` for which `y[order]` is `x`."""
    out = empty(x.shape, x.dtype) if out is None else out
    if x.size:
        calls = Calls(threads)
        words = as_words(np.ascontiguousarray(x))
        chunk = ceil_div(len(x), chunks_for(len(x), threads))
        options = (order.dtype, words.dtype, words.shape[1] > 1, inverse)
        tasks = ceil_div(len(x), chunk)
        calls.add(sparse_order.move_rows, options, tasks, x=words, out=as_words(out), order=order, chunk=chunk)
        calls.run()
    return out


def merged_places(wanted: np.ndarray, keys: np.ndarray, threads: int) -> np.ndarray:
    """Where each key first lies in `wanted`, or `len(wanted)` if it is not there. Both are sorted, and int64."""
    places = empty(keys.shape, keys.dtype)
    if len(keys):
        calls = Calls(threads)
        tasks = chunks_for(len(keys), threads)
        chunk = ceil_div(len(keys), tasks * CHUNKS_AT_ONCE)
        first_keys = keys.take(np.arange(tasks * CHUNKS_AT_ONCE) * chunk, mode="clip")
        starts = wanted.searchsorted(first_keys).astype(keys.dtype)
        calls.add(merge_keys, (), tasks, wanted=wanted, keys=keys, starts=starts, places=places, chunk=chunk)
        calls.run()
    return places
