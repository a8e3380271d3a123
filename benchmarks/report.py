"""What the benchmarks print: a line on the machine, and Markdown tables."""

import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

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
