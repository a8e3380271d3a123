"""Loads images into this process. It needs no LLVM."""

import ctypes
import errno
import mmap
import struct
import sys
import weakref
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tilewright.errors import OutOfMemoryError, UnsupportedError
from tilewright.jit.image import ALIGNMENT, STUB_BYTES, Image, pad
from tilewright.support import forking

if sys.platform == "win32":
    from tilewright.jit import windows_pages as pages
else:
    from tilewright.jit import posix_pages as pages

lock = forking.lock
"""Held for a whole compile, and while algorithms are timed."""
_ADDRESS = struct.Struct("<Q")


class Mapping:
    """Executable memory, which is never writable at the same time. It is unmapped with this object."""

    def __init__(self, content: bytes) -> None:
        self.size = len(content)
        try:
            self.address = pages.allocate(self.size)
            self.finalizer = weakref.finalize(self, pages.free, self.address, self.size)
            # A daemon thread may still be in the code while the process exits.
            self.finalizer.atexit = False
            ctypes.memmove(self.address, content, self.size)
            pages.make_executable(self.address, self.size)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise OutOfMemoryError("Loading a kernel needs memory, which the system refused.") from None
            raise UnsupportedError(
                "This process may not make memory executable, so it cannot run compiled kernels. Lift that rule for "
                "it: it may be systemd's MemoryDenyWriteExecute, PR_SET_MDWE, SELinux's deny_execmem or a hardened "
                "runtime."
            ) from None


class Code(NamedTuple):
    """A loaded image. Its address is valid for as long as this object lives."""

    address: int
    mapping: Mapping

    def keep_for_ever(self) -> None:
        self.mapping.finalizer.detach()


def load(images: Sequence[Image]) -> list[Code]:
    """Put images into one mapping. They must have been compiled for this system and CPU."""
    if not images:
        return []
    content = bytearray()
    entries = []
    for image in images:
        start = pad(content, ALIGNMENT)
        content += image.code
        entries.append(start + image.entry)
        for name, stub in image.stubs().items():
            _ADDRESS.pack_into(content, start + stub + STUB_BYTES - _ADDRESS.size, _system_function(name))
    mapping = Mapping(bytes(content))
    return [Code(mapping.address + entry, mapping) for entry in entries]


@cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _system_function(name: str) -> int:
    """The address of a function of the C library, or of Windows' stack probe, which a frame of 4 KiB or more calls."""
    library = ctypes.CDLL("ntdll") if sys.platform == "win32" and name == "__chkstk" else c_library()
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"A kernel calls {name!r}, but this system's C library has no such function.") from None


def unmap_compiler() -> None:
    """Take LLVM's own code out of resident memory, if this process has used it.

    It is 70 MB, more than a small model takes. The pages stay in the system's file cache, which may now drop them.
    The next compile maps them again.
    """
    if sys.platform == "linux" and "tilewright.jit.codegen" in sys.modules:
        for start, stop in forking.imported("tilewright.jit.codegen").take_resident_ranges():
            c_library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
