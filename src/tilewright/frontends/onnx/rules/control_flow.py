"""The rules for ops that hold graphs: If, Loop, Scan and SequenceMap."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tilewright.compiler import control_flow  # noqa: F401 (it adds the kind If)
from tilewright.compiler.loops import Declared
from tilewright.compiler.program import Program
from tilewright.dtypes import computed_type
from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.sequences import element_of
from tilewright.frontends.onnx.tensors import Container, describe
from tilewright.logical_tensor import LogicalTensor


class Subgraph(NamedTuple):
    program: Program
    """A program whose inputs are the graph's own, and then the captured tensors."""
    outputs: list[LogicalTensor]


class Subgraphs(Protocol):
    """Translates the graphs of one node."""

    @property
    def captured(self) -> Sequence[LogicalTensor]:
        """The outer tensors that any of the graphs reads."""

    def translate(self, graph: Message, inputs: Sequence[LogicalTensor] = ()) -> Subgraph: ...


def _if(node: OnnxNode, subgraphs: Subgraphs) -> list[LogicalTensor]:
    if not node.has("then_branch") or not node.has("else_branch") or len(node.inputs) != 1:
        raise InvalidArgumentError("it needs one input, a then_branch and an else_branch.")
    node.require_tensors(node.inputs)
    then, otherwise = (subgraphs.translate(node.message(name, "g")) for name in ("then_branch", "else_branch"))
    inputs = [node.input(0), *subgraphs.captured]
    count = len(node.output_names)
    results = node.op_with_outputs("If", inputs, count, then_branch=then.program, else_branch=otherwise.program)
    for result, first, second in zip(results, then.outputs, otherwise.outputs):
        _either(node, result, first, second)
    return results


def _loop(node: OnnxNode, subgraphs: Subgraphs) -> list[LogicalTensor]:
    # Like ONNX Runtime, a loop obeys its body's condition even if it has none of its own.
    trip_count = node.input(0) or node.constant(np.iinfo(np.int64).max, np.int64)
    condition = node.input(1) or node.constant(True)
    node.require_tensors([trip_count, condition])
    graph = node.message("body", "g")
    initial = _present(node.inputs[2:])
    body_inputs = _body_inputs(node, graph, [trip_count, condition, *initial])
    for inner, outer, value in zip(body_inputs[2:], initial, graph.input[2:]):
        stated = Container.OPTIONAL if describe(value).is_optional else Container.NONE
        node.draft.containers[inner.id] = node.container(outer) | stated
    body = subgraphs.translate(graph, body_inputs)
    first_scan_output = 1 + len(initial)
    declared = _scan_outputs(graph, first_scan_output)
    node.require_tensors([body.outputs[0], *body.outputs[first_scan_output:]])

    results = _iterating(
        node,
        "Loop",
        [trip_count, condition, *initial],
        subgraphs,
        body,
        scan_outputs=declared,
        counter_shape=_one_element_shape(graph.input[0]) or (),
        condition_shape=_one_element_shape(graph.input[1]),
    )
    for result, inner in zip(results, body.outputs[1:]):
        node.draft.types.state(result, inner)
    for number, (result, before, after) in enumerate(zip(results, body_inputs[2:], body.outputs[1:])):
        _either(node, result, before, after)
        if node.container(result) != node.container(before):
            raise InvalidArgumentError(f"its body makes state {number} an optional, which it did not start as.")
        if Container.OPTIONAL not in node.container(after):
            results[number] = element_of(node, result)
    return results


def _one_element_shape(value: Message) -> tuple[int, ...] | None:
    """The shape of one element with the rank that a body declares for this input, if it declares one."""
    shape = describe(value).shape
    return None if shape is None else (1,) * len(shape)


