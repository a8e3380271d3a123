"""How much more memory this process can fill before the kernel kills it.

Linux and macOS grant almost any allocation, and find the pages only when they are first written. Windows needs no
such check, because it refuses a block that its memory and its page file cannot back.
"""

import ctypes
import mmap
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.jit import engine
from tilewright.jit.host import macos
from tilewright.runtime import cgroups
from tilewright.support.forking import imported

MEMINFO = Path("/proc/meminfo")
# By cgroup version: the files of the limit and of the usage, and the parts of that usage which the kernel can drop.
_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
}
# Version 1 spells "no limit" as a number near 2**63.
_NO_LIMIT = 1 << 60


class Headroom(NamedTuple):
    size: int
    place: str


def headroom() -> Headroom | None:
    """The memory that is left, or None on a system where no check is made."""
    # The check can be turned off, because the counts miss some usable memory, such as ZFS's cache and a cgroup's swap.
    if os.environ.get("TILEWRIGHT_MEMORY_CHECK") == "0":
        return None
    if sys.platform == "darwin":
        return _macos_headroom()
    return _linux_headroom() if sys.platform == "linux" else None


def _macos_headroom() -> Headroom:
    """An upper bound: macOS compresses pages, and adds swap files for as long as the disk has room."""
    free_disk = imported("shutil").disk_usage("/").free
    return Headroom(macos.sysctl("hw.memsize") + free_disk, "in this machine's memory and on its disk")


def _linux_headroom() -> Headroom | None:
    """The least headroom among the machine and this process's control groups."""
    rooms = []
    machine = _counts(MEMINFO)
    if "MemAvailable:" in machine:
        rooms.append(Headroom((machine["MemAvailable:"] + machine.get("SwapFree:", 0)) << 10, "on this machine"))
    for folder, version in _own_groups():
        limit_file, usage_file, caches = _FILES[version]
        if (limit := _number(folder / limit_file, _NO_LIMIT)) < _NO_LIMIT:
            parts = _counts(folder / "memory.stat")
            used = _number(folder / usage_file, 0) - sum(parts.get(name, 0) for name in caches)
            # Version 1 does not say how much of the kernel's own memory is a cache of file names, as most of it is.
            used -= _number(folder / "memory.kmem.usage_in_bytes", 0)
            rooms.append(Headroom(max(limit - used, 0), f"under the control group's limit of {mebibytes(limit)}"))
    return min(rooms, default=None)


def unwritten_bytes(address: int, size: int) -> int:
    """How much of a block has no pages yet, and so is missing from the kernel's counts."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = max(size // mmap.PAGESIZE - 1, 0)
    flags = np.zeros(pages, np.uint8)
    engine.c_library().mincore(ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE), flags.ctypes)
    return (pages - int(np.count_nonzero(flags & 1))) * mmap.PAGESIZE


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


@cache
def _own_groups() -> list[cgroups.Group]:
    listed = cgroups.groups("memory", cgroups.ROOT, cgroups.MEMBERSHIP)
    return [group for group in listed if cgroups.read(group.folder / _FILES[group.version][0])]


def _number(path: Path, default: int) -> int:
    return int(text) if (text := cgroups.read(path).strip()).isdecimal() else default


def _counts(path: Path) -> dict[str, int]:
    rows = map(str.split, cgroups.read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
