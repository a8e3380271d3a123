"""One operation of a graph, as a description."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilewright.errors import InvalidArgumentError
from tilewright.logical_tensor import LogicalTensor, checked_id

_OPTIONAL = LogicalTensor | None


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
        self.id = checked_id(id, "An op's id")
        self.kind = kind
        self.name = name
        if not isinstance(kind, str) or not isinstance(name, str | None):
            raise InvalidArgumentError(f"Op {id}: its kind {kind!r} and its name {name!r} must be strings.")
        for side, tensors, allowed in (("inputs", inputs, _OPTIONAL), ("outputs", outputs, LogicalTensor)):
            if not isinstance(tensors, Sequence) or not all(isinstance(x, allowed) for x in tensors):
                raise InvalidArgumentError(f"{self}: {side} is {tensors!r}, but must be a list of logical tensors.")
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.attributes = attributes

    @property
    def reads(self) -> list[LogicalTensor]:
        """The inputs that are not left out."""
        return [tensor for tensor in self.inputs if tensor is not None]

    def __repr__(self) -> str:
        inputs, outputs = ([x and x.id for x in tensors] for tensors in (self.inputs, self.outputs))
        return f"<{self}: {inputs} -> {outputs}>"

    def __str__(self) -> str:
        kind = self.kind if self.kind.isidentifier() else repr(self.kind)
        return f"{kind} {self.name!r}" if self.name else f"{kind} (op {self.id})"


class OnnxOrigin(NamedTuple):
    """A node of an ONNX model. Unlike the node's name, the name of its first output is unique."""

    op_type: str
    output: str


class OnnxOp(Op):
    """One of the ops that an ONNX node is translated to."""

    origin: OnnxOrigin


def onnx_types(ops: Iterable[Op]) -> tuple[str, ...]:
    """The type of each ONNX node that these ops came from."""
    origins = dict.fromkeys(op.origin for op in ops if isinstance(op, OnnxOp))
    return tuple(origin.op_type for origin in origins)
