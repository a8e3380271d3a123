"""Writes docs/measurements.md and the two charts from the recorded results: `python -m scripts.write_measurements`."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase

from scripts import draw_pruning, draw_speed
from zoo.tables import RESULTS, Result, Table

DOCS = Path(__file__).parents[1] / "docs"
_HEAD = """\
# Measurements

<!-- Generated from benchmarks/results/ by `python -m scripts.write_measurements`. Do not edit. -->

Below each table stand its command and its machine. [Performance](performance.md) gives the method. Unless a table says
otherwise, a ratio is the faster peer's time over Tilewright's. A cell such as 1.6/1.5 is for one thread and for two."""


def page(folder: Path = RESULTS) -> str:
    sections = tomllib.loads((folder / "sections.toml").read_text("utf-8"))
    # For each CPU, in the order of first use, the software that it ran.
    machines: dict[str, dict[str, None]] = {}
    paragraphs = []
    for name, section in sections.items():
        result = Result.load(name, folder)
        caption = f"`{result.command}`"
        if not section.get("is_modelled"):
            machines.setdefault(result.cpu, {})[result.software] = None
            caption += f", on {ascii_uppercase[list(machines).index(result.cpu)]}"
        if "title" in section:
            paragraphs.append(f"## {section['title']}")
        paragraphs += [section["text"].strip(), str(_threads_side_by_side(result.table)), f"{caption}."]
    legend = ["| Machine | CPU | Software |", "|---|---|---|"]
    for letter, (cpu, software) in zip(ascii_uppercase, machines.items()):
        legend.append(f"| {letter} | {cpu} | {'; or '.join(software)} |")
    return "\n\n".join([_HEAD, "\n".join(legend), *paragraphs]) + "\n"


def _threads_side_by_side(table: Table) -> Table:
    """If each subject has a row for one thread and another for two, the table with those rows joined."""
    if "Threads" not in table.header:
        return table
    column = list(table.header).index("Threads")
    by_subject: dict[tuple[str, ...], list[Sequence[str]]] = {}
    for row in table.rows:
        by_subject.setdefault(tuple(row[:column]), []).append(row)
    if any([row[column] for row in rows] != ["1", "2"] for rows in by_subject.values()):
        return table
    joined = [["/".join(dict.fromkeys(cells)) for cells in zip(*rows)] for rows in by_subject.values()]
    header, *rows = ([*row[:column], *row[column + 1 :]] for row in (table.header, *joined))
    return Table(header, rows)


FILES = {"measurements.md": page, "speed.svg": draw_speed.chart, "pruning.svg": draw_pruning.chart}

if __name__ == "__main__":
    for name, make in FILES.items():
        (DOCS / name).write_text(make(), "utf-8")
