"""Linux describes its CPUs in /sys, and gives each process the CPU's features in its auxiliary vector."""

import ctypes
import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, takewhile
from pathlib import Path

from tilewright.jit.host.caches import Cache

CPUS = Path("/sys/devices/system/cpu")
AT_HWCAP = 16
HWCAP_ASIMDDP = 1 << 20


def physical_cores() -> int | None:
    return _count_cores(frozenset(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else None


def data_caches() -> Iterator[Cache]:
    # Not a glob, whose pattern every start would take a millisecond to compile.
    folders = (CPUS / "cpu0" / "cache" / f"index{number}" for number in count())
    for folder in takewhile(os.path.isdir, folders):
        level = _number(folder / "level")
        if level in (1, 2) and _read(folder / "type") != "Instruction":
            cores = _count_cores(_cpu_list(folder / "shared_cpu_list"))
            yield Cache(level, _number(folder / "size") << 10, _number(folder / "coherency_line_size"), cores)


def arm_features() -> set[str]:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {"dotprod"} if getauxval(AT_HWCAP) & HWCAP_ASIMDDP else set()


def arm_name() -> str:
    """The register that holds the numbers of the core's maker and model."""
    identity = _read(CPUS / "cpu0" / "regs" / "identification" / "midr_el1")
    return identity and f"MIDR {identity}"


# Reading the files takes longer than a small convolution.
@lru_cache(maxsize=16)
def _count_cores(cpus: frozenset[int]) -> int:
    """The physical cores that these logical CPUs lie on. A CPU that /sys does not describe is a core of its own."""
    remaining = set(cpus)
    cores = 0
    while remaining:
        cpu = remaining.pop()
        remaining -= _cpu_list(CPUS / f"cpu{cpu}" / "topology" / "thread_siblings_list")
        cores += 1
    return cores


def _cpu_list(path: Path) -> frozenset[int]:
    """The numbers in a file such as "0-3,8"."""
    cpus: set[int] = set()
    for part in _read(path).split(","):
        first, _, last = part.partition("-")
        if (first + last).isdecimal():
            cpus.update(range(int(first or 0), int(last or first) + 1))
    return frozenset(cpus)


def _number(path: Path) -> int:
    """The number in a file, or 0 if the file is missing, as on many ARM machines. A size is in KiB, and ends in "K"."""
    text = _read(path).removesuffix("K")
    return int(text) if text.isdecimal() else 0


def _read(path: Path) -> str:
    try:
        return path.read_text("ascii", "replace").strip()
    except OSError:
        return ""
