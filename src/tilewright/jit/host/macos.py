"""macOS describes its CPUs through sysctl. Performance level 0 is the fastest kind of core."""

import ctypes
from collections.abc import Iterator
from functools import cache

from tilewright.jit.host.caches import Cache

DOT_PRODUCT_SYSCTL = "hw.optional.arm.FEAT_DotProd"


def physical_cores() -> int | None:
    """The performance cores. A task on an efficiency core is so slow that every other thread would wait for it."""
    return _of_fastest_cores("physicalcpu")


def data_caches() -> Iterator[Cache]:
    line_bytes = sysctl("hw.cachelinesize")
    threads_per_core = max(_of_fastest_cores("logicalcpu") // max(_of_fastest_cores("physicalcpu"), 1), 1)
    yield Cache(1, _of_fastest_cores("l1dcachesize"), line_bytes, cores=1)
    yield Cache(2, _of_fastest_cores("l2cachesize"), line_bytes, sysctl("hw.perflevel0.cpusperl2") // threads_per_core)


def arm_features() -> set[str]:
    return {"dotprod"} if sysctl(DOT_PRODUCT_SYSCTL) else set()


def arm_name() -> str:
    name = ctypes.create_string_buffer(128)
    _query("machdep.cpu.brand_string", name)
    return name.value.decode("ascii", "replace")


def _of_fastest_cores(name: str) -> int:
    """A fact about the fastest kind of core, or about any core before macOS 12, which has no performance levels."""
    return sysctl(f"hw.perflevel0.{name}") or sysctl(f"hw.{name}")


@cache
def sysctl(name: str) -> int:
    """A sysctl's value, or 0 for a name that this system lacks. A 32-bit value fills the low half of the result."""
    value = ctypes.c_uint64(0)
    _query(name, value)
    return value.value


def _query(name: str, result: ctypes.c_uint64 | ctypes.Array) -> None:
    """Fill `result`, or leave it as it is if this system lacks the name."""
    size = ctypes.c_size_t(ctypes.sizeof(result))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(result), ctypes.byref(size), None, ctypes.c_size_t(0))
