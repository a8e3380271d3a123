"""Runs a benchmark as a command: prints the machine and the report, and records the tables if asked."""

import functools
import inspect
import os
import platform
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli.terminal import report_errors, warn
from tilewright.jit.host import cpu_name
from tilewright.jit.target import current_target
from zoo.tables import Result, Table

Report = Iterator[str | Table]
"""The paragraphs that a benchmark's `main` yields. It raises after the last one if a check has failed."""

_PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "torch", "scipy": "SciPy"}
_RECORD_HELP = "Keep the tables in benchmarks/results/, for docs/measurements.md. A run that fails keeps nothing."
_RECORD = inspect.Parameter(
    "record",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--record", help=_RECORD_HELP)],
)


def run(main: Callable[..., Report]) -> None:
    """Run a command that takes the parameters of `main`, and `--record`."""

    @functools.wraps(main)
    def command(record: bool, **options: Any) -> None:
        # A benchmark may cap the target as it runs, so the machine is described first.
        typed = _typed_command()
        cpu = _describe_cpu()
        software = _describe_software()
        print(f"{cpu}, {software}")
        tables = []
        for paragraph in main(**options):
            print(f"\n{paragraph}", flush=True)
            if isinstance(paragraph, Table) and paragraph.name and paragraph.rows:
                tables.append(paragraph)
        if record:
            for table in tables:
                warn(f"Recorded {Result(table, typed, cpu, software).save()}")
            warn("Now run python -m scripts.write_measurements" if tables else "This run has no table to record.")

    command.__signature__ = inspect.Signature([*inspect.signature(main).parameters.values(), _RECORD])
    with report_errors():
        typer.run(command)


def refuse_unknown(names: Iterable[str] | None, known: Collection[str]) -> None:
    if unknown := [name for name in names or () if name not in known]:
        raise typer.BadParameter(f"there is no {', '.join(unknown)}. The choices are {', '.join(known)}.")


def _typed_command() -> str:
    """The make command that repeats this run."""
    words = ["make bench", f"NAME={Path(sys.argv[0]).stem}"]
    if isa := os.environ.get("TILEWRIGHT_ISA"):
        words.insert(0, f"TILEWRIGHT_ISA={isa}")
    if arguments := [each for each in sys.argv[1:] if each != "--record"]:
        words.append(f'ARGS="{shlex.join(arguments)}"')
    return " ".join(words)


def _describe_cpu() -> str:
    return f"{cpu_name()} ({current_target().name})"


def _describe_software() -> str:
    peers = [f"{title} {found.version}" for name, title in _PEERS.items() for found in distributions(name=name)]
    return ", ".join([platform.system(), f"Python {platform.python_version()}", *peers])
