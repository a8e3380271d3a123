"""The rules for convolutions and products that ONNX Runtime has fused with their neighbours."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules import layers
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.logical_tensor import LogicalTensor


class _Activation(NamedTuple):
    """Our op, and the names and defaults of its attributes, in the order of FusedConv's `activation_params`."""

    kind: str
    defaults: dict[str, float] = {}


_ACTIVATIONS = {
    "Clip": _Activation("Clamp", {"min": float("-inf"), "max": float("inf")}),
    "Elu": _Activation("Elu", {"alpha": 1.0}),
    "HardSigmoid": _Activation("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": _Activation("HardSwish"),
    "LeakyRelu": _Activation("LeakyReLU", {"alpha": 0.01}),
    "Relu": _Activation("ReLU"),
    "Selu": _Activation("Selu", {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "Sigmoid": _Activation("Sigmoid"),
    "Softplus": _Activation("SoftPlus"),
    "Softsign": _Activation("Softsign"),
    "Tanh": _Activation("Tanh"),
    "ThresholdedRelu": _Activation("ThresholdedReLU", {"alpha": 1.0}),
}


def _activated(node: OnnxNode, x: LogicalTensor, read: Callable[[dict[str, float]], Sequence[float]]) -> LogicalTensor:
    """`x` after the node's activation. `read` gives the activation's parameters, from their defaults."""
    name = node.get("activation", str, "")
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation {name!r} is not supported. Use the model from before it was optimised.")
    kind, defaults = _ACTIVATIONS[name]
    values = read(defaults) if defaults else ()
    if len(values) != len(defaults):
        raise InvalidArgumentError(f"{name} takes {len(defaults)} parameters, but it has {len(values)}.")
    return node.op(kind, x, **dict(zip(defaults, values)))


def _standard(op_type: str, node: OnnxNode) -> LogicalTensor:
    """ONNX's own op of this name, on the node's first three inputs."""
    plain = copy(node)
    plain.inputs = node.inputs[:3]
    result = layers.RULES[op_type](plain)
    assert isinstance(result, LogicalTensor)
    return result


def _fused_conv(node: OnnxNode) -> LogicalTensor:
    result = _standard("Conv", node)
    residual = node.input(3)
    if residual:
        result = node.op("Add", result, residual)
    return _activated(node, result, lambda defaults: node.get("activation_params", tuple, ()))


def _fused_gemm(node: OnnxNode) -> LogicalTensor:
    def parameters(defaults: dict[str, float]) -> list[float]:
        return [node.get(f"activation_{name}", float, default) for name, default in defaults.items()]

    return _activated(node, _standard("Gemm", node), parameters)


def _fused_matmul(node: OnnxNode) -> LogicalTensor:
    a, b = (
        node.op("RowsBehindBatch", node.input(number)) if node.get(f"transBatch{side}", int, 0) else node.input(number)
        for number, side in enumerate("AB")
    )
    flags = {"transpose_a": node.get("transA", int, 0) != 0, "transpose_b": node.get("transB", int, 0) != 0}
    product = node.op("MatMul", a, b, **flags)
    alpha = node.get("alpha", float, 1.0)
    return product if alpha == 1 else node.op("Linear", product, alpha=alpha)


RULES: dict[str, Rule] = {
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "TransposeMatMul": _fused_matmul,
}
