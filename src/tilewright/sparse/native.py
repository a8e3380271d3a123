"""Runs the sparse kernels on NumPy arrays, and wraps the kernels that need no schedule as functions."""

import math
from collections.abc import Callable, Hashable
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.kernels.sparse import order as sparse_order
from tilewright.runtime.array import Array, dense_strides
from tilewright.runtime.memory import CACHE_LINE, allocate, fresh_array
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.threads import resolve_threads
from tilewright.runtime.workspace import Workspace
from tilewright.sizes.rounding import ceil_div, round_up

# Waking a thread takes about as long as moving this many entries.
ENTRIES_PER_THREAD = 1 << 15
# Ctrl-C is seen only between tasks, and this many entries take about 0.1 s.
_MAX_TASK_ENTRIES = 1 << 24
# Arrays of up to this many bytes in all share a block. Larger ones get huge pages each, and tiny ones no pages at all.
_LEAST_SHARED_BYTES = 64 << 10
_MOST_SHARED_BYTES = 16 << 20


class Calls:
    """Kernel calls that run one after another, in one native segment."""

    def __init__(self, threads: int) -> None:
        self.planner = Planner(Settings(threads))
        self.planner.begin("transpose")

    def add(self, function: Callable[..., None], options: tuple[Hashable, ...], tasks: int, **arguments: Any) -> None:
        arrays = {name: Array.of(value) for name, value in arguments.items() if isinstance(value, np.ndarray)}
        self.planner.call(self.planner.kernel(function, *options), tasks, **(arguments | arrays))

    def run(self) -> None:
        self.planner.finish().run([], Workspace())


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
    sizes = [round_up(length * dtype.itemsize, CACHE_LINE) for length, dtype in kinds]
    if (total := sum(sizes)) < _LEAST_SHARED_BYTES:
        return [np.empty(length, dtype) for length, dtype in kinds]
    if total <= _MOST_SHARED_BYTES:
        block = allocate(total)
        parts = [block[end - size : end] for size, end in zip(sizes, accumulate(sizes))]
    else:
        parts = [allocate(size) for size in sizes]
    # A buffer hides the block from SciPy, which copies any array that is a small part of its base.
    return [np.frombuffer(part.data, dtype, length) for part, (length, dtype) in zip(parts, kinds)]


def row_bytes(values: np.ndarray) -> int:
    return math.prod(values.shape[1:]) * values.itemsize


def as_words(values: np.ndarray) -> np.ndarray:
    """The rows of a contiguous array as unsigned integers, which a kernel moves bit for bit."""
    word = np.dtype(f"u{math.gcd(row_bytes(values), 8)}")
    return values.reshape(-1).view(word).reshape(len(values), -1)


def ordered_axes(indices: np.ndarray, threads: int) -> int:
    """The number of leading axes by which COO entries are sorted."""
    rank, entries = indices.shape
    if entries < 2 or rank == 0:
        return rank
    calls = Calls(threads)
    chunk = ceil_div(entries - 1, chunks_for(entries, threads))
    out = np.empty((ceil_div(entries - 1, chunk), calls.planner.target.lanes(indices.dtype)), indices.dtype)
    calls.add(sparse_order.ordered_axes, (indices.dtype,), len(out), indices=indices, out=out, chunk=chunk)
    calls.run()
    return int(out.min())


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
