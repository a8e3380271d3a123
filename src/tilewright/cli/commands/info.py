"""`tilewright info`: the facts about this installation that a bug report needs, or those of a `.tw` file."""

import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.terminal import format_shape, show
from tilewright.errors import InvalidArgumentError, blame
from tilewright.frontends.onnx.files import read_file
from tilewright.jit import cache
from tilewright.jit.host import cpu_name
from tilewright.jit.target import current_target, host_targets
from tilewright.loading import container, model_cache, twfile
from tilewright.runtime.headroom import headroom, mebibytes
from tilewright.runtime.threads import resolve_threads, usable_cores


def info(
    path: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="A .tw file to describe.")] = None,
) -> None:
    """Print the CPU, target, threads and kernel cache, for a bug report. Or print what a .tw file holds."""
    if path is not None:
        with blame(path):
            for title, fact in _file_facts(read_file(path)):
                _show_fact(title, fact)
        return
    facts: dict[str, Callable[[], str]] = {
        "Tilewright": lambda: tw.__version__,
        "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
        "Libraries": _libraries,
        "CPU": _cpu,
        "Target": _target,
        "Threads": lambda: f"{resolve_threads(None)} (usable cores: {usable_cores()}; logical CPUs: {os.cpu_count()})",
        "Memory": _memory,
        "Cache": describe_cache,
        "Models": _describe_models,
        "Environment": _environment,
    }
    for title, find in facts.items():
        # A broken setting is what the report is for, so it must not hide the other facts.
        try:
            fact = find()
        except (tw.Error, OSError) as error:
            fact = f"error: {error}"
        _show_fact(title, fact)


def _show_fact(title: str, fact: object) -> None:
    show(f"{title + ':':<13}{fact}")


def _file_facts(data: bytes) -> list[tuple[str, object]]:
    """What a file's index says. Every byte is checked, and none of the code is loaded."""
    if not container.is_container(data):
        raise InvalidArgumentError("it is not a .tw file. For an ONNX model, use `tilewright check`.")
    stored = container.Container(data)
    with container.reading_index():
        options = twfile.recorded_options(stored).deciding_results()
        compiled = stored.contents["compiled"]
        facts: list[tuple[str, object]] = [
            ("Release", stored.contents["release"]),
            ("Format", stored.format),
            ("Options", ", ".join(f"{name}={value!r}" for name, value in options.items())),
        ]
        if objection := twfile.layout_objection(stored):
            return [*facts, ("Targets", f"none, because {objection}")]
        facts.append(("Targets", ", ".join(f"{each['name']} ({each['triple']})" for each in compiled["targets"])))
        for shapes in compiled["shapes"]:
            facts.append(("Shapes", ", ".join(f"{name} {format_shape(shape)}" for name, shape in shapes.items())))
        return facts


def describe_cache() -> str:
    sizes = [status.st_size for status in cache.kernels().values()]
    fault = cache.write_fault()
    usage = f"{len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of {mebibytes(cache.CAPACITY_BYTES)}"
    return f"{cache.cache_folder()} ({usage}" + (f"; it cannot be written: {fault})" if fault else ")")


def _describe_models() -> str:
    sizes = [status.st_size for status in model_cache.entries().values()]
    return f"{len(sizes)} compiled in the cache, {sum(sizes) / 2**20:.1f} of {mebibytes(model_cache.CAPACITY_BYTES)}"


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
