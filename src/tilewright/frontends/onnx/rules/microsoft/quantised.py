"""The rules for the 8-bit ops. Each is written as DequantizeLinear, a float op and QuantizeLinear."""

from collections.abc import Callable
from functools import partial

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules import layers, quantisation, recurrent
from tilewright.frontends.onnx.rules.microsoft import attention, norms
from tilewright.frontends.onnx.rules.quantisation import (
    Given,
    dequantised_activation,
    dequantised_bias,
    dequantised_weights,
    quantise_dynamically,
    quantised_result,
)
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.jit import FLOAT32
from tilewright.logical_tensor import LogicalTensor

_ONNX_FLOAT32 = 1


def _unary(float_rule: Callable[[OnnxNode], LogicalTensor], node: OnnxNode) -> LogicalTensor:
    x, x_scale, x_zero, y_scale, y_zero = map(node.input, range(5))
    y = float_rule(node.with_inputs(dequantised_activation(node, "x", x, x_scale, x_zero)))
    return quantised_result(node, y, y_scale, y_zero, like=x_zero or x)


def _global_average_pool(node: OnnxNode) -> LogicalTensor:
    return node.op("GlobalAvgPool", *node.inputs, data_format=layers.data_format(node))


def _leaky_relu(node: OnnxNode) -> LogicalTensor:
    return node.op("LeakyReLU", *node.inputs, alpha=node.get("alpha", float, 0.01))


def _reduce_mean(node: OnnxNode) -> LogicalTensor:
    axes = node.get("axes", tuple, ())
    keep_dims = node.get("keepdims", int, 1) != 0
    return node.op("ReduceMean", *node.inputs, axes=axes, keep_dims=keep_dims, all_if_empty=True)


def _softmax(node: OnnxNode) -> LogicalTensor:
    return node.op("SoftMax", *node.inputs, axis=node.get("axis", int, -1), flatten=node.get("opset", int) < 13)


def _binary(kind: str, node: OnnxNode) -> LogicalTensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = map(node.input, range(8))
    left = dequantised_activation(node, "a", a, a_scale, a_zero)
    right = dequantised_activation(node, "b", b, b_scale, b_zero)
    return quantised_result(node, node.op(kind, left, right), y_scale, y_zero, like=a_zero or a)


def _where(node: OnnxNode) -> LogicalTensor:
    condition, a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = map(node.input, range(9))
    chosen = dequantised_activation(node, "x", a, a_scale, a_zero)
    otherwise = dequantised_activation(node, "y", b, b_scale, b_zero)
    return quantised_result(node, node.op("Select", condition, chosen, otherwise), y_scale, y_zero, like=a)


def _concat(node: OnnxNode) -> LogicalTensor:
    count = len(node.inputs)
    if count < 5 or (count - 2) % 3:
        raise InvalidArgumentError(f"it has {count} inputs, but takes 2, and then 3 for each part.")
    parts = [dequantised_activation(node, "x", *node.inputs[start : start + 3]) for start in range(2, count, 3)]
    y_scale, y_zero, first = node.inputs[:3]
    y = quantised_result(node, node.op("Concat", *parts, axis=node.get("axis", int)), y_scale, y_zero, like=first)
    node.draft.types.state(y, first or 0)
    return y


def _gemm(node: OnnxNode) -> LogicalTensor:
    """The rule for QGemm. `alpha` scales the bias too. Without y_scale, the result stays in floats."""
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = map(node.input, range(9))
    transpose_a = node.get("transA", int, 0) != 0
    transpose_b = node.get("transB", int, 0) != 0
    if (alpha := node.get("alpha", float, 1.0)) != 1:
        quantisation.check_scale(node, "b_scale", b_scale)
        b_scale = node.op("Multiply", b_scale, node.constant(alpha, FLOAT32))
    left = dequantised_activation(node, "a", a, a_scale, a_zero)
    right = dequantised_weights(node, "b", b, b_scale, b_zero, axis=0 if transpose_b else 1)
    bias = dequantised_bias(node, bias, a_scale, b_scale)
    y = node.op("MatMul", left, right, bias, transpose_a=transpose_a, transpose_b=transpose_b)
    if y_scale is None:
        node.draft.types.state(y, _ONNX_FLOAT32)
        return y
    return quantised_result(node, y, y_scale, y_zero, like=a)


