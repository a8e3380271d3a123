"""Facts about this machine's CPU, as its operating system gives them: one module for each system.

No library is used because none fits: psutil knows no caches, and py-cpuinfo takes a second and a child process.
"""

import os
import sys
from functools import cache
from typing import Any

if sys.platform == "win32":
    from tilewright.jit.host import windows as _system
elif sys.platform == "darwin":
    from tilewright.jit.host import macos as _system
else:
    from tilewright.jit.host import linux as _system


def physical_cores() -> int:
    """Those that this process may run on now. Of Apple's chips, only the performance cores count."""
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


def arm_features() -> set[str]:
    """The extensions of an ARM CPU that kernels can use, by LLVM's names. LLVM does not find them on every system."""
    return {"neon"} | _system.arm_features()
