"""Follows the element types that a file gives its tensors. A program cannot tell them: it holds float16 as float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.functions import STANDARD_DOMAINS, schema_of
from tilewright.frontends.onnx.tensors import PACKED_TYPES, TINY_FLOATS, PackedType, element_type
from tilewright.logical_tensor import LogicalTensor
from tilewright.support.internals import onnx_messages

UNKNOWN = 0
_FLOAT32 = 1
_INT64 = 7
_FLOAT64 = 11
_HALVES = (10, 16)
# For ops whose schema does not settle the result's type: the input whose type it takes, unless an attribute says.
_LENDERS = {"DequantizeLinear": 1, "QuantizeLinear": 2, "RandomNormalLike": 0, "RandomUniformLike": 0}


class _Origin(NamedTuple):
    node: Message
    inputs: Sequence[LogicalTensor | None]
    opset: int
    number: int


Clue = int | LogicalTensor
"""ONNX's number for a type, or a tensor that has the same type."""


class ElementTypes:
    """The tensors' types. Each is worked out on demand, because ONNX's schemas take most of a second to import."""

    def __init__(self) -> None:
        self._clues: dict[int, Clue | _Origin] = {}
        self._mentioned: set[int] = set()

    def state(self, tensor: LogicalTensor, clue: Clue) -> None:
        self._clues.setdefault(tensor.id, clue)
        if isinstance(clue, int):
            self._mentioned.add(clue)

    def record(
        self, node: Message, inputs: Sequence[LogicalTensor | None], opset: int, results: Sequence[LogicalTensor]
    ) -> None:
        stated = _stated(node)
        for number, tensor in enumerate(results):
            if stated:
                self.state(tensor, stated)
            else:
                self._clues.setdefault(tensor.id, _Origin(node, inputs, opset, number))

    def of(self, tensor: LogicalTensor | None) -> int:
        """ONNX's number for the type, or `UNKNOWN`."""
        alike = []
        clue = tensor or UNKNOWN
        while isinstance(clue, LogicalTensor):
            alike.append(clue.id)
            found = self._clues.get(clue.id, UNKNOWN)
            clue = _from_schema(*found) if isinstance(found, _Origin) else found
        self._clues.update(dict.fromkeys(alike, clue))
        return clue

    def half(self, tensor: LogicalTensor | None) -> np.dtype | None:
        """The tensor's type, if that is known to be a 16-bit float."""
        number = UNKNOWN if self._mentioned.isdisjoint(_HALVES) else self.of(tensor)
        return element_type(number) if number in _HALVES else None

    def packed(self, tensor: LogicalTensor | None) -> PackedType | None:
        """The tensor's type, if that is known to be an integer of under 8 bits."""
        return None if self._mentioned.isdisjoint(PACKED_TYPES) else PACKED_TYPES.get(self.of(tensor))

    def is_tiny_float(self, tensor: LogicalTensor | None) -> bool:
        """Whether the tensor is known to hold floats of under 16 bits."""
        return not self._mentioned.isdisjoint(TINY_FLOATS) and self.of(tensor) in TINY_FLOATS

    def refuse_tiny_float(self, tensor: LogicalTensor | None) -> None:
        """Refuse an op that needs the tensor's own type, if the tensor has been widened from under 16 bits."""
        if self.is_tiny_float(tensor):
            element_type(self.of(tensor))

    def width(self, tensor: LogicalTensor | None) -> int | None:
        """The bytes that a float is computed in. It is None if not known, and for all of a model without float64."""
        number = self.of(tensor) if _FLOAT64 in self._mentioned else UNKNOWN
        if number == _FLOAT64:
            return 8
        return 4 if number in (_FLOAT32, *_HALVES) else None


def _stated(node: Message) -> int:
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype", "output_dtype"):
            return int(attribute.i)
        if attribute.name == "value" and attribute.HasField("t"):
            return int(attribute.t.data_type)
        if attribute.name in ("value_int", "value_ints"):
            return _INT64
    return _FLOAT32 if node.op_type in ("Constant", "ConstantOfShape", "RandomNormal", "RandomUniform") else UNKNOWN


def _from_schema(node: Message, inputs: Sequence[LogicalTensor | None], opset: int, number: int) -> Clue:
    if (lender := _LENDERS.get(node.op_type)) is not None:
        return (inputs[lender] if lender < len(inputs) else None) or UNKNOWN
    if node.domain not in STANDARD_DOMAINS:
        # ONNX has no schema for it. A rule states the type of a result that differs from its first input's.
        return (inputs[0] if inputs else None) or UNKNOWN
    if (schema := schema_of(node, opset)) is None:
        return UNKNOWN
    # The last parameter of a schema may stand for many.
    result = schema.outputs[min(number, len(schema.outputs) - 1)]
    if len(result.types) == 1:
        name = next(iter(result.types)).removeprefix("tensor(").removesuffix(")").upper()
        return int(getattr(onnx_messages().TensorProto, name, UNKNOWN))
    return next((x for x, formal in zip(inputs, schema.inputs) if x and formal.type_str == result.type_str), UNKNOWN)