def _matmul_integer_to_float(node: OnnxNode) -> LogicalTensor:
    """Both scales multiply the sums, so a vector of either has one number for each column of the result.

    The op's description applies a_scale to the columns of A. But ONNX Runtime's optimiser writes the two scales in
    whichever order it found them, and its kernel reads them so.
    """
    a, b, a_scale, b_scale, a_zero, b_zero, bias = map(node.input, range(7))
    quantisation.check_scale(node, "a_scale", a_scale)
    quantisation.check_scale(node, "b_scale", b_scale)
    one = node.constant(1, FLOAT32)
    left = node.op("DequantizeLinear", a, one, a_zero, axis=-1)
    right = node.op("DequantizeLinear", b, one, b_zero, axis=-1)
    scale = node.op("Multiply", a_scale, b_scale)
    y = node.op("Multiply", node.op("MatMul", left, right), scale)
    if bias is not None:
        y = node.op("Add", y, bias)
    node.draft.types.state(y, b_scale or 0)
    return y


def _dynamic_quantize_matmul(node: OnnxNode) -> LogicalTensor:
    a, b, b_scale, b_zero, bias = map(node.input, range(5))
    levels, a_scale, a_zero = quantise_dynamically(node, a)
    return _matmul_integer_to_float(node.with_inputs(levels, b, a_scale, b_scale, a_zero, b_zero, bias))


def _dynamic_quantize_lstm(node: OnnxNode) -> LogicalTensor | list[LogicalTensor]:
    """An LSTM of dequantised weights, which `join_quantised` lets multiply integers."""
    x, w, r, *others, w_scale, w_zero, r_scale, r_zero = map(node.input, range(12))
    weights = _lstm_weights(node, "W", w, w_scale, w_zero), _lstm_weights(node, "R", r, r_scale, r_zero)
    return recurrent.dynamic_lstm(node.with_inputs(x, *weights, *others))


def _lstm_weights(node: OnnxNode, name: str, levels: Given, scale: Given, zero: Given) -> LogicalTensor:
    """Float weights as [direction, gate, input], from [direction, input, gate]. Scales are by direction or by gate."""
    quantisation.check_scale(node, f"{name}_scale", scale)
    scale, zero = (x and node.op("StaticReshape", x, shape=(0, 1, -1), special_zero=True) for x in (scale, zero))
    return node.op("StaticTranspose", node.op("DequantizeLinear", levels, scale, zero), order=(0, 2, 1))


def _attention(node: OnnxNode) -> LogicalTensor | list[LogicalTensor]:
    """The rule for QAttention. Only the product that makes the queries, keys and values is quantised."""
    x, weights, bias, x_scale, w_scale, mask, x_zero, w_zero, past = map(node.input, range(9))
    left = dequantised_activation(node, "input", x, x_scale, x_zero)
    right = dequantised_weights(node, "weight", weights, w_scale, w_zero, axis=-1)
    results = attention.RULES["Attention"](node.with_inputs(left, right, bias, mask, past))
    for result in results if isinstance(results, list) else [results]:
        node.draft.types.state(result, x_scale or 0)
    return results


def _embed_layer_norm(node: OnnxNode) -> LogicalTensor | list[LogicalTensor]:
    """Three tables, a scale and a shift are quantised. Their scales follow the mask, and then their zero points."""
    words, segments, *rest = map(node.input, range(18))
    names = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")
    levels = rest[:5]
    mask = rest[5]
    scales = rest[6:11]
    zeros = rest[11:]
    floats = [
        x and dequantised_weights(node, name, x, scale, zero, axis=0)
        for name, x, scale, zero in zip(names, levels, scales, zeros)
    ]
    return norms.RULES["EmbedLayerNormalization"](node.with_inputs(words, segments, *floats, mask))


RULES: dict[str, Rule] = {
    **{name: quantisation.RULES[name] for name in ("DequantizeLinear", "QLinearConv", "QuantizeLinear")},
    "DynamicQuantizeLSTM": _dynamic_quantize_lstm,
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embed_layer_norm,
    "QGemm": _gemm,
    "QLinearAdd": partial(_binary, "Add"),
    "QLinearAveragePool": partial(_unary, layers.average_pool),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": partial(_unary, _global_average_pool),
    "QLinearLeakyRelu": partial(_unary, _leaky_relu),
    "QLinearMul": partial(_binary, "Multiply"),
    "QLinearReduceMean": partial(_unary, _reduce_mean),
    "QLinearSigmoid": partial(_unary, lambda node: node.op("Sigmoid", *node.inputs)),
    "QLinearSoftmax": partial(_unary, _softmax),
    "QLinearWhere": _where,
}
