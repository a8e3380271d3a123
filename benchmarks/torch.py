"""Time the torch.compile backend against eager mode in channels-last, and against Inductor with freezing."""

import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import typer

from benchmarks.report import Report, refuse_unknown, run
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import time_in_turns
from zoo.tables import Table
from zoo.torch_models import MODELS, seeded

# Inductor reads this when it is imported, which the first compile does.
os.environ["TORCHINDUCTOR_FREEZING"] = "1"

CHILD = "from benchmarks.torch import time_first_result; time_first_result({!r}, {!r}, {})"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(MODELS)}.")] = None,
    threads: Annotated[list[int] | None, typer.Option(min=1, help="By default, 1 and then 2.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long each engine is timed.")] = 1.0,
    first: Annotated[bool, typer.Option("--first", help="Time the first result, with empty caches.")] = False,
) -> Report:
    """Print the median times, and the faster rival's time over Tilewright's: by default, and with `frozen`."""
    refuse_unknown(names, MODELS)
    cases = [(name, count) for name in names or MODELS for count in threads or ([2] if first else [1, 2])]
    if first:
        header = ["Inductor (s)", "Tilewright (s)", "Share"]
        rows = [first_results(*case) for case in cases]
    else:
        header = ["Eager (ms)", "Inductor (ms)", "Tilewright (ms)", "Ratio", "Frozen (ms)", "Ratio"]
        rows = [steady_times(*case, seconds) for case in cases]
    named_rows = [[name, str(count), *row] for (name, count), row in zip(cases, rows)]
    yield Table(["Model", "Threads", *header], named_rows, "torch_first" if first else "torch")


def build(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    make, shape = MODELS[name]
    return seeded(make()), torch.randn(shape, generator=torch.Generator().manual_seed(0))


def engine(backend: str, model: torch.nn.Module, x: torch.Tensor, **options: bool) -> Callable[[], torch.Tensor]:
    """The rivals get the model and the input in channels-last. Tilewright gets them as they are."""
    if backend != "tilewright":
        model, x = (each.to(memory_format=torch.channels_last) for each in (copy.deepcopy(model), x))
    return partial(model if backend == "eager" else torch.compile(model, backend=backend, options=options or None), x)


@torch.no_grad()
def steady_times(name: str, threads: int, seconds: float) -> list[str]:
    torch.compiler.reset()
    torch.set_num_threads(threads)
    model, x = build(name)
    calls = [engine(backend, model, x) for backend in ("eager", "inductor", "tilewright")]
    calls.append(engine("tilewright", model, x, frozen=True))
    reference, *others = (call() for call in calls)
    for output in others:
        check(output, reference)
    eager, inductor, *ours = time_in_turns(calls, seconds)
    cells = [f"{eager * 1e3:.2f}", f"{inductor * 1e3:.2f}"]
    for each in ours:
        cells += [f"{each * 1e3:.2f}", f"{min(eager, inductor) / each:.2f}"]
    return cells


def first_results(name: str, threads: int) -> list[str]:
    times = []
    for backend in ("inductor", "tilewright"):
        with tempfile.TemporaryDirectory() as folder:
            # Inductor keeps its precompiled headers in the temporary folder, whatever its cache's folder is.
            caches = dict.fromkeys(("TILEWRIGHT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
            command = [sys.executable, "-c", CHILD.format(backend, name, threads)]
            times.append(float(subprocess.check_output(command, env=os.environ | caches)))
    return [f"{times[0]:.1f}", f"{times[1]:.1f}", f"{times[1] / times[0]:.2f}"]


@torch.no_grad()
def time_first_result(backend: str, name: str, threads: int) -> None:
    """Print the seconds from just before `torch.compile` to the first output."""
    torch.set_num_threads(threads)
    model, x = build(name)
    started = time.perf_counter()
    output = engine(backend, model, x)()
    print(time.perf_counter() - started)
    check(output, model(x))


def check(output: torch.Tensor, reference: torch.Tensor) -> None:
    if largest_difference([output.numpy()], [reference.numpy()]).relative > TOLERANCE:
        raise SystemExit(f"A compiled model's result differs from eager mode's by over {TOLERANCE:.0e}.")


if __name__ == "__main__":
    run(main)
