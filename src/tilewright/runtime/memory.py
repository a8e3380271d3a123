"""Aligned memory."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import numpy as np

from tilewright.errors import OutOfMemoryError

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_word_at = ctypes.c_size_t.from_address


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def odd_lines(length: int, dtype: np.dtype) -> int:
    """The length, rounded up to an odd number of cache lines. Rows so far apart spread over all the cache's sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(length, line) | 1) * line


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data` in a fifth of the time. NumPy's C interface has the pointer after the object's header."""
    return _word_at(id(array) + object.__basicsize__).value


def allocate(size: int, alignment: int = CACHE_LINE) -> np.ndarray:
    """`size` bytes from the heap, holding anything."""
    try:
        raw = np.empty(size + alignment, np.uint8)
    except (MemoryError, ValueError):
        raise _out_of_memory(size) from None
    skip = -address_of(raw) % alignment
    return raw[skip : skip + size]


def allocate_lasting(size: int) -> np.ndarray:
    """Bytes for weights or an arena: on huge pages if they are many, and given back to the system when dropped."""
    if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return allocate(size)
    try:
        pages = mmap.mmap(-1, round_up(size, _HUGE_PAGE) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise _out_of_memory(size) from None
    raw = np.frombuffer(pages, np.uint8)
    skip = -address_of(raw) % _HUGE_PAGE
    with contextlib.suppress(OSError):
        # A last page that would be less than half used stays small.
        pages.madvise(mmap.MADV_HUGEPAGE, skip, (size + _HUGE_PAGE // 2) // _HUGE_PAGE * _HUGE_PAGE)
    return raw[skip : skip + size]


def fresh_array(shape: Sequence[int], dtype: np.dtype, strides: Sequence[int]) -> np.ndarray:
    """A new array with dense `strides`, in bytes. Unless it is tiny it is aligned, so no vector spans two lines."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, allocate(size) if size > 16384 else None, 0, strides)


def _out_of_memory(size: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"This needs a block of {size / 2**20:,.0f} MiB, which the system refused.")
