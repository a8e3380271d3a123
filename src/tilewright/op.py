"""One operation of a graph, as a description."""

from collections.abc import Sequence
from typing import Any

from tilewright.logical_tensor import LogicalTensor


class Op:
    """An op of some `kind` that reads `inputs` and writes `outputs`. None stands for an optional input left out."""

    def __init__(
        self,
        id: int,
        kind: str,
        inputs: Sequence[LogicalTensor | None],
        outputs: Sequence[LogicalTensor],
        *,
        name: str | None = None,
        **attributes: Any,
    ) -> None:
        self.id, self.kind, self.name = id, kind, name
        self.inputs, self.outputs, self.attributes = tuple(inputs), tuple(outputs), attributes

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}" if self.name else f"{self.kind} (op {self.id})"
