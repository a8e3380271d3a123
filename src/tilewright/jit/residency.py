"""Unmaps LLVM's own code between compiles. It is 70 MB of resident memory, more than a small model takes."""

import ctypes
import mmap
import re
import sys
from functools import cache
from pathlib import Path

from tilewright.jit import engine

_MAPPING = re.compile(r"^(\w+)-(\w+) r-[x-]p .*/libllvmlite[^/\n]*\n((?:[A-Z].*\n)*)", re.MULTILINE)
# A page that was written is anonymous, unless it is in swap now.
_WRITTEN = re.compile(r"^(?:Anonymous|Swap): +(\d+) kB", re.MULTILINE)
SMAPS = Path("/proc/self/smaps")


def unmap_compiler() -> None:
    """The pages stay in the system's file cache, which may now drop them. The next compile maps them again."""
    if sys.platform == "linux" and engine.Code.is_any_new:
        engine.Code.is_any_new = False
        for start, stop in _unchanged_mappings():
            engine.c_library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


@cache
def _unchanged_mappings() -> list[tuple[int, int]]:
    """Those that are read-only and equal to the file. The loader has written to some that are read-only now."""
    try:
        listing = SMAPS.read_text(errors="replace")
    except OSError:
        return []
    mappings = _MAPPING.findall(listing)
    return [(int(start, 16), int(stop, 16)) for start, stop, sizes in mappings if _WRITTEN.findall(sizes) == ["0", "0"]]
