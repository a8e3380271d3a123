"""Aligned memory, which is refused with an error if filling it would get the process killed."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.errors import OutOfMemoryError
from tilewright.jit import host
from tilewright.runtime.headroom import headroom, mebibytes, unwritten_bytes
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.support.internals import address_of

CACHE_LINE: int = max(host.cache_sizes().get("line_bytes", 0), 64)
"""The bytes of a cache line: 128 on Apple's chips, and never less than the widest vector."""
HUGE_PAGE = 2 << 20
# Pages that are never written take no memory, so a block wastes less than one huge page.
_SHARED_BLOCK_BYTES = 4 * HUGE_PAGE
# Asking the system how much memory is left takes about 0.1 ms, which is little beside the time to fill this much.
_WORTH_ASKING = 16 << 20
# Aligning takes a microsecond, which is more than the vectors that span two lines cost a smaller array.
_MOST_UNALIGNED_BYTES = 16384


def odd_lines(length: int, dtype: np.dtype) -> int:
    """The length, rounded up to an odd number of cache lines. Rows so far apart spread over all the cache's sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(length, line) | 1) * line


class _Block(NamedTuple):
    owner: weakref.ref
    size: int
    thread: int


class _GrantedBlocks:
    """The large blocks that the system has granted, but that are not yet filled. Together they must fit."""

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        """The blocks, by address."""
        self._bytes_since_check = 0

    def add(self, owner: object, address: int, size: int) -> None:
        """Raise unless a new block, which counts as long as `owner` lives, can be filled as well as the others."""
        # Packed weights are many blocks, and they add up.
        self._bytes_since_check += size
        if self._bytes_since_check < _WORTH_ASKING:
            return
        self._bytes_since_check = 0
        thread = threading.get_ident()
        needed = 0
        if (room := headroom()) is None:
            return
        self._blocks[address] = _Block(weakref.ref(owner), size, thread)
        blocks = self._blocks.copy()
        for start, block in blocks.items():
            unwritten = 0 if block.owner() is None else unwritten_bytes(start, block.size)
            needed += unwritten
            if not unwritten:
                self._blocks.pop(start, None)
        if needed > room.size:
            # This thread's run ends here, though its blocks live as long as the traceback.
            for start in [start for start, block in blocks.items() if block.thread == thread]:
                self._blocks.pop(start, None)
            raise OutOfMemoryError(
                f"This needs {mebibytes(needed)} of memory, but only {mebibytes(room.size)} are left {room.place}."
            )


_granted = _GrantedBlocks()


def allocate(size: int, alignment: int = CACHE_LINE) -> np.ndarray:
    """`size` bytes from the heap, uninitialised."""
    try:
        raw = np.empty(size + alignment, np.uint8)
    except (MemoryError, ValueError):
        raise _out_of_memory(size) from None
    if size >= _WORTH_ASKING:
        _granted.add(raw, address_of(raw), size)
    skip = -address_of(raw) % alignment
    return raw[skip : skip + size]


def allocate_lasting(size: int, filler: object = None) -> np.ndarray:
    """Bytes for weights or an arena: on huge pages if they are many, and given back to the system when dropped.

    With a `filler`, the bytes that are unwritten when that object is dropped no longer count as needed.
    """
    if size < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return allocate(size)
    try:
        pages = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise _out_of_memory(size) from None
    raw = np.frombuffer(pages, np.uint8)
    skip = -address_of(raw) % HUGE_PAGE
    _granted.add(pages if filler is None else filler, address_of(raw) + skip, size)
    with contextlib.suppress(OSError):
        # A last page that would be less than half used stays small.
        pages.madvise(mmap.MADV_HUGEPAGE, skip, (size + HUGE_PAGE // 2) // HUGE_PAGE * HUGE_PAGE)
    return raw[skip : skip + size]


class WeightPages:
    """Lays the smaller weights of one plan end to end on huge pages, which are given back when all are dropped.

    Each run then misses the TLB less, and what a layer fetches past its own weights are the next layer's. That made
    networks of many small layers 1 to 4% faster. The first 2 MiB share no page, so a small plan wastes none.
    """

    def __init__(self) -> None:
        self._unshared_bytes = 0
        self._free = np.empty(0, np.uint8)

    def allocate(self, size: int) -> np.ndarray:
        if size >= HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            return allocate_lasting(size)
        if size > self._free.size:
            if self._unshared_bytes < HUGE_PAGE:
                self._unshared_bytes += size
                return allocate_lasting(size)
            self._free = allocate_lasting(_SHARED_BLOCK_BYTES, filler=self)
        taken = self._free[:size]
        self._free = self._free[round_up(size, CACHE_LINE) :]
        return taken


def array_allocator(shape: Sequence[int], dtype: np.dtype, strides: Sequence[int]) -> Callable[[], np.ndarray]:
    """What makes new arrays with dense `strides`, in bytes. All but tiny ones are aligned to a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return partial(np.empty, shape, dtype)
    if size <= _MOST_UNALIGNED_BYTES:
        return lambda: np.ndarray(shape, dtype, None, 0, strides)
    return lambda: np.ndarray(shape, dtype, allocate(size), 0, strides)


def fresh_array(shape: Sequence[int], dtype: np.dtype, strides: Sequence[int]) -> np.ndarray:
    return array_allocator(shape, dtype, strides)()


def _out_of_memory(size: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"This needs a block of {mebibytes(size)}, which the system refused.")
