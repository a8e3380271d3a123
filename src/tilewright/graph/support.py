"""Checks an op that is added to a graph, and decides whether Tilewright can run it."""

import dataclasses
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Node
from tilewright.dtypes import DESCRIBED_ONLY, DataType, computed_type, numpy_type
from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.graph import quantisers  # noqa: F401 (it adds oneDNN's four quantisers)
from tilewright.graph.attribute_values import check_attribute_values
from tilewright.graph.encodings import objection, transposes_sparse
from tilewright.graph.unknown_dims import open_shape
from tilewright.logical_tensor import Property
from tilewright.op import Op
from tilewright.ops import KINDS
from tilewright.ops.operator import PUBLIC_KINDS, Operator, Spec
from tilewright.sizes.unknown import NeedsValueError, UnknownTrace

END = "End"
WILDCARD = "Wildcard"

# The inputs that must have one type, where that is not all of them.
_DATA_INPUTS = {"Select": slice(1, None), "DynamicQuantize": slice(1), "DynamicDequantize": slice(1)}
# A shape rule may check the rank before the type. Most rules take this one.
_IMAGE = (None,) * 4


class Entry(NamedTuple):
    """An op of a graph: with the node that runs it, or else the reason why there is none."""

    op: Op
    node: Node | None
    reason: str = ""
    is_inner: bool = False
    """Whether the op's result must stay inside a partition, because the caller has no tensor for it."""

    @property
    def joins(self) -> bool:
        """Whether the op can share a partition. A sparse transpose cannot, as a plan holds only dense tensors."""
        return self.node is not None and not transposes_sparse(self.op)


def admit(op: Op) -> Entry:
    """The entry for an op. A mistake raises an error, but an op that Tilewright cannot run only gets a reason."""
    if op.kind == END and (len(op.reads) != 1 or op.outputs or op.attributes):
        raise InvalidArgumentError(f"{op}: it takes one input, and has no outputs or attributes.")
    if reason := _why_unsupported(op):
        return Entry(op, None, f"{op}: {reason}")
    with blame(op):
        _check_public_attributes(op)
    try:
        node = Node.of(op)
        with blame(op):
            check_attribute_values(node)
            _check_types(op, node)
    except UnsupportedError as error:
        return Entry(op, None, str(error))
    return Entry(op, node)


def data_inputs(op: Op, operator: Operator) -> list[int]:
    """The ids of the inputs whose type the op computes in."""
    inputs = [x.id for number, x in enumerate(op.inputs) if x is not None and number not in operator.value_inputs]
    return inputs[_DATA_INPUTS.get(op.kind, slice(None))]


def with_output_type(operator: Operator, data_type: DataType) -> Operator:
    """Some kinds, such as TypeCast, learn from their output tensor which type to give."""
    if data_type == DataType.UNDEF or not hasattr(operator, "output_type"):
        return operator
    return dataclasses.replace(operator, output_type=numpy_type(data_type))  # type: ignore[type-var]


def _why_unsupported(op: Op) -> str:
    if op.kind == WILDCARD:
        return "a Wildcard is for the caller to run."
    if op.kind not in PUBLIC_KINDS:
        spellings = [kind for kind in (*PUBLIC_KINDS, END, WILDCARD) if kind.lower() == op.kind.lower()]
        return "Tilewright cannot run this kind of op." + "".join(f" Did you mean {kind}?" for kind in spellings)
    # Some releases of oneDNN allow these, so they are no mistake.
    if op.kind in ("DynamicQuantize", "DynamicDequantize") and "mask" in op.attributes:
        return "Tilewright takes qtype and axis, but not mask."
    if op.kind == "RMSNorm" and len(op.outputs) == 2:
        return "Tilewright does not give its second output, the statistics."
    for tensor in (*op.reads, *op.outputs):
        if tensor.data_type in DESCRIBED_ONLY:
            return f"tensor {tensor.id} has the type {tensor.data_type}, which Tilewright cannot compute with."
        if tensor.property == Property.HOST_SCALAR:
            return f"tensor {tensor.id} is a host_scalar, which Tilewright does not take."
    return objection(op)


def _check_public_attributes(op: Op) -> None:
    fields = KINDS[op.kind].attribute_fields()
    public = [field.name for field in fields if not field.metadata.get("internal")]
    for name in op.attributes:
        if name not in public:
            raise InvalidArgumentError(f"there is no attribute {name!r}. It has {', '.join(public) or 'none'}.")


def _check_types(op: Op, node: Node) -> None:
    """Raise `UnsupportedError` for stated types that the op cannot run on. Shapes are judged at compile."""
    if any(x.data_type == DataType.UNDEF for x in op.reads):
        return
    types = {x.id: computed_type(numpy_type(x.data_type)) for x in op.reads}
    if op.kind == "Select" and op.reads[0].data_type != DataType.BOOLEAN:
        raise UnsupportedError(f"its condition is {op.reads[0].data_type}, and Tilewright needs a boolean.")
    first, *others = (types[tensor] for tensor in data_inputs(op, node.operator))
    for other in others:
        if other != first:
            raise UnsupportedError(f"its inputs mix {first} and {other}, and Tilewright needs one type.")
    operator = with_output_type(node.operator, op.outputs[0].data_type)
    trace = UnknownTrace()
    specs: list[Spec | None] = []
    for number, x in enumerate(op.inputs):
        if x is None:
            specs.append(None)
        elif number in operator.value_inputs:
            specs.append(Spec.of(np.ones(1, types[x.id])))
        else:
            specs.append(Spec(types[x.id], open_shape(trace, _IMAGE if x.dims is None else x.dims)))
    with suppress(InvalidArgumentError, NeedsValueError):
        operator.infer(*specs)
