"""Facts about this machine's CPU, as its operating system gives them: one module for each system.

No library is used because none fits: psutil knows no caches, and py-cpuinfo takes a second and a child process.
"""

import os
import sys
from functools import cache
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.jit.host import x86

if sys.platform == "win32":
    from tilewright.jit.host import windows as _system
elif sys.platform == "darwin":
    from tilewright.jit.host import macos as _system
else:
    from tilewright.jit.host import linux as _system

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


def physical_cores() -> int:
    """The physical cores that this process may run on now. On Apple's chips, only performance cores count."""
    return _system.physical_cores() or os.cpu_count() or 1


@cache
def cache_sizes() -> dict[str, Any]:
    """One core's `l1_bytes`, `l2_bytes` and `line_bytes`, less any that the system does not give.

    They are the first core's wherever the process runs, because they choose algorithms, and so the bits of a result.
    """
    sizes = {}
    for each in _system.data_caches():
        if each.level in (1, 2):
            sizes[f"l{each.level}_bytes"] = each.size // max(each.cores, 1)
        if each.level == 1:
            sizes["line_bytes"] = each.line_bytes
    return {name: size for name, size in sizes.items() if size > 0}


def system() -> str:
    """The name "windows", "macos" or "linux". The other Unix systems call functions as Linux does."""
    return {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")


@cache
def architecture() -> str:
    """The name "x86_64" or "aarch64". Under an emulator, it is this process's and not the CPU's."""
    if sys.platform == "win32":
        machine = sys.version.partition(" bit (")[2].partition(")")[0].lower()
    else:
        machine = os.uname().machine
    if machine not in _ARCHITECTURES or sys.maxsize < 1 << 32:
        raise UnsupportedError(f"Tilewright needs a 64-bit Python on x86 or ARM, but this one runs on {machine}.")
    return _ARCHITECTURES[machine]


@cache
def features() -> set[str]:
    """The extensions of this CPU that kernels can use, by LLVM's names."""
    return x86.features() if architecture() == "x86_64" else {"neon"} | _system.arm_features()


def cpu_name() -> str:
    return (x86.cpu_name() if architecture() == "x86_64" else _system.arm_name()) or "unknown"


def intel_model() -> str | None:
    """LLVM's name for this CPU, if it is one of those few of Intel's that get their own rates or code."""
    return x86.intel_model() if architecture() == "x86_64" else None


def is_amd() -> bool:
    return architecture() == "x86_64" and x86.is_amd()
