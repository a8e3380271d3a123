"""The rules for ONNX's quantised ops. Each is written as DequantizeLinear, a float op and QuantizeLinear."""

from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules import layers
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.frontends.onnx.tensors import PACKED_TYPES, element_type
from tilewright.jit import FLOAT32, FLOAT64, INT32
from tilewright.logical_tensor import LogicalTensor

Given = LogicalTensor | None


def check_scale(node: OnnxNode, name: str, scale: Given, *, may_be_negative: bool = True) -> None:
    """Refuse a constant scale that is invalid. A scale of 0 is valid: quantisers give it to a tensor of zeros."""
    if scale is None:
        raise InvalidArgumentError(f"{name} is missing.")
    values = node.draft.constants.get(scale.id, np.ones(()))
    if values.dtype.kind != "f":
        raise InvalidArgumentError(f"{name} is {values.dtype}, but a scale must be a float.")
    is_bad = ~np.isfinite(values)
    rule = "finite"
    if not may_be_negative:
        is_bad = is_bad | (values < 0)
        rule = "finite and not negative"
    if is_bad.any():
        raise InvalidArgumentError(f"{name} holds {values[is_bad][0]}, but a scale must be {rule}.")


def dequantised_activation(node: OnnxNode, name: str, x: Given, scale: Given, zero: Given, **how: Any) -> LogicalTensor:
    """The input `name` of a QLinear op. Unless `how` gives an axis, one scale and zero point serve all of it."""
    check_scale(node, f"{name}_scale", scale, may_be_negative=False)
    return node.op("DequantizeLinear", x, scale, zero, **(how or {"qtype": "per_tensor"}))


def dequantised_weights(node: OnnxNode, name: str, x: Given, scale: Given, zero: Given, axis: int) -> LogicalTensor:
    check_scale(node, f"{name}_scale", scale)
    return node.op("DequantizeLinear", x, scale, zero, axis=axis)


def quantised_result(
    node: OnnxNode, y: Given, scale: Given, zero: Given, like: Given = None, **how: Any
) -> LogicalTensor:
    """The result of a QLinear op. Without a zero point, it has the type of `like`."""
    check_scale(node, "y_scale", scale, may_be_negative=False)
    zero = zero or node.op("CastLike", node.constant(0), like)
    return node.op("QuantizeLinear", y, scale, zero, **(how or {"qtype": "per_tensor"}))


def dequantised_bias(node: OnnxNode, bias: Given, x_scale: Given, weights_scale: Given) -> Given:
    """An int32 bias as floats. Its scale is the product of the input's and the weights' scales."""
    if bias is None:
        return None
    steps = node.op("DequantizeLinear", bias, node.constant(1, FLOAT32))
    return node.op("Multiply", steps, node.op("Multiply", x_scale, weights_scale))


def quantise_dynamically(node: OnnxNode, x: Given) -> list[LogicalTensor]:
    """The uint8 levels, the scale and the zero point that cover the range of `x`, and 0. NaN gets the level 0."""
    zero, one, levels = (node.constant(number, FLOAT32) for number in (0, 1, 255))
    below, above = node.op_with_outputs("ValueRange", [x], 2)
    span = node.op("Add", above, below)
    scale = node.op("Select", node.op("Equal", span, zero), one, node.op("Divide", span, levels))
    zero_point = node.op("QuantizeLinear", below, scale)
    return [node.op("QuantizeLinear", x, scale, zero_point), scale, zero_point]


def _quantiser(node: OnnxNode, kind: str, output_type: np.dtype | None) -> LogicalTensor:
    x = node.input(0)
    axis = node.get("axis", int, 1)
    parameters = node.inputs[1:]
    if block_size := node.get("block_size", int, 0):
        parameters = [y and node.op("RepeatBlocks", y, x, axis=axis, block_size=block_size) for y in parameters]
    stated = {} if output_type is None else {"output_type": output_type}
    return node.op(kind, x, *parameters, axis=axis, **stated)


def _quantize_linear(node: OnnxNode) -> LogicalTensor:
    check_scale(node, "y_scale", node.input(1))
    node.draft.types.refuse_tiny_float(node.input(2))
    stated = node.get("output_dtype", int, 0)
    packed = PACKED_TYPES.get(stated) if stated else node.draft.types.packed(node.input(2))
    if packed is None:
        return _quantiser(node, "QuantizeLinear", element_type(stated) if stated else None)
    levels = _quantiser(node, "QuantizeLinear", packed.dtype)
    return node.op("Clip", levels, *(node.constant(limit, packed.dtype) for limit in packed.limits))


def _dequantize_linear(node: OnnxNode) -> LogicalTensor:
    check_scale(node, "x_scale", node.input(1))
    stated = node.get("output_dtype", int, 0)
    output_type = element_type(stated) if stated else None
    x, scale, zero = map(node.input, range(3))
    if not node.draft.types.is_tiny_float(x):
        return _quantiser(node, "DequantizeLinear", output_type)
    if zero and node.draft.constants.get(zero.id, np.ones(())).any():
        raise InvalidArgumentError("its input is a float, so its zero point must be a constant 0.")
    # The input has been widened already. Dequantised ones are the scale of each of its elements.
    ones = node.op("Expand", node.constant(1, np.int8), node.op("Shape", x))
    result = node.op("Multiply", x, _quantiser(node.with_inputs(ones, scale), "DequantizeLinear", None))
    return result if output_type is None else node.op("TypeCast", result, output_type=output_type)


def _qlinear_conv(node: OnnxNode) -> LogicalTensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = map(node.input, range(9))
    floats = node.with_inputs(
        dequantised_activation(node, "x", x, x_scale, x_zero),
        dequantised_weights(node, "w", w, w_scale, w_zero, axis=0),
        dequantised_bias(node, bias, x_scale, w_scale),
    )
    return quantised_result(node, layers.conv(floats), y_scale, y_zero, like=x)


def _qlinear_matmul(node: OnnxNode) -> LogicalTensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = map(node.input, range(8))
    left = dequantised_activation(node, "a", a, a_scale, a_zero, axis=-2)
    right = dequantised_weights(node, "b", b, b_scale, b_zero, axis=-1)
    return quantised_result(node, node.op("MatMul", left, right), y_scale, y_zero, like=a, axis=-2)


def _centred(node: OnnxNode, levels: Given, zero: Given, **how: Any) -> LogicalTensor:
    """The levels less their zero point. Sums of these are exact in float64, even where no integer kernel applies."""
    # The zero point is how the passes learn the type of the levels.
    if zero is None and (number := node.draft.types.of(levels)):
        zero = node.constant(0, element_type(number))
    return node.op("DequantizeLinear", levels, node.constant(1, FLOAT32), zero, output_type=FLOAT64, **how)


def _conv_integer(node: OnnxNode) -> LogicalTensor:
    x, w, x_zero, w_zero = map(node.input, range(4))
    floats = node.with_inputs(_centred(node, x, x_zero, qtype="per_tensor"), _centred(node, w, w_zero, axis=0))
    return node.op("TypeCast", layers.conv(floats), output_type=INT32)


def _matmul_integer(node: OnnxNode) -> LogicalTensor:
    a, b, a_zero, b_zero = map(node.input, range(4))
    sums = node.op("MatMul", _centred(node, a, a_zero, axis=-2), _centred(node, b, b_zero, axis=-1))
    return node.op("TypeCast", sums, output_type=INT32)


RULES: dict[str, Rule] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": lambda node: quantise_dynamically(node, node.input(0)),
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize_linear,
}
