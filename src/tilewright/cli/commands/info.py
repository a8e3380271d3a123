"""`tilewright info`: the facts about this installation that a bug report needs."""

import os
import platform
from collections.abc import Callable

import tilewright as tw
from tilewright.cli.terminal import show
from tilewright.jit import cache
from tilewright.jit.host import cpu_name
from tilewright.jit.target import current_target, host_targets
from tilewright.runtime.headroom import headroom, mebibytes
from tilewright.runtime.threads import resolve_threads, usable_cores


def info() -> None:
    """Print the CPU, target, threads and kernel cache, for a bug report."""
    facts: dict[str, Callable[[], str]] = {
        "Tilewright": lambda: tw.__version__,
        "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
        "Libraries": _libraries,
        "CPU": _cpu,
        "Target": _target,
        "Threads": lambda: f"{resolve_threads(None)} (usable cores: {usable_cores()}; logical CPUs: {os.cpu_count()})",
        "Memory": _memory,
        "Cache": describe_cache,
        "Environment": _environment,
    }
    for title, find in facts.items():
        # A broken setting is what the report is for, so it must not hide the other facts.
        try:
            fact = find()
        except (tw.Error, OSError) as error:
            fact = f"error: {error}"
        show(f"{title + ':':<13}{fact}")


def describe_cache() -> str:
    sizes = [status.st_size for status in cache.kernels().values()]
    fault = cache.write_fault()
    usage = f"{len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of {mebibytes(cache.CAPACITY_BYTES)}"
    return f"{cache.cache_folder()} ({usage}" + (f"; it cannot be written: {fault})" if fault else ")")


def _memory() -> str:
    room = headroom()
    return f"{mebibytes(room.size)} left {room.place}" if room else "not checked before a run"


def _libraries() -> str:
    from importlib.metadata import distributions

    from tilewright.jit import codegen

    names = ("numpy", "llvmlite", "onnx")
    versions = {name: next((each.version for each in distributions(name=name)), "missing") for name in names}
    return ", ".join(f"{name} {version}" for name, version in (versions | {"LLVM": codegen.VERSION}).items())


def _cpu() -> str:
    best = host_targets()[0]
    caches = f"L1 {best.l1_bytes >> 10} KiB, L2 {best.l2_bytes >> 10} KiB, lines of {best.line_bytes} bytes"
    return f"{cpu_name()} ({platform.machine()}), {caches}"


def _target() -> str:
    target = current_target()
    names = ", ".join(each.name for each in host_targets())
    return f"{target.name}{', checked' if target.checked else ''} (this CPU runs {names})"


def _environment() -> str:
    names = sorted(name for name in os.environ if name.startswith("TILEWRIGHT_") or name == "OMP_NUM_THREADS")
    return " ".join(f"{name}={os.environ[name]}" for name in names) or "nothing set"
