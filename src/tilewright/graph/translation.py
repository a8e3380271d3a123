"""Turns a partition's ops into a program, and deduces each tensor's type and dims on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from tilewright.compiler.inference import infer_node
from tilewright.compiler.program import Node, Program
from tilewright.dtypes import DataType, computed_type, data_type_of, numpy_type
from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.graph.quantisers import restate_quantisers
from tilewright.graph.support import data_inputs, with_output_type
from tilewright.graph.unknown_dims import PartialSpec, output_dims
from tilewright.logical_tensor import Dims, LogicalTensor, agree, known
from tilewright.op import Op
from tilewright.ops.operator import Spec
from tilewright.ops.pooling import Pooling


class Deduced(NamedTuple):
    """What is known of a tensor at compile."""

    data_type: DataType
    dims: Dims | None

    @property
    def spec(self) -> Spec | None:
        shape = known(self.dims)
        return None if shape is None else Spec(computed_type(numpy_type(self.data_type)), shape)


def translate(
    nodes: Sequence[Node], inputs: Sequence[LogicalTensor], outputs: Sequence[LogicalTensor]
) -> tuple[Program, dict[int, Deduced]]:
    """The program, and what is known of each tensor. `inputs` and `outputs` overrule the graph's descriptions."""
    described = {x.id: x for node in nodes for x in (*node.ops[0].reads, *node.ops[0].outputs)}
    # The graph's inner dims belong to the graph's input dims. A caller may compile it for others.
    keeps_dims = all(x.dims == described[x.id].dims for x in inputs)
    stated = {id: Deduced(x.data_type, x.dims if keeps_dims else None) for id, x in described.items()}
    stated |= {x.id: Deduced(x.data_type, x.dims) for x in outputs}
    deduced = {x.id: Deduced(x.data_type, x.dims) for x in inputs}
    ids = count(max(described) + 1)
    read = {x for node in nodes for x in node.reads}
    result = []
    for node in nodes:
        op = node.ops[0]
        with blame(op):
            if hasattr(node.operator, "output_type") and stated[node.outputs[0]].data_type == DataType.UNDEF:
                raise InvalidArgumentError(f"its output, tensor {node.outputs[0]}, needs a data_type.")
        node = node._replace(operator=with_output_type(node.operator, stated[node.outputs[0]].data_type))
        node = _with_stated_rounding(node, stated, deduced)
        results = _results(node, stated, deduced)
        outs = []
        casts = []
        wide = stated[node.outputs[0]].data_type
        if _needs_wider_inputs(node, results[0].data_type, wide):
            wider = {tensor: next(ids) for tensor in data_inputs(op, node.operator)}
            result += [_cast(op, tensor, target, wide) for tensor, target in wider.items()]
            node = node._replace(inputs=tuple(x if x is None else wider.get(x, x) for x in node.inputs))
            results[0] = Deduced(wide, results[0].dims)
        for tensor, found in zip(node.outputs, results):
            with blame(op):
                deduced[tensor] = wanted = _merged(tensor, stated[tensor], found)
            if _needs_cast(node, found.data_type, wanted.data_type, tensor in read):
                source = next(ids)
                casts.append(_cast(op, source, tensor, wanted.data_type))
                tensor = source
            outs.append(tensor)
        result += [node._replace(outputs=tuple(outs)), *casts]
    shapes = {x.id: x.dims for x in inputs if x.dims is not None}
    program = Program(tuple(result), tuple(x.id for x in inputs), tuple(x.id for x in outputs), {}, shapes)
    types = {tensor: _held_as(found.data_type) for tensor, found in deduced.items()}
    return restate_quantisers(program, types, ids), deduced


def _results(node: Node, stated: Mapping[int, Deduced], deduced: Mapping[int, Deduced]) -> list[Deduced]:
    """The outputs as the op computes them."""
    op = node.ops[0]
    first, *others = (deduced[tensor].data_type for tensor in data_inputs(op, node.operator))
    if any(_held_as(other) != _held_as(first) for other in others):
        raise UnsupportedError(f"{op}: its inputs mix {', '.join([first, *others])}, and Tilewright needs one type.")
    if hasattr(node.operator, "output_type"):
        first = stated[node.outputs[0]].data_type
    specs = {tensor: spec for tensor in node.reads if (spec := deduced[tensor].spec) is not None}
    if len(specs) == len(set(node.reads)) and not node.value_reads:
        results = [Deduced(data_type_of(spec.dtype), spec.shape) for spec in infer_node(node, specs, 0)]
    else:
        held = DataType.BOOLEAN if op.kind == "GreaterEqual" else data_type_of(_held_as(first))
        inputs = [
            None if x is None else PartialSpec(_held_as(deduced[x].data_type), deduced[x].dims) for x in node.inputs
        ]
        with blame(op):
            all_dims = output_dims(node.operator, inputs)
        results = [Deduced(held, all_dims[number] if all_dims else None) for number in range(len(node.outputs))]
    # The main result of 16-bit inputs is 16-bit too. Statistics stay in float32.
    if numpy_type(results[0].data_type) == _held_as(first):
        results[0] = Deduced(first, results[0].dims)
    return results


def _with_stated_rounding(node: Node, stated: Mapping[int, Deduced], deduced: Mapping[int, Deduced]) -> Node:
    """A pool that rounds up keeps a last window of padding, as oneDNN's does, if its stated output has room for it."""
    if not isinstance(node.operator, Pooling) or node.operator.rounding_type != "ceil":
        return node
    if agree(stated[node.outputs[0]].dims, _results(node, stated, deduced)[0].dims):
        return node
    return node._replace(operator=replace(node.operator, ceil_past_input=True))


def _merged(tensor: int, stated: Deduced, found: Deduced) -> Deduced:
    if not agree(stated.dims, found.dims):
        raise InvalidArgumentError(f"its output, tensor {tensor}, has dims {found.dims}, but {stated.dims} is stated.")
    dims = stated.dims if found.dims is None else found.dims
    if stated.dims is not None and found.dims is not None:
        dims = tuple(a if b is None else b for a, b in zip(stated.dims, found.dims))
    return Deduced(found.data_type if stated.data_type == DataType.UNDEF else stated.data_type, dims)


def _held_as(data_type: DataType) -> np.dtype:
    return computed_type(numpy_type(data_type))


def _needs_wider_inputs(node: Node, found: DataType, wanted: DataType) -> bool:
    """Whether integers would wrap around before they reached a wider output, such as the s32 of an s8 MatMul."""
    if hasattr(node.operator, "output_type") or wanted in (found, DataType.UNDEF):
        return False
    return _held_as(found).kind in "iu" and np.can_cast(_held_as(found), _held_as(wanted))


def _needs_cast(node: Node, found: DataType, wanted: DataType, is_read: bool) -> bool:
    """Whether a result needs a cast. A 16-bit one is rounded for its readers too, wherever partitions end."""
    if hasattr(node.operator, "output_type"):
        return False
    return _held_as(found) != _held_as(wanted) or (is_read and _held_as(wanted) != numpy_type(wanted))


def _cast(op: Op, source: int, target: int, data_type: DataType) -> Node:
    cast = Op(
        op.id, "TypeCast", [LogicalTensor(0)], [LogicalTensor(1)], name=op.name, output_type=numpy_type(data_type)
    )
    return Node.of(cast)._replace(inputs=(source,), outputs=(target,))
