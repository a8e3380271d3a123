"""Pages for machine code on Linux and macOS. Each fault raises `OSError`.

Python's `mmap` cannot change a mapping's protection, and would unmap it at exit, when threads may still run in it.
"""

import ctypes
import mmap
import os
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_MAP_FAILED = -1


def allocate(size: int) -> int:
    """Give the address of new, writable pages."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = _libc.mmap(*_span(0, size), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_int64(0))
    if address == _MAP_FAILED:
        raise _last_error()
    return address


def make_executable(address: int, size: int) -> None:
    """Apple's ARM chips allow this without MAP_JIT, as the pages stop being writable."""
    if _libc.mprotect(*_span(address, size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise _last_error()
    # ARM's instruction cache does not see stores. Linux brings it up to date when a new page first becomes executable.
    if sys.platform == "darwin":
        _libc.sys_icache_invalidate(*_span(address, size))


def free(address: int, size: int) -> None:
    _libc.munmap(*_span(address, size))


def _span(address: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(address), ctypes.c_size_t(size)


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))
