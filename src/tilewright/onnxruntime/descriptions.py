"""Describes a model and its tensors in ONNX Runtime's terms."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.frontends.onnx.files import Message
from tilewright.support.internals import onnx_messages

__all__ = ["ModelMetadata", "NodeArg"]

_NO_VERSION = 2**63 - 1
# Older files had to list every weight as an input, so there the list does not mean that one may be replaced.
_FIRST_IR_WITH_OVERRIDES = 4


@dataclass(frozen=True, eq=False)
class NodeArg:
    name: str
    type: str
    _dims: tuple[int | str | None, ...]
    rank: int | None

    @property
    def shape(self) -> list[int | str | None]:
        """The sizes, or [] if the rank is unknown. It is a new list each time, because programs edit it."""
        return list(self._dims)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    metadata: ModelMetadata


def describe_model(model: Message) -> Description:
    graph = model.graph
    weights = {tensor.name for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer))}
    listed = [_node_arg(value) for value in graph.input]
    metadata = ModelMetadata(
        model.producer_name,
        graph.name,
        model.domain,
        model.doc_string,
        graph.doc_string,
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        {entry.key: entry.value for entry in model.metadata_props},
    )
    return Description(
        [arg for arg in listed if arg.name not in weights],
        [_node_arg(value) for value in _outputs(model)],
        [arg for arg in listed if arg.name in weights and model.ir_version >= _FIRST_IR_WITH_OVERRIDES],
        metadata,
    )


def type_name(dtype: np.dtype) -> str:
    name = "string" if dtype.kind in "OSU" else {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
    return f"tensor({name})"


def element_name(name: str) -> str:
    """The element's type in the name of a type: "float" in "seq(tensor(float))"."""
    return name.rpartition("(")[2].rstrip(")")


def _outputs(model: Message) -> list[Message]:
    """The outputs with their types. These are inferred only if the file omits some, as onnx is slow to import."""
    if all(_is_declared(value.type) for value in model.graph.output):
        return list(model.graph.output)
    from onnx import checker, shape_inference

    try:
        inferred = shape_inference.infer_shapes(model.SerializeToString()).graph.output
    except (checker.ValidationError, shape_inference.InferenceError):
        return list(model.graph.output)
    stated = {dim.dim_param for value in (*model.graph.input, *model.graph.output) for dim in _dims_of(value)}
    for dim in (dim for value in inferred for dim in _dims_of(value)):
        if dim.dim_param and dim.dim_param not in stated:
            dim.ClearField("dim_param")  # Inference makes up a name for each size that it cannot tell.
    return list(inferred)


def _is_declared(kind: Message) -> bool:
    if kind.WhichOneof("value") in ("sequence_type", "optional_type"):
        return True
    return bool(kind.tensor_type.elem_type) and kind.tensor_type.HasField("shape")


def _node_arg(value: Message) -> NodeArg:
    dims = tuple(map(_size, _dims_of(value)))
    return NodeArg(value.name, _spelled(value.type), dims, len(dims) if _tensor_of(value).HasField("shape") else None)


def _spelled(kind: Message) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_spelled(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_spelled(kind.optional_type.elem_type)})"
    return f"tensor({onnx_messages().TensorProto.DataType.Name(kind.tensor_type.elem_type).lower()})"


def _tensor_of(value: Message) -> Message:
    """The type of a tensor, which may be optional. For a sequence it is empty."""
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    return kind.tensor_type


def _dims_of(value: Message) -> list[Message]:
    return list(_tensor_of(value).shape.dim)


def _size(dim: Message) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
