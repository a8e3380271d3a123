"""How many threads a run uses."""

import math
import operator
import os
from functools import cache
from pathlib import Path

from tilewright.errors import InvalidArgumentError
from tilewright.jit import host
from tilewright.runtime import cgroups
from tilewright.runtime.walker.pool_words import MAX_THREADS


def resolve_threads(threads: int | None) -> int:
    """The number of threads: the caller's choice, or else the environment's, or else the usable cores."""
    if threads is None:
        return min(_from_environment() or usable_cores(), MAX_THREADS)
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or threads < 1:
        raise InvalidArgumentError(f"threads is {threads!r}, but must be a positive integer or None.")
    return min(operator.index(threads), MAX_THREADS)


def usable_cores() -> int:
    """The physical cores that this process may use. Two threads on one core would share its FMA units and caches."""
    return min([host.physical_cores(), *_own_quotas()])


@cache
def _own_quotas() -> list[int]:
    """This process's CPU quotas. They are cached, because reading them takes longer than a small convolution."""
    return cgroup_quotas(cgroups.ROOT, cgroups.MEMBERSHIP)


def cgroup_quotas(root: Path, membership: Path) -> list[int]:
    """The CPU quotas, in whole cores, of this process's control group and its parents, under cgroup v1 or v2."""
    quotas = []
    for folder, version in cgroups.groups("cpu", root, membership):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        words = " ".join(cgroups.read(folder / name) for name in names).split()
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return quotas


def _from_environment() -> int | None:
    if text := os.environ.get("TILEWRIGHT_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise InvalidArgumentError(f"TILEWRIGHT_THREADS is {text!r}, but must be a positive integer.")
        return int(text)
    # OpenMP allows a list, with a count for each level of nesting. Its other values are not ours to refuse.
    text = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(text) if text.isdecimal() else None
