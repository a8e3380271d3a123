"""The rules for convolutions, pools, products and normalisations."""

from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.node import Node
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.logical_tensor import LogicalTensor


def _window(node: Node) -> dict[str, Any]:
    auto_pad, pads = node.get("auto_pad", str, "NOTSET"), node.get("pads", tuple, ())
    if len(pads) % 2:
        raise InvalidArgumentError(f"pads is {pads}, but must have a beginning and an end for each axis.")
    # Some exporters write an empty list for the default.
    return {
        "strides": node.get("strides", tuple, ()) or None,
        "dilations": node.get("dilations", tuple, ()) or None,
        "pads_begin": pads[: len(pads) // 2] or None,
        "pads_end": pads[len(pads) // 2 :] or None,
        "auto_pad": "none" if auto_pad in ("NOTSET", "") else auto_pad,
        "data_format": "NCX",
    }


def _conv(node: Node) -> LogicalTensor:
    stated, tensor = node.get("kernel_shape", tuple, ()), node.input(1)
    weights = node.draft.constants.get(tensor.id) if tensor else None
    if stated and weights is not None and stated != weights.shape[2:]:
        raise InvalidArgumentError(f"kernel_shape is {stated}, but the weights have shape {weights.shape}.")
    return node.op("Convolution", *node.inputs, groups=node.get("group", int, 1), weights_format="OIX", **_window(node))


def _pool(node: Node, kind: str, **attributes: Any) -> LogicalTensor:
    kernel, rounding = node.get("kernel_shape", tuple), "ceil" if node.get("ceil_mode", int, 0) else "floor"
    return node.op(kind, *node.inputs, kernel=kernel, rounding_type=rounding, **_window(node), **attributes)


def _batch_norm(node: Node) -> LogicalTensor:
    if node.get("training_mode", int, 0) or any(node.output_names[1:]):
        raise UnsupportedError("training mode is not supported.")
    if not node.get("spatial", int, 1):
        raise UnsupportedError("spatial=0 is not supported.")
    return node.op("BatchNormInference", *node.inputs, epsilon=node.get("epsilon", float, 1e-5), data_format="NCX")


def _gemm(node: Node) -> LogicalTensor:
    def scaled(x: LogicalTensor, factor: float) -> LogicalTensor:
        return x if factor == 1 else node.op("Linear", x, alpha=factor)

    flags = {"transpose_a": node.get("transA", int, 0) != 0, "transpose_b": node.get("transB", int, 0) != 0}
    alpha, beta, bias = node.get("alpha", float, 1.0), node.get("beta", float, 1.0), node.input(2)
    bias = scaled(bias, beta) if bias and beta else None
    if alpha == 1:
        return node.op("MatMul", node.input(0), node.input(1), bias, **flags)
    product = scaled(node.op("MatMul", node.input(0), node.input(1), **flags), alpha)
    return node.op("Add", product, bias) if bias else product


def _softmax(node: Node) -> LogicalTensor:
    is_old = node.opset < 13
    return node.op("SoftMax", *node.inputs, axis=node.get("axis", int, 1 if is_old else -1), flatten=is_old)


def _dropout(node: Node) -> LogicalTensor:
    training = node.input(2)
    if training is not None and np.any(node.draft.constants.get(training.id, True)):
        raise UnsupportedError("training mode is not supported.")
    return node.op("Identity", node.input(0))


RULES: dict[str, Rule] = {
    "AveragePool": lambda node: _pool(node, "AvgPool", exclude_pad=not node.get("count_include_pad", int, 0)),
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GlobalAveragePool": same_as("GlobalAvgPool"),
    "MatMul": same_as("MatMul"),
    "MaxPool": lambda node: _pool(node, "MaxPool"),
    "Softmax": _softmax,
}
