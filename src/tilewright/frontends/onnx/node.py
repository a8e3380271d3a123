"""One ONNX node as a rule sees it, and the graph that rules add to."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from copy import copy
from itertools import count
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.element_types import ElementTypes
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.sparse_tensors import decode_sparse
from tilewright.frontends.onnx.storage import Storage
from tilewright.frontends.onnx.tensors import Container, decode
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import OnnxOp, OnnxOrigin, Op

_REQUIRED = object()
# By ONNX's number for an attribute's type.
_READERS: dict[int, Callable[[Message, Storage], Any]] = {
    1: lambda attribute, _: attribute.f,
    2: lambda attribute, _: attribute.i,
    3: lambda attribute, _: attribute.s.decode(errors="replace"),
    4: lambda attribute, storage: decode(attribute.t, storage),
    6: lambda attribute, _: tuple(attribute.floats),
    7: lambda attribute, _: tuple(attribute.ints),
    8: lambda attribute, _: tuple(text.decode(errors="replace") for text in attribute.strings),
    11: lambda attribute, storage: decode_sparse(attribute.sparse_tensor, storage),
}


class Draft:
    """A graph of logical tensors, while it is translated."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.ops: list[Op] = []
        self.own_constants: dict[int, np.ndarray] = {}
        self.constants = ChainMap(self.own_constants)
        """The constants of this graph, and of the graphs around it."""
        self.overridable: set[int] = set()
        """The ids of the constants that a caller may feed. A rule may check their values, but not build on them."""
        self.packed_bytes: dict[int, np.ndarray] = {}
        """The file's own bytes of each initializer that holds integers of under 8 bits, by id."""
        self.types = ElementTypes()
        self.containers: dict[int, Container] = {}
        """The container of each value that may be a sequence or an optional, by id."""
        self._ids = count()

    def branch(self) -> "Draft":
        """A graph inside this one, which may read its tensors."""
        inner = Draft(self.storage)
        inner.constants = self.constants.new_child(inner.own_constants)
        inner.overridable = self.overridable
        inner.packed_bytes = self.packed_bytes
        inner._ids = self._ids
        inner.types = self.types
        inner.containers = self.containers
        return inner

    def tensor(self) -> LogicalTensor:
        return LogicalTensor(next(self._ids))

    def constant(self, value: np.ndarray) -> LogicalTensor:
        tensor = self.tensor()
        self.constants[tensor.id] = value
        return tensor


class OnnxNode:
    def __init__(self, draft: Draft, message: Message, inputs: Sequence[LogicalTensor | None], opset: int) -> None:
        self.draft = draft
        self.opset = opset
        self.name = message.name or message.output[0]
        self.inputs = list(inputs)
        self.output_names = list(message.output)
        self._origin = OnnxOrigin(message.op_type, next(filter(None, message.output), ""))
        self._attributes = {attribute.name: attribute for attribute in message.attribute}

    def input(self, number: int) -> LogicalTensor | None:
        return self.inputs[number] if number < len(self.inputs) else None

    def is_overridable(self, tensor: LogicalTensor | None) -> bool:
        return tensor is not None and tensor.id in self.draft.overridable

    def with_inputs(self, *inputs: LogicalTensor | None) -> "OnnxNode":
        """The same attributes on other inputs, so that one rule can be written with another."""
        other = copy(self)
        other.inputs = list(inputs)
        return other

    def has(self, name: str) -> bool:
        return name in self._attributes

    def get(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        """The value of an attribute, which must be of this Python type."""
        if name not in self._attributes:
            if default is _REQUIRED:
                raise InvalidArgumentError(f"the attribute {name!r} is required.")
            return default
        attribute = self._attributes[name]
        if attribute.type not in _READERS:
            raise UnsupportedError(
                f"the attribute {name!r} is of a type that is not supported. Export the model without this op."
            )
        value = _READERS[attribute.type](attribute, self.draft.storage)
        if not isinstance(value, kind):
            raise InvalidArgumentError(f"the attribute {name!r} is {value!r}, but must be of type {kind.__name__}.")
        return value

    def message(self, name: str, field: str) -> Message:
        """An attribute that is a graph (field "g") or a type (field "tp")."""
        if name not in self._attributes or not self._attributes[name].HasField(field):
            raise InvalidArgumentError(f"the attribute {name!r} is required.")
        return getattr(self._attributes[name], field)

    def container(self, value: LogicalTensor | None) -> Container:
        return Container.NONE if value is None else self.draft.containers.get(value.id, Container.NONE)

    def require_tensors(self, values: Sequence[LogicalTensor | None]) -> None:
        for value in values:
            if container := self.container(value):
                found = "an optional" if Container.OPTIONAL in container else "a sequence"
                raise InvalidArgumentError(f"it has {found} where it needs a tensor.")

    def require_sequence(self, value: LogicalTensor | None) -> None:
        if Container.SEQUENCE not in self.container(value):
            raise InvalidArgumentError("its first input must be a sequence.")

    def list_input(self, number: int, attribute: str) -> LogicalTensor | None:
        """A list of integers that older opsets give as an attribute, and newer ones as an input."""
        return self.constant(self.get(attribute, tuple), np.int64) if self.has(attribute) else self.input(number)

    def constant(self, value: Any, dtype: Any = None) -> LogicalTensor:
        try:
            return self.draft.constant(np.asarray(value, dtype))
        except (ValueError, OverflowError):
            raise InvalidArgumentError(f"{value!r} is not a list of {np.dtype(dtype)}.") from None

    def integer(self, value: int | Sequence[int]) -> LogicalTensor:
        return self.constant(value, np.int64)

    def size(self, x: LogicalTensor | None, axis: int) -> LogicalTensor:
        """The size of one axis, as a scalar."""
        return self.op("Gather", self.op("Shape", x), self.integer(axis))

    def unsqueezed(self, x: LogicalTensor | None, *axes: int) -> LogicalTensor:
        return self.op("Unsqueeze", x, self.integer(axes))

    def op(self, kind: str, *inputs: LogicalTensor | None, **attributes: Any) -> LogicalTensor:
        """Add an op with one output."""
        return self.op_with_outputs(kind, inputs, 1, **attributes)[0]

    def op_with_outputs(
        self, kind: str, inputs: Sequence[LogicalTensor | None], number: int, **attributes: Any
    ) -> list[LogicalTensor]:
        given = list(inputs)
        outputs = [self.draft.tensor() for _ in range(number)]
        while given and given[-1] is None:
            given.pop()
        op = OnnxOp(len(self.draft.ops), kind, given, outputs, name=self.name, **attributes)
        op.origin = self._origin
        self.draft.ops.append(op)
        return outputs
