"""The steps that ONNX Runtime's attention ops share. A tensor of heads is [batch, head, token, depth]."""

from typing import NamedTuple

import numpy as np

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.logical_tensor import LogicalTensor


class Heads(NamedTuple):
    """The three inputs of attention."""

    queries: LogicalTensor
    keys: LogicalTensor
    values: LogicalTensor


def scaled_scores(node: OnnxNode, queries: LogicalTensor, keys: LogicalTensor) -> LogicalTensor:
    if stated := node.get("scale", float, 0.0):
        scale = node.constant(stated, np.float32)
    else:
        depth = node.op("TypeCast", node.size(queries, 3), output_type=np.dtype(np.float32))
        scale = node.op("Reciprocal", node.op("Sqrt", depth))
    return node.op("Multiply", node.op("MatMul", queries, keys, transpose_b=True), scale)


def mixed(node: OnnxNode, weights: LogicalTensor, values: LogicalTensor) -> LogicalTensor:
    """The weighted values, as [batch, token, heads * depth]."""
    by_token = node.op("StaticTranspose", node.op("MatMul", weights, values), order=(0, 2, 1, 3))
    return node.op("StaticReshape", by_token, shape=(0, 0, -1), special_zero=True)


def positions(node: OnnxNode, start: LogicalTensor, stop: LogicalTensor) -> LogicalTensor:
    """The range from `start` to `stop`, as int32."""
    return node.op("TypeCast", node.op("Range", start, stop, node.integer(1)), output_type=np.dtype(np.int32))


def first_tokens(node: OnnxNode, x: LogicalTensor, count: LogicalTensor, axis: int = 2) -> LogicalTensor:
    """The start of `x`, for a `count` of shape [1]."""
    return node.op("Slice", x, node.integer([0]), count, node.integer([axis]))
