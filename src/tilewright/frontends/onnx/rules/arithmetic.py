"""The rules for elementwise ops and casts."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tilewright.dtypes import computed_type
from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.frontends.onnx.tensors import element_type
from tilewright.logical_tensor import LogicalTensor

_SAME_NAME = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Cos Cosh Equal
    Erf Exp Expm1 Floor Greater HardSwish IsNaN Less Log Log1p Mish Not Or Reciprocal Round Sigmoid Sign Sin Sinh
    Softsign Sqrt Tan Tanh Xor
""".split()
_RENAMED = {
    "Div": "Divide",
    "GreaterOrEqual": "GreaterEqual",
    "LessOrEqual": "LessEqual",
    "Mul": "Multiply",
    "Neg": "Negate",
    "Pow": "Power",
    "Relu": "ReLU",
    "Softplus": "SoftPlus",
    "Sub": "Subtract",
    "Where": "Select",
}


def _variadic(kind: str, node: OnnxNode) -> LogicalTensor:
    if (first := node.input(0)) is None:
        raise InvalidArgumentError("it has no inputs, or its first is missing.")
    return reduce(lambda total, x: node.op(kind, total, x), node.inputs[1:], first)


def _choice(node: OnnxNode, name: str, options: dict[str, str] | dict[int, str], *default: str | int) -> str:
    value = node.get(name, type(next(iter(options))), *default)
    if value not in options:
        raise InvalidArgumentError(f"{name} is {value!r}, but must be one of {', '.join(map(str, options))}.")
    return options[value]


def _cast(node: OnnxNode, inputs: Sequence[LogicalTensor | None], dtype: np.dtype) -> LogicalTensor:
    # A 16-bit tensor is held with more bits than its type has. A cast to that same type must not round them away.
    half = node.draft.types.half(node.input(0))
    if half is not None and half == dtype:
        return node.op("Identity", *inputs)
    return node.op("TypeCast", *inputs, output_type=dtype)


def _bit_cast(node: OnnxNode) -> LogicalTensor:
    node.draft.types.refuse_tiny_float(node.input(0))
    dtype = element_type(node.get("to", int))
    half = node.draft.types.half(node.input(0))
    if half is None and computed_type(dtype) == dtype:
        return node.op("BitCast", *node.inputs, output_type=dtype)
    return node.op("HalfBitCast", *node.inputs, input_type=half, output_type=dtype)


def _cast_like(node: OnnxNode) -> LogicalTensor:
    node.draft.types.refuse_tiny_float(node.input(1))
    half = node.draft.types.half(node.input(1))
    return node.op("CastLike", *node.inputs) if half is None else _cast(node, node.inputs[:1], half)


def _clip(node: OnnxNode) -> LogicalTensor:
    x, low, high = map(node.input, range(3))
    if node.opset < 11:
        return node.op("Clamp", x, min=node.get("min", float, -math.inf), max=node.get("max", float, math.inf))
    if low and high:
        return node.op("Clip", x, low, high)
    if low:
        return node.op("Maximum", x, low)
    return node.op("Minimum", x, high) if high else node.op("Identity", x)


def _gelu(node: OnnxNode) -> LogicalTensor:
    mode = _choice(node, "approximate", {"none": "gelu_erf", "tanh": "gelu_tanh"}, "none")
    return node.op("GELU", *node.inputs, mode=mode)


RULES: dict[str, Rule] = {
    **{name: same_as(name) for name in _SAME_NAME},
    **{name: same_as(kind) for name, kind in _RENAMED.items()},
    "BitCast": _bit_cast,
    "BitShift": lambda node: node.op(
        _choice(node, "direction", {"LEFT": "ShiftLeft", "RIGHT": "ShiftRight"}), *node.inputs
    ),
    "Cast": lambda node: _cast(node, node.inputs, element_type(node.get("to", int))),
    "CastLike": _cast_like,
    "Celu": same_as("Celu", alpha=1.0),
    "Clip": _clip,
    "Elu": same_as("Elu", alpha=1.0),
    "Gelu": _gelu,
    "HardSigmoid": same_as("HardSigmoid", alpha=0.2, beta=0.5),
    "IsInf": same_as("IsInf", detect_negative=1, detect_positive=1),
    "LeakyRelu": same_as("LeakyReLU", alpha=0.01),
    "Max": partial(_variadic, "Maximum"),
    "Mean": lambda node: node.op("Linear", _variadic("Add", node), alpha=1 / len(node.inputs)),
    "Min": partial(_variadic, "Minimum"),
    "Mod": lambda node: node.op(_choice(node, "fmod", {0: "Modulo", 1: "Remainder"}, 0), *node.inputs),
    "PRelu": lambda node: node.op("PReLU", *node.inputs, per_channel_broadcast=False),
    "Selu": same_as("Selu", alpha=1.6732631921768188, gamma=1.0507010221481323),
    "Shrink": same_as("Shrink", bias=0.0, lambd=0.5),
    "Sum": partial(_variadic, "Add"),
    "Swish": same_as("Swish", alpha=1.0),
    "ThresholdedRelu": same_as("ThresholdedReLU", alpha=1.0),
}
