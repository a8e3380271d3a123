"""A benchmark's table, and the recorded results from which docs/measurements.md is written."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

RESULTS = Path(__file__).parents[1] / "benchmarks" / "results"


class Table(NamedTuple):
    """Names in the first column, and numbers in the others. It prints as Markdown."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    name: str | None = None
    """The name under which `--record` keeps the table. A table with no name is only printed."""

    def __str__(self) -> str:
        rule = ["---", *["---:"] * (len(self.header) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in (self.header, rule, *self.rows))

    def by_column(self) -> list[dict[str, str]]:
        """Each row as a map from a column's title to its cell."""
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]


class Result(NamedTuple):
    """A table, with how and where it was measured."""

    table: Table
    command: str
    cpu: str
    software: str

    @classmethod
    def load(cls, name: str, folder: Path = RESULTS) -> Self:
        fields = json.loads((folder / f"{name}.json").read_text("utf-8"))
        table = Table(fields.pop("header"), fields.pop("rows"), name)
        return cls(table, **fields)

    def save(self) -> Path:
        """Write the result as JSON, with one row on each line so that a diff reads as a table."""
        fields = {"command": self.command, "cpu": self.cpu, "software": self.software, "header": self.table.header}
        head = "".join(f'  "{key}": {json.dumps(value, ensure_ascii=False)},\n' for key, value in fields.items())
        rows = ",\n".join(f"    {json.dumps(row, ensure_ascii=False)}" for row in self.table.rows)
        path = RESULTS / f"{self.table.name}.json"
        path.write_text(f'{{\n{head}  "rows": [\n{rows}\n  ]\n}}\n', "utf-8")
        return path
