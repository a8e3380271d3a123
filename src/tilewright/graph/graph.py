"""A graph under construction: it checks each op that is added, and gives partitions once it is finalized."""

from __future__ import annotations

import os
from pathlib import Path

from tilewright.compiler.program import in_running_order
from tilewright.errors import InvalidArgumentError, blame
from tilewright.graph import json_format, printing
from tilewright.graph.partition import Partition
from tilewright.graph.partitioning import POLICIES, partitions_of
from tilewright.graph.support import Entry, admit
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op


class Graph:
    """Ops joined by the ids of their logical tensors. They may be added in any order."""

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self._descriptions: dict[int, tuple[LogicalTensor, Op]] = {}
        self._producers: dict[int, Op] = {}
        self._is_finalized = False

    @property
    def ops(self) -> list[Op]:
        """The ops in the order that they were added, and in running order once the graph is finalized."""
        return [entry.op for entry in self._entries.values()]

    def add_op(self, op: Op) -> None:
        """Add `op`. One that is refused leaves the graph as it was."""
        if not isinstance(op, Op):
            raise InvalidArgumentError(f"add_op takes an Op, not a {type(op).__name__}.")
        if self._is_finalized:
            raise InvalidArgumentError(f"{op} cannot be added: the graph is finalized.")
        if op.id in self._entries:
            raise InvalidArgumentError(f"{op} repeats the op id {op.id} of {self._entries[op.id].op}.")
        descriptions: dict[int, tuple[LogicalTensor, Op]] = {}
        producers: dict[int, Op] = {}
        for tensor in op.outputs:
            if other := self._producers.get(tensor.id) or producers.get(tensor.id):
                raise InvalidArgumentError(f"Tensor {tensor.id} has two producers: {other} and {op}.")
            producers[tensor.id] = op
        for tensor in (*op.reads, *op.outputs):
            first, other = self._descriptions.get(tensor.id) or descriptions.setdefault(tensor.id, (tensor, op))
            if first != tensor:
                raise InvalidArgumentError(
                    f"Tensor {tensor.id} has two descriptions: {first!r} in {other}, and {tensor!r} in {op}."
                )
        self._entries[op.id] = admit(op)
        self._descriptions |= descriptions
        self._producers |= producers

    def finalize(self) -> None:
        """Close the graph to further ops, and refuse a cycle."""
        with blame("The graph"):
            self._entries = {op.id: self._entries[op.id] for op in in_running_order(self.ops)}
        self._is_finalized = True

    def get_partitions(self, policy: str = "fusion") -> list[Partition]:
        """The partitions in running order: as large as possible under "fusion", and of one op each under "debug"."""
        if not isinstance(policy, str) or policy not in POLICIES:
            raise InvalidArgumentError(f"policy is {policy!r}, but must be one of {', '.join(POLICIES)}.")
        if not self._is_finalized:
            raise InvalidArgumentError("The graph has no partitions until it is finalized: call finalize() first.")
        return partitions_of(list(self._entries.values()), policy)

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> Graph:
        """The finalized graph in a file of oneDNN's graph format."""
        if isinstance(path, str) and path.startswith("{") and "\n" in path:
            raise InvalidArgumentError("A graph's file is named by a path, but this is its text. Give to_json a path.")
        graph = cls()
        file = _checked_path(path)
        with blame(file):
            for op in json_format.read_ops(file):
                graph.add_op(op)
            graph.finalize()
        return graph

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The graph in oneDNN's format. It is also written to `path`, if that is given."""
        return _saved(json_format.text_of([self._entries[op.id] for op in in_running_order(self.ops)]), path)

    def to_dot(self, path: str | os.PathLike[str] | None = None, *, policy: str = "fusion") -> str:
        """The graph in Graphviz's language, with a box around each partition. It is also written to `path`."""
        return _saved(printing.as_dot(self.ops, self.get_partitions(policy)), path)

    def __str__(self) -> str:
        return printing.as_text(self.ops)

    def __repr__(self) -> str:
        return f"<Graph of {len(self._entries)} ops{', finalized' if self._is_finalized else ''}>"


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"A graph's file is named by a path, not by a {type(path).__name__}.")
    return Path(path)


def _saved(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        try:
            _checked_path(path).write_text(text, "utf-8")
        except OSError as error:
            raise InvalidArgumentError(f"{path}: the file cannot be written: {error.strerror}.") from None
    return text
