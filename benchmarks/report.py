"""What the benchmarks print: a line on the machine, Markdown tables, and the error for a name that they lack."""

import platform
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import typer

from tilewright.jit.target import cpu_name, current_target


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    brand = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = brand[1] if brand else platform.processor() or platform.machine()
    return (
        f"{cpu} ({cpu_name()}), target {current_target().name}, {platform.system()}, Python {platform.python_version()}"
    )


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of names in its first column, and numbers in the others."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def refuse_unknown(names: Iterable[str] | None, known: Collection[str]) -> None:
    if unknown := [name for name in names or () if name not in known]:
        raise typer.BadParameter(f"there is no {', '.join(unknown)}. The choices are {', '.join(known)}.")
