"""A binary heap of ranked elements, for the kernels that select by value."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Index, Value, View

# The levels of a heap that fill 1 MiB. Each takes about 20 cycles, and each lower one also waits for memory.
_CACHED_LEVELS = 16


def sift_cycles(size: int) -> int:
    """The most time to take or replace the root of a heap of this size."""
    levels = max(size.bit_length(), 1)
    return 20 * levels + 300 * max(levels - _CACHED_LEVELS, 0)


def sort_key(k: Builder, x: Value) -> Value:
    """Signed integers of the width of `x`, in the order of `x`. The two zeros are equal, and NaN is above all."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits = x.reinterpret(signed)
    limits = np.iinfo(signed)
    if x.dtype.kind != "f":
        return bits if x.dtype.kind == "i" else bits ^ int(limits.min)
    magnitude = bits & int(limits.max)
    return k.select(x.equals(x), k.select(bits < 0, -magnitude, magnitude), int(limits.max))


class HeapEntry(NamedTuple):
    """An element's sort key and its position in the input, both int64."""

    key: Value
    position: Value

    def outranks(self, other: HeapEntry) -> Value:
        """Whether this entry is the better one. The larger key wins, and then the earlier element."""
        return (self.key > other.key) | (self.key.equals(other.key) & (self.position < other.position))


class Heap:
    """A heap in `memory[place, 2]`, with its best or its worst entry at the root. The caller keeps its size."""

    def __init__(self, k: Builder, memory: View, *, best_at_root: bool) -> None:
        self._k = k
        self._best_at_root = best_at_root
        self._memory = memory.restrided(memory.shape, (2, 1))

    def load(self, place: Index) -> HeapEntry:
        return HeapEntry(self._memory.load(place, 0), self._memory.load(place, 1))

    def store(self, place: Index, entry: HeapEntry) -> None:
        self._memory.store(place, 0, value=entry.key.astype(INT64))
        self._memory.store(place, 1, value=entry.position)

    def build(self, size: Value, steps: tuple[Value, Value] | None = None) -> None:
        """Put the entries that were stored in any order into heap order.

        That takes one step for each parent. `steps` is the range of steps to take now. By default it is all.
        """
        parents = size // 2
        with self._k.loop(*(steps or (0, parents))) as step:
            place = parents - 1 - step
            self._sift_down(self.load(place), place, size)

    def replace_root(self, entry: HeapEntry, size: Value) -> None:
        self._sift_down(entry, 0, size)

    def pop(self, size: Value) -> HeapEntry:
        """Take the root. That leaves `size - 1` entries."""
        root = self.load(0)
        self._sift_down(self.load(size - 1), 0, size - 1)
        return root

    def _belongs_above(self, a: HeapEntry, b: HeapEntry) -> Value:
        return a.outranks(b) if self._best_at_root else b.outranks(a)

    def _sift_down(self, entry: HeapEntry, start: Index, size: Value) -> None:
        k = self._k
        place = k.variable(start)
        with k.repeat() as leave_if:
            left = 2 * place.value + 1
            leave_if(left >= size)
            right = k.minimum(left + 1, size - 1)
            # By arithmetic: a branch here would be mispredicted half of the time.
            child = left + self._belongs_above(self.load(right), self.load(left)).astype(INT64)
            leave_if(~self._belongs_above(self.load(child), entry))
            self.store(place.value, self.load(child))
            place.value = child
        self.store(place.value, entry)
