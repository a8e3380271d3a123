"""The rules for the GELU family."""

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.logical_tensor import LogicalTensor


def _gelu(node: OnnxNode, mode: str) -> LogicalTensor:
    x = node.input(0)
    bias = node.input(1)
    return node.op("GELU", node.op("Add", x, bias) if bias else x, mode=mode)


RULES: dict[str, Rule] = {
    "BiasGelu": lambda node: _gelu(node, "gelu_erf"),
    "FastGelu": lambda node: _gelu(node, "gelu_tanh"),
    "Gelu": lambda node: _gelu(node, "gelu_erf"),
    "QuickGelu": lambda node: node.op("Swish", *node.inputs, alpha=node.get("alpha", float, 1.702)),
}
