"""The rules for ops that take or give sequences and optionals."""

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.frontends.onnx.tensors import Container, element_type, unwrapped
from tilewright.logical_tensor import LogicalTensor

_FLOAT32 = 1


def _holding(
    node: OnnxNode, result: LogicalTensor, container: Container, elements: LogicalTensor | int | None
) -> LogicalTensor:
    """Record the result's container, and that its elements have the type of `elements`."""
    node.draft.containers[result.id] = container
    if elements is not None:
        node.draft.types.state(result, elements)
    return result


def _of_tensors(node: OnnxNode, kind: str, **attributes: int) -> LogicalTensor:
    node.require_tensors(node.inputs)
    return _holding(node, node.op(kind, *node.inputs, **attributes), Container.SEQUENCE, node.input(0))


def _on_sequence(node: OnnxNode, kind: str, container: Container, **attributes: int) -> LogicalTensor:
    node.require_sequence(node.input(0))
    node.require_tensors(node.inputs[1:])
    return _holding(node, node.op(kind, *node.inputs, **attributes), container, node.input(0))


def _empty(node: OnnxNode) -> LogicalTensor:
    element_type(number := node.get("dtype", int, _FLOAT32))
    return _holding(node, node.op("SequenceConstruct"), Container.SEQUENCE, number)


def _length(node: OnnxNode) -> LogicalTensor:
    node.require_sequence(node.input(0))
    return node.op("SequenceLength", *node.inputs)


def _concat(node: OnnxNode) -> LogicalTensor:
    axis = node.get("axis", int)
    new_axis = node.get("new_axis", int, 0)
    return _on_sequence(node, "ConcatFromSequence", Container.NONE, axis=axis, new_axis=new_axis)


def _split(node: OnnxNode) -> LogicalTensor:
    return _of_tensors(node, "SplitToSequence", axis=node.get("axis", int, 0), keepdims=node.get("keepdims", int, 1))


def _identity(node: OnnxNode) -> LogicalTensor:
    return _holding(node, node.op("Identity", *node.inputs), node.container(node.input(0)), node.input(0))


def _optional(node: OnnxNode) -> LogicalTensor:
    if (element := node.input(0)) is not None:
        return _holding(node, node.op("Identity", element), node.container(element) | Container.OPTIONAL, element)
    container, tensor_type = unwrapped(node.message("type", "tp"))
    return _holding(node, node.op("EmptyOptional"), container | Container.OPTIONAL, tensor_type.elem_type)


def _has_element(node: OnnxNode) -> LogicalTensor:
    optional = node.input(0)
    if Container.OPTIONAL in node.container(optional):
        return node.op("OptionalHasElement", optional)
    return node.constant(optional is not None)


def element_of(node: OnnxNode, optional: LogicalTensor | None) -> LogicalTensor:
    if optional is None:
        raise InvalidArgumentError("input 0 is missing.")
    container = node.container(optional)
    if Container.OPTIONAL not in container:
        return optional
    return _holding(node, node.op("OptionalGetElement", optional), container & ~Container.OPTIONAL, optional)


RULES: dict[str, Rule] = {
    "ConcatFromSequence": _concat,
    "Identity": _identity,
    "Optional": _optional,
    "OptionalGetElement": lambda node: element_of(node, node.input(0)),
    "OptionalHasElement": _has_element,
    "SequenceAt": lambda node: _on_sequence(node, "SequenceAt", Container.NONE),
    "SequenceConstruct": lambda node: _of_tensors(node, "SequenceConstruct"),
    "SequenceEmpty": _empty,
    "SequenceErase": lambda node: _on_sequence(node, "SequenceErase", Container.SEQUENCE),
    "SequenceInsert": lambda node: _on_sequence(node, "SequenceInsert", Container.SEQUENCE),
    "SequenceLength": _length,
    "SplitToSequence": _split,
}
