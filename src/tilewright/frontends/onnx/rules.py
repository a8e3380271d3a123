"""How each ONNX op is written in our ops."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.node import Node
from tilewright.logical_tensor import LogicalTensor

Rule = Callable[[Node], LogicalTensor | list[LogicalTensor]]
"""It returns the node's outputs. Any that it leaves out must not be used."""


def same_as(kind: str, **defaults: Any) -> Rule:
    """One op with the same inputs, and with attributes of the same names."""

    def translate(node: Node) -> LogicalTensor:
        attributes = {name: node.get(name, type(default), default) for name, default in defaults.items()}
        return node.op(kind, *node.inputs, **attributes)

    return translate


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


def _reduce(node: Node, kind: str) -> LogicalTensor:
    keep_dims, all_if_empty = node.get("keepdims", int, 1) != 0, not node.get("noop_with_empty_axes", int, 0)
    return node.op(kind, node.input(0), node.list_input(1, "axes"), keep_dims=keep_dims, all_if_empty=all_if_empty)


def _dropout(node: Node) -> LogicalTensor:
    training = node.input(2)
    if training is not None and np.any(node.draft.constants.get(training.id, True)):
        raise UnsupportedError("training mode is not supported.")
    return node.op("Identity", node.input(0))


def _constant(node: Node) -> LogicalTensor:
    for name, kind, dtype in (
        ("value", np.ndarray, None),
        ("value_float", float, np.float32),
        ("value_floats", tuple, np.float32),
        ("value_int", int, np.int64),
        ("value_ints", tuple, np.int64),
    ):
        if node.has(name):
            return node.constant(node.get(name, kind), dtype)
    raise UnsupportedError("only dense numbers are supported as its value.")


def _sum(node: Node) -> LogicalTensor:
    if (first := node.input(0)) is None:
        raise InvalidArgumentError("it has no inputs, or its first is missing.")
    return reduce(lambda total, x: node.op("Add", total, x), node.inputs[1:], first)


RULES: dict[str, Rule] = {
    "Add": same_as("Add"),
    "AveragePool": lambda node: _pool(node, "AvgPool", exclude_pad=not node.get("count_include_pad", int, 0)),
    "BatchNormalization": _batch_norm,
    "Concat": lambda node: node.op("Concat", *node.inputs, axis=node.get("axis", int)),
    "Constant": _constant,
    "Conv": _conv,
    "Dropout": _dropout,
    "Flatten": same_as("Flatten", axis=1),
    "Gather": same_as("Gather", axis=0),
    "Gemm": _gemm,
    "GlobalAveragePool": same_as("GlobalAvgPool"),
    "Identity": same_as("Identity"),
    "MatMul": same_as("MatMul"),
    "MaxPool": lambda node: _pool(node, "MaxPool"),
    "Mul": same_as("Multiply"),
    "ReduceMean": lambda node: _reduce(node, "ReduceMean"),
    "Relu": same_as("ReLU"),
    "Reshape": lambda node: node.op("Reshape", *node.inputs, special_zero=not node.get("allowzero", int, 0)),
    "Shape": lambda node: node.op(
        "Shape", *node.inputs, start=node.get("start", int, 0), end=node.get("end", int, None)
    ),
    "Softmax": _softmax,
    "Squeeze": lambda node: node.op("Squeeze", node.input(0), node.list_input(1, "axes")),
    "Sum": _sum,
    "Unsqueeze": lambda node: node.op("Unsqueeze", node.input(0), node.list_input(1, "axes")),
}
