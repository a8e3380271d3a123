"""The rules for layer norms that ONNX Runtime has fused with a residual, or with BERT's embeddings."""

from functools import partial

import numpy as np

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.logical_tensor import LogicalTensor

_EPSILON = 1e-12
_INT32 = 6
"""ONNX's number for int32."""


def _layer_norm(node: OnnxNode, x: LogicalTensor, *parameters: LogicalTensor | None) -> LogicalTensor:
    return node.op("LayerNorm", x, *parameters, epsilon=node.get("epsilon", float, _EPSILON), keep_stats=False)


def _skip_layer_norm(node: OnnxNode, centred: bool) -> list[LogicalTensor]:
    """The outputs are the result, the mean, the inverse deviation and the sum that was normalised."""
    x, skip, scale = map(node.input, range(3))
    shift, bias = (node.input(3), node.input(4)) if centred else (None, node.input(3))
    total = node.op("Add", node.op("Add", x, bias) if bias else x, skip)
    epsilon = node.get("epsilon", float, _EPSILON)
    result = _layer_norm(node, total, scale, shift) if centred else node.op("RMSNorm", total, scale, epsilon=epsilon)
    if not any(node.output_names[1:3]):
        return [result, node.draft.tensor(), node.draft.tensor(), total]
    average = partial(node.op, "ReduceMean", axes=[-1], keep_dims=True)
    mean = average(total) if centred else node.op("Linear", average(total), alpha=0.0)
    variance = average(node.op("SquaredDifference", total, mean))
    return [result, mean, node.op("Pow", node.op("Linear", variance, beta=epsilon), beta=-0.5), total]


def _embed_layer_norm(node: OnnxNode) -> list[LogicalTensor]:
    """The outputs are the result, the length of each sequence, and the sum of the embeddings."""
    words, segments, word_table, position_table, segment_table, scale, shift, mask, positions = map(
        node.input, range(9)
    )
    if positions is None:
        tokens = node.op("Gather", node.op("Shape", words), node.constant(1, np.int64))
        positions = node.op("Range", node.constant(0, np.int64), tokens, node.constant(1, np.int64))
    total = node.op("Add", node.op("Gather", word_table, words), node.op("Gather", position_table, positions))
    if segment_table:
        total = node.op("Add", total, node.op("Gather", segment_table, segments))
    result = _layer_norm(node, total, scale, shift)
    if mask:
        is_token = node.op("Equal", mask, node.constant(1, np.int32))
        lengths = node.op("ReduceSum", node.op("TypeCast", is_token, output_type=np.dtype(np.int32)), axes=[1])
    else:
        lengths = node.op("Expand", node.constant(0, np.int32), node.op("Shape", words, end=1))
    for tensor, clue in ((result, word_table), (total, word_table), (lengths, _INT32)):
        node.draft.types.state(tensor, clue or 0)
    return [result, lengths, total]


def simplified_layer_norm(node: OnnxNode) -> LogicalTensor:
    attributes = {"begin_norm_axis": node.get("axis", int, -1), "epsilon": node.get("epsilon", float, 1e-5)}
    result = node.op("RMSNorm", *node.inputs, **attributes)
    node.draft.types.state(result, node.input(1) or 0)
    return result


RULES: dict[str, Rule] = {
    "EmbedLayerNormalization": _embed_layer_norm,
    "SkipLayerNormalization": partial(_skip_layer_norm, centred=True),
    "SkipSimplifiedLayerNormalization": partial(_skip_layer_norm, centred=False),
}