def _scan(node: OnnxNode, subgraphs: Subgraphs) -> list[LogicalTensor]:
    node.require_tensors(node.inputs)
    is_batched = node.opset < 9
    graph = node.message("body", "g")
    inputs = _present(node.inputs[1:] if is_batched else node.inputs)
    scanned = node.get("num_scan_inputs", int)
    if not 1 <= scanned <= len(inputs):
        raise InvalidArgumentError(f"num_scan_inputs is {scanned}, but must be from 1 to {len(inputs)}.")
    body = subgraphs.translate(graph, _body_inputs(node, graph, inputs))
    node.require_tensors(body.outputs)
    declared = _scan_outputs(graph, len(inputs) - scanned)
    attributes = {
        "scan_outputs": declared,
        "input_axes": _one_for_each(node, "scan_input_axes", scanned),
        "output_axes": _one_for_each(node, "scan_output_axes", len(declared)),
        "reversed_inputs": _one_for_each(node, "directions" if is_batched else "scan_input_directions", scanned),
        "reversed_outputs": _one_for_each(node, "scan_output_directions", len(declared)),
    }
    if is_batched:
        lengths = [x for x in node.inputs[:1] if x is not None]
        results = _iterating(
            node, "BatchedScan", lengths + inputs, subgraphs, body, has_lengths=bool(lengths), **attributes
        )
    else:
        results = _iterating(node, "Scan", inputs, subgraphs, body, **attributes)
    for result, inner in zip(results, body.outputs):
        node.draft.types.state(result, inner)
    return results


def _sequence_map(node: OnnxNode, subgraphs: Subgraphs) -> list[LogicalTensor]:
    node.require_sequence(node.input(0))
    graph = node.message("body", "g")
    inputs = _present(node.inputs)
    body = subgraphs.translate(graph, _body_inputs(node, graph, inputs))
    node.require_tensors(body.outputs)
    results = _iterating(node, "SequenceMap", inputs, subgraphs, body)
    for result, inner in zip(results, body.outputs):
        node.draft.types.state(result, inner)
        node.draft.containers[result.id] = Container.SEQUENCE
    return results


def _iterating(
    node: OnnxNode,
    kind: str,
    inputs: Sequence[LogicalTensor],
    subgraphs: Subgraphs,
    body: Subgraph,
    **attributes: object,
) -> list[LogicalTensor]:
    captured = subgraphs.captured
    count = len(node.output_names)
    return node.op_with_outputs(
        kind, [*inputs, *captured], count, body=body.program, captured=len(captured), **attributes
    )


def _present(inputs: Sequence[LogicalTensor | None]) -> list[LogicalTensor]:
    if None in inputs:
        raise InvalidArgumentError("an input that its body takes is missing.")
    return [x for x in inputs if x is not None]


def _body_inputs(node: OnnxNode, graph: Message, sources: Sequence[LogicalTensor]) -> list[LogicalTensor]:
    """A tensor for each input of a body, with the element type of its source."""
    if len(graph.input) != len(sources):
        raise InvalidArgumentError(f"its body has {len(graph.input)} inputs, but is given {len(sources)}.")
    tensors = [node.draft.tensor() for _ in sources]
    for tensor, source, value in zip(tensors, sources, graph.input):
        node.draft.types.state(tensor, value.type.tensor_type.elem_type or source)
    return tensors


def _scan_outputs(graph: Message, first: int) -> list[Declared]:
    if len(graph.output) < first:
        raise InvalidArgumentError(f"its body has {len(graph.output)} outputs, but needs at least {first}.")
    declared = []
    for info in map(describe, graph.output[first:]):
        shape = None if info.shape is None else tuple(size if isinstance(size, int) else None for size in info.shape)
        declared.append(Declared(None if info.dtype is None else computed_type(info.dtype), shape))
    return declared


def _one_for_each(node: OnnxNode, name: str, count: int) -> tuple[int, ...]:
    values: tuple[int, ...] = node.get(name, tuple, (0,) * count)
    if len(values) != count:
        raise InvalidArgumentError(f"{name} is {values}, but must have {count} entries.")
    return values


def _either(node: OnnxNode, result: LogicalTensor, first: LogicalTensor, second: LogicalTensor) -> None:
    """Record that `result` is one of two values."""
    if Container.SEQUENCE in node.container(first) ^ node.container(second):
        raise InvalidArgumentError("one of its results would be a sequence in some runs, and a tensor in others.")
    node.draft.containers[result.id] = node.container(first) | node.container(second)
    node.draft.types.state(result, second)


RULES: dict[str, Callable[[OnnxNode, Subgraphs], list[LogicalTensor]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
