"""The rules for convolutions, pools, products and dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.logical_tensor import LogicalTensor
from tilewright.ops.movement.shapes import refuse_training


def data_format(node: OnnxNode) -> str:
    """The node's data format. Only ops of the domain com.microsoft have the attribute `channels_last`."""
    return "NXC" if node.get("channels_last", int, 0) else "NCX"


def _window(node: OnnxNode) -> dict[str, Any]:
    auto_pad = node.get("auto_pad", str, "NOTSET")
    pads = node.get("pads", tuple, ())
    if len(pads) % 2:
        raise InvalidArgumentError(f"pads is {pads}, but must have a beginning and an end for each axis.")
    # Some exporters write an empty list for the default.
    return {
        "strides": node.get("strides", tuple, ()) or None,
        "dilations": node.get("dilations", tuple, ()) or None,
        "pads_begin": pads[: len(pads) // 2] or None,
        "pads_end": pads[len(pads) // 2 :] or None,
        "auto_pad": "none" if auto_pad in ("NOTSET", "") else auto_pad,
        "data_format": data_format(node),
    }


def _convolution(node: OnnxNode, kind: str, **attributes: Any) -> LogicalTensor:
    stated = node.get("kernel_shape", tuple, ())
    tensor = node.input(1)
    weights = node.draft.constants.get(tensor.id) if tensor else None
    if stated and weights is not None and stated != weights.shape[2:]:
        raise InvalidArgumentError(f"kernel_shape is {stated}, but the weights have shape {weights.shape}.")
    return node.op(kind, *node.inputs, groups=node.get("group", int, 1), **_window(node), **attributes)


def conv(node: OnnxNode) -> LogicalTensor:
    return _convolution(node, "Convolution", weights_format="OIX")


def _conv_transpose(node: OnnxNode) -> LogicalTensor:
    sizes = {name: node.get(name, tuple, ()) or None for name in ("output_padding", "output_shape")}
    rank = len(node.get("kernel_shape", tuple, ()) or node.get("strides", tuple, ()))
    # Some exporters give the batch and the channels too.
    if rank and sizes["output_shape"] and len(sizes["output_shape"]) == rank + 2:
        sizes["output_shape"] = sizes["output_shape"][2:]
    return _convolution(node, "ConvTranspose", weights_format="IOX", **sizes)


def _pool(node: OnnxNode, kind: str, *inputs: LogicalTensor | None, **attributes: Any) -> LogicalTensor:
    kernel = node.get("kernel_shape", tuple)
    rounding = "ceil" if node.get("ceil_mode", int, 0) else "floor"
    return node.op(kind, *inputs, kernel=kernel, rounding_type=rounding, **_window(node), **attributes)


def average_pool(node: OnnxNode) -> LogicalTensor:
    exclude_pad = not node.get("count_include_pad", int, 0)
    # Without ceil_mode, only a window larger than its input overhangs. ONNX Runtime's divisor for it changes at 19.
    counts_overhang = node.opset < 19 and not node.get("ceil_mode", int, 0)
    return _pool(node, "AvgPool", *node.inputs, exclude_pad=exclude_pad, counts_overhang=counts_overhang)


def _max_pool(node: OnnxNode) -> list[LogicalTensor]:
    results = [_pool(node, "MaxPool", *node.inputs)]
    if any(node.output_names[1:]):
        results.append(_pool(node, "MaxPoolIndices", *node.inputs, column_major=node.get("storage_order", int, 0)))
    return results


def _lp_pool(node: OnnxNode, sums: Callable[[LogicalTensor], LogicalTensor]) -> LogicalTensor:
    if (order := node.get("p", int, 2)) < 1:
        raise InvalidArgumentError(f"p is {order}, but must be at least 1.")
    return node.op("Pow", sums(node.op("Pow", node.op("Abs", *node.inputs), beta=order)), beta=1 / order)


def _max_unpool(node: OnnxNode) -> LogicalTensor:
    window = {name: value for name, value in _window(node).items() if name.startswith(("strides", "pads"))}
    return node.op("MaxUnpool", *node.inputs, kernel=node.get("kernel_shape", tuple), **window)


def _gemm(node: OnnxNode) -> LogicalTensor:
    def scaled(x: LogicalTensor, factor: float) -> LogicalTensor:
        return x if factor == 1 else node.op("Linear", x, alpha=factor)

    flags = {"transpose_a": node.get("transA", int, 0) != 0, "transpose_b": node.get("transB", int, 0) != 0}
    alpha = node.get("alpha", float, 1.0)
    beta = node.get("beta", float, 1.0)
    bias = node.input(2)
    bias = scaled(bias, beta) if bias and beta else None
    if alpha == 1:
        return node.op("MatMul", node.input(0), node.input(1), bias, **flags)
    product = scaled(node.op("MatMul", node.input(0), node.input(1), **flags), alpha)
    return node.op("Add", product, bias) if bias else product


def _dropout(node: OnnxNode) -> list[LogicalTensor]:
    x = node.input(0)
    training = node.input(2)
    if training is not None:
        refuse_training(node.draft.constants.get(training.id, True))
    if node.is_overridable(training):
        x = node.op("Dropout", x, training)
    if not any(node.output_names[1:]):
        return [node.op("Identity", x)]
    ones = node.op("OnesLike", x)
    return [node.op("Identity", x), ones if node.opset < 10 else node.op("TypeCast", ones, output_type=np.dtype(bool))]


RULES: dict[str, Rule] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "Det": same_as("Det"),
    "Dropout": _dropout,
    "Einsum": lambda node: node.op("Einsum", *node.inputs, equation=node.get("equation", str)),
    "Gemm": _gemm,
    "GlobalAveragePool": same_as("GlobalAvgPool"),
    "GlobalLpPool": lambda node: _lp_pool(node, partial(node.op, "GlobalSumPool")),
    "GlobalMaxPool": same_as("GlobalMaxPool"),
    "LpPool": lambda node: _lp_pool(node, partial(_pool, node, "SumPool")),
    "MatMul": same_as("MatMul"),
    "MaxPool": _max_pool,
    "MaxRoiPool": same_as("MaxRoiPool", pooled_shape=(), spatial_scale=1.0),
    "MaxUnpool": _max_unpool,
}
