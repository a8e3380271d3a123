"""The rules for elementwise ops and reductions."""

from functools import reduce

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.node import Node
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.logical_tensor import LogicalTensor


def _reduce(node: Node, kind: str) -> LogicalTensor:
    keep_dims, all_if_empty = node.get("keepdims", int, 1) != 0, not node.get("noop_with_empty_axes", int, 0)
    return node.op(kind, node.input(0), node.list_input(1, "axes"), keep_dims=keep_dims, all_if_empty=all_if_empty)


def _sum(node: Node) -> LogicalTensor:
    if (first := node.input(0)) is None:
        raise InvalidArgumentError("it has no inputs, or its first is missing.")
    return reduce(lambda total, x: node.op("Add", total, x), node.inputs[1:], first)


RULES: dict[str, Rule] = {
    "Add": same_as("Add"),
    "Mul": same_as("Multiply"),
    "ReduceMean": lambda node: _reduce(node, "ReduceMean"),
    "Relu": same_as("ReLU"),
    "Sum": _sum,
}
