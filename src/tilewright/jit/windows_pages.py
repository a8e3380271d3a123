"""Pages for machine code on Windows. Each fault raises `OSError`."""

import ctypes
import errno

_kernel32 = ctypes.CDLL("kernel32")
_kernel32.VirtualAlloc.restype = ctypes.c_void_p
_MEM_COMMIT_AND_RESERVE = 0x3000
_MEM_RELEASE = 0x8000
_PAGE_READWRITE = 0x04
_PAGE_EXECUTE_READ = 0x20
_THIS_PROCESS = ctypes.c_void_p(-1)


def allocate(size: int) -> int:
    """Give the address of new, writable pages."""
    address: int | None = _kernel32.VirtualAlloc(None, ctypes.c_size_t(size), _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
    if not address:
        raise OSError(errno.ENOMEM, "VirtualAlloc failed")
    return address


def make_executable(address: int, size: int) -> None:
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    old_protection = ctypes.c_uint32()
    if not _kernel32.VirtualProtect(*span, _PAGE_EXECUTE_READ, ctypes.byref(old_protection)):
        raise OSError(errno.EACCES, "VirtualProtect failed")
    _kernel32.FlushInstructionCache(_THIS_PROCESS, *span)


def free(address: int, size: int) -> None:
    """Windows frees a whole allocation, and must be given no size."""
    _kernel32.VirtualFree(ctypes.c_void_p(address), ctypes.c_size_t(0), _MEM_RELEASE)
