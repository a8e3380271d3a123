"""The rules for Attention and MultiHeadAttention. They emit plain ops, which the compiler fuses again."""

from typing import NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.logical_tensor import LogicalTensor

_ADVICE = "Use the model from before it was optimised."


class _Heads(NamedTuple):
    """The three inputs of attention, each as [batch, head, token, depth]."""

    queries: LogicalTensor
    keys: LogicalTensor
    values: LogicalTensor


def _attention(node: OnnxNode) -> list[LogicalTensor]:
    """Attention, where one product makes the queries, keys and values. `past` and `present` stack keys on values."""
    x, weights, bias, mask, past, score_bias = map(node.input, range(6))
    for name in ("do_rotary", "past_present_share_buffer"):
        if node.get(name, int, 0):
            raise UnsupportedError(f"{name} is not supported. {_ADVICE}")
    widths = node.constant(node.get("qkv_hidden_sizes", tuple), np.int64) if node.has("qkv_hidden_sizes") else None
    parts = node.op_with_outputs("Split", [node.op("MatMul", x, weights, bias), widths], 3, axis=-1, parts=3)
    past_keys, past_values = (past and node.op("Gather", past, _integer(node, part)) for part in range(2))
    heads = _with_past(node, _split_heads(node, parts), past_keys, past_values)
    result, _ = _attend(node, heads, mask, score_bias, past_keys)
    if not any(node.output_names[1:]):
        return [result]
    stacked = [node.op("Unsqueeze", part, node.constant([0], np.int64)) for part in (heads.keys, heads.values)]
    return [result, node.op("Concat", *stacked, axis=0)]


def _multi_head_attention(node: OnnxNode) -> list[LogicalTensor]:
    queries, keys, values, bias, mask, score_bias, past_keys, past_values = map(node.input, range(8))
    if queries is None or keys is None or values is None:
        raise UnsupportedError(f"its queries, keys and values are packed together, as only GPUs take them. {_ADVICE}")
    if any(node.inputs[8:]):
        raise UnsupportedError(f"a past that shares its memory with the present is not supported. {_ADVICE}")
    parts = [queries, keys, values]
    if bias:
        parts = [node.op("Add", x, node.op("ProjectionBias", bias, x, part=part)) for part, x in enumerate(parts)]
    heads = _with_past(node, _split_heads(node, parts), past_keys, past_values)
    result, scores = _attend(node, heads, mask, score_bias, past_keys)
    return [result, heads.keys, heads.values, scores]


def _split_heads(node: OnnxNode, parts: list[LogicalTensor]) -> _Heads:
    return _Heads(*(node.op("SplitHeads", part, heads=node.get("num_heads", int)) for part in parts))


def _with_past(node: OnnxNode, heads: _Heads, keys: LogicalTensor | None, values: LogicalTensor | None) -> _Heads:
    if (keys is None) != (values is None):
        raise InvalidArgumentError("it needs both past_key and past_value, or neither.")
    if keys is None:
        return heads
    return heads._replace(
        keys=node.op("Concat", keys, heads.keys, axis=2), values=node.op("Concat", values, heads.values, axis=2)
    )


def _attend(
    node: OnnxNode,
    heads: _Heads,
    mask: LogicalTensor | None,
    score_bias: LogicalTensor | None,
    past_keys: LogicalTensor | None,
) -> tuple[LogicalTensor, LogicalTensor]:
    """The result as [batch, token, heads * depth], and the scores that the softmax took."""
    queries, keys, values = heads
    scores = node.op("Multiply", node.op("MatMul", queries, keys, transpose_b=True), _scale(node, queries))
    if score_bias:
        scores = node.op("Add", scores, score_bias)
    key_positions = _positions(node, _integer(node, 0), _size(node, keys, 2))
    if mask:
        filler, zero = (node.constant(x, np.float32) for x in (node.get("mask_filter_value", float, -10000.0), 0))
        hidden = node.op("HiddenKeys", mask, key_positions, queries)
        scores = node.op("Add", scores, node.op("Select", hidden, filler, zero))
    if node.get("unidirectional", int, 0):
        column = node.op("Unsqueeze", _last_keys_seen(node, queries, past_keys), node.constant([1], np.int64))
        lowest = node.constant(np.finfo(np.float32).min, np.float32)
        scores = node.op("Select", node.op("Greater", key_positions, column), lowest, scores)
    mixed = node.op("MatMul", node.op("SoftMax", scores, axis=-1), values)
    by_token = node.op("StaticTranspose", mixed, order=(0, 2, 1, 3))
    return node.op("StaticReshape", by_token, shape=(0, 0, -1), special_zero=True), scores


def _last_keys_seen(node: OnnxNode, queries: LogicalTensor, past_keys: LogicalTensor | None) -> LogicalTensor:
    """The last key that each query sees: the one at its own position. In ONNX Runtime the last query sees all keys."""
    start = _size(node, past_keys, 2) if past_keys else _integer(node, 0)
    last = node.op("Add", start, node.op("Subtract", _size(node, queries, 2), _integer(node, 1)))
    return node.op("Concat", _positions(node, start, last), node.constant([np.iinfo(np.int32).max], np.int32), axis=0)


def _scale(node: OnnxNode, queries: LogicalTensor) -> LogicalTensor:
    if scale := node.get("scale", float, 0.0):
        return node.constant(scale, np.float32)
    depth = node.op("TypeCast", _size(node, queries, 3), output_type=np.dtype(np.float32))
    return node.op("Reciprocal", node.op("Sqrt", depth))


def _positions(node: OnnxNode, start: LogicalTensor, stop: LogicalTensor) -> LogicalTensor:
    return node.op("TypeCast", node.op("Range", start, stop, _integer(node, 1)), output_type=np.dtype(np.int32))


def _size(node: OnnxNode, x: LogicalTensor, axis: int) -> LogicalTensor:
    return node.op("Gather", node.op("Shape", x), _integer(node, axis))


def _integer(node: OnnxNode, number: int) -> LogicalTensor:
    return node.constant(number, np.int64)


RULES: dict[str, Rule] = {"Attention": _attention, "MultiHeadAttention": _multi_head_attention}
