"""Lays out a plan's temporary buffers in one block of memory, by when each is alive.

Buffers are packed at their typical sizes, which settles what lies below what. The real offsets then follow with no
comparison of sizes: a buffer starts at the highest end among its neighbours below.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.runtime.array import Buffer
from tilewright.runtime.memory import CACHE_LINE
from tilewright.sizes.rounding import round_up
from tilewright.sizes.size import always_equal, maximum, typical


@dataclass(eq=False)
class _Block:
    """The memory of one buffer, and then of each later buffer that overwrites it in place."""

    buffers: list[Buffer]
    start: int = 0
    stop: int = 0
    """The block's range of offsets at the typical sizes."""
    below: _Block | None = None
    above: _Block | None = None
    """The block's neighbours among the live blocks."""
    rests_on: list[_Block] = field(default_factory=list)
    end: int = 0
    """The block's end at the real sizes."""


def lay_out(buffers: Sequence[Buffer]) -> int:
    """Give an offset to each buffer, taken in order of first use, and return the size of the arena."""
    blocks = _blocks(buffers)
    packing = _Packing()
    ends = list[tuple[int, int]]()
    for number, block in enumerate(blocks):
        while ends and ends[0][0] < block.buffers[0].first:
            packing.remove(blocks[heapq.heappop(ends)[1]])
        packing.add(block)
        heapq.heappush(ends, (block.buffers[-1].last, number))
    packing.clear()

    for block in sorted(blocks, key=lambda block: block.start):
        offset = maximum(0, *[other.end for other in block.rests_on])
        block.end = offset + round_up(block.buffers[0].size, CACHE_LINE)
        for buffer in block.buffers:
            buffer.offset = offset
    covered = {other for block in blocks for other in block.rests_on}
    return maximum(0, *[block.end for block in blocks if block not in covered])


def _blocks(buffers: Sequence[Buffer]) -> list[_Block]:
    blocks = []
    holders = dict[Buffer, _Block]()
    for buffer in buffers:
        old = buffer.replaces
        if old in holders and old and old.first < old.last == buffer.first and always_equal(old.size, buffer.size):
            holders[buffer] = holders.pop(old)
            holders[buffer].buffers.append(buffer)
        else:
            holders[buffer] = _Block([buffer])
            blocks.append(holders[buffer])
    return blocks


class _Packing:
    """The live blocks, as a linked list in the order of memory.

    A new block takes the smallest gap that fits, and else goes on top. That keeps a network going round in the same
    few cached megabytes.
    """

    def __init__(self) -> None:
        self._floor = self._top = _Block([])
        self._gaps: list[tuple[int, int]] = []
        """The size and the start of each gap, sorted."""
        self._by_stop = {0: self._floor}

    def add(self, block: _Block) -> None:
        size = round_up(max(typical(block.buffers[0].size), 1), CACHE_LINE)
        fitting = bisect_left(self._gaps, (size, 0))
        below = self._by_stop[self._gaps[fitting][1]] if fitting < len(self._gaps) else self._top
        above = below.above
        block.start = below.stop
        block.stop = below.stop + size
        self._by_stop[block.stop] = block
        self._forget_gap(below)
        self._link(below, block)
        self._link(block, above)
        block.rests_on.append(below)
        if above is not None:
            above.rests_on.append(block)

    def remove(self, block: _Block) -> None:
        assert block.below is not None
        self._forget_gap(block.below)
        self._forget_gap(block)
        self._link(block.below, block.above)
        del self._by_stop[block.stop]
        block.below = block.above = None

    def clear(self) -> None:
        """Undo the links, whose cycles would keep the blocks until the garbage collector runs."""
        for block in self._by_stop.values():
            block.below = block.above = None

    def _link(self, below: _Block, above: _Block | None) -> None:
        below.above = above
        if above is None:
            self._top = below
            return
        above.below = below
        if above.start > below.stop:
            insort(self._gaps, (above.start - below.stop, below.stop))

    def _forget_gap(self, below: _Block) -> None:
        if below.above is not None and below.above.start > below.stop:
            del self._gaps[bisect_left(self._gaps, (below.above.start - below.stop, below.stop))]
