"""Lays out a plan's temporary buffers in one block of memory, by when each is alive."""

from collections.abc import Sequence

from tilewright.runtime.array import Buffer
from tilewright.runtime.memory import CACHE_LINE, round_up


def lay_out(buffers: Sequence[Buffer]) -> int:
    """Give an offset to each buffer, taken in order of first use, and return the size of the arena.

    A buffer takes the lowest gap that fits. That keeps a network going round in the same few cached megabytes.
    """
    alive: list[Buffer] = []
    total = 0
    for buffer in buffers:
        alive = [other for other in alive if other.last >= buffer.first]
        old = buffer.replaces
        if old is not None and old.first < old.last == buffer.first and old.size == buffer.size and old in alive:
            buffer.offset = old.offset
            alive[alive.index(old)] = buffer
            continue
        offset = position = 0
        for other in alive:
            if other.offset - offset >= buffer.size:
                break
            offset = round_up(other.offset + other.size, CACHE_LINE)
            position += 1
        buffer.offset = offset
        alive.insert(position, buffer)
        total = max(total, offset + buffer.size)
    return round_up(total, CACHE_LINE)
