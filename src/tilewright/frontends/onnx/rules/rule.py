"""What a rule is, and the commonest one."""

from collections.abc import Callable
from typing import Any

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.logical_tensor import LogicalTensor

Rule = Callable[[OnnxNode], LogicalTensor | list[LogicalTensor]]
"""Translates one node, and returns its outputs. The model must not use an output that the rule leaves out."""


def same_as(kind: str, **defaults: Any) -> Rule:
    """One op with the same inputs, and with attributes of the same names."""

    def translate(node: OnnxNode) -> LogicalTensor:
        attributes = {name: node.get(name, type(default), default) for name, default in defaults.items()}
        return node.op(kind, *node.inputs, **attributes)

    return translate
