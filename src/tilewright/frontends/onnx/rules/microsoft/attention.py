"""The rules for Attention and MultiHeadAttention. They emit plain ops, which the compiler fuses again."""

from typing import NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.microsoft.heads import (
    Heads,
    first_tokens,
    mixed,
    positions,
    scaled_scores,
)
from tilewright.frontends.onnx.rules.quantisation import Given
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.jit import INT32
from tilewright.logical_tensor import LogicalTensor

# The slowest pair of channels turns by about one over this for each token, as in GPT-NeoX.
_ROTARY_BASE = 10000


class _Past(NamedTuple):
    """The keys and values of earlier steps."""

    keys: Given
    values: Given
    used: Given
    """How many places are in use, if the cache is static. Otherwise all are, and the cache grows."""
    beams: Given = None
    """[item, beam, place]: the beam whose cache holds each of a beam's tokens."""

    def following(self, node: OnnxNode, count: LogicalTensor) -> LogicalTensor:
        """The positions of the next `count` tokens, as int32."""
        if self.keys and self.used:
            used = node.op("StaticReshape", self.used, shape=(1,), special_zero=False)
            return node.op("Add", positions(node, node.integer(0), count), used)
        start = node.size(self.keys, 2) if self.keys else node.integer(0)
        return positions(node, start, node.op("Add", start, count))


def _attention(node: OnnxNode) -> list[LogicalTensor]:
    """Attention, where one product makes the queries, keys and values. `past` and `present` stack keys on values."""
    x, weights, bias, mask, stacked_past, score_bias, used = map(node.input, range(7))
    widths = node.constant(node.get("qkv_hidden_sizes", tuple), np.int64) if node.has("qkv_hidden_sizes") else None
    parts = node.op_with_outputs("Split", [node.op("MatMul", x, weights, bias), widths], 3, axis=-1, parts=3)
    heads = _split_heads(node, parts)
    past_keys, past_values = (stacked_past and node.op("Gather", stacked_past, node.integer(part)) for part in range(2))
    is_static = node.get("past_present_share_buffer", int, 0)
    past = _Past(past_keys, past_values, used if is_static else None)
    if node.get("do_rotary", int, 0):
        heads = _rotated(node, heads, past)
    if is_static and stacked_past and not used:
        raise InvalidArgumentError("past_present_share_buffer needs the input past_sequence_length.")
    result, *present, _ = _attend(node, heads, past, mask, score_bias)
    if not any(node.output_names[1:]):
        return [result]
    return [result, node.op("Concat", *(node.unsqueezed(part, 0) for part in present), axis=0)]


def _multi_head_attention(node: OnnxNode) -> list[LogicalTensor]:
    queries, keys, values, bias, mask, score_bias, *past = map(node.input, range(10))
    if keys is None:
        parts = _unpacked(node, queries, 3)
    else:
        parts = [queries, keys, values] if values else [queries, *_unpacked(node, keys, 2)]
    if bias:
        parts = [node.op("Add", x, node.op("ProjectionBias", bias, x, part=part)) for part, x in enumerate(parts)]
    return _attend(node, _split_heads(node, parts), _Past(*past), mask, score_bias)


def _unpacked(node: OnnxNode, packed: Given, count: int) -> list[Given]:
    """The parts of [batch, token, head, part, depth], each as [batch, token, heads * depth]."""
    parts = node.op_with_outputs("Split", [packed, node.integer([1] * count)], count, axis=3, parts=count)
    return [node.op("StaticReshape", part, shape=(0, 0, -1), special_zero=True) for part in parts]


def _split_heads(node: OnnxNode, parts: list[LogicalTensor] | list[Given]) -> Heads:
    return Heads(*(node.op("SplitHeads", part, heads=node.get("num_heads", int)) for part in parts))


def _rotated(node: OnnxNode, heads: Heads, past: _Past) -> Heads:
    """The heads with a rotary embedding of their queries and keys."""
    rotated = node.get("rotary_embedding_dim", int, 0)
    channels = node.integer(rotated) if rotated else node.size(heads.queries, 3)
    tokens = past.following(node, node.size(heads.queries, 2))
    pairs = node.op("Range", node.integer(0), channels, node.integer(2))
    tokens, pairs, channels = (node.op("CastLike", x, heads.queries) for x in (tokens, pairs, channels))
    periods = node.op("Power", node.constant(_ROTARY_BASE, np.float32), node.op("Divide", pairs, channels))
    angles = node.op("Divide", node.unsqueezed(tokens, 1), periods)
    tables = (node.op("Cos", angles), node.op("Sin", angles))
    queries, keys = (node.op("Rotate", x, *tables, rotated=rotated) for x in heads[:2])
    return Heads(queries, keys, heads.values)


def _with_past(node: OnnxNode, heads: Heads, past: _Past) -> tuple[list[LogicalTensor], list[LogicalTensor]]:
    """The keys and values that the queries meet, and the two caches that the node gives back."""
    if (past.keys is None) != (past.values is None):
        raise InvalidArgumentError("it needs both past_key and past_value, or neither.")
    if past.keys is None or past.values is None:
        return [heads.keys, heads.values], [heads.keys, heads.values]
    pairs = ((past.keys, heads.keys), (past.values, heads.values))
    if past.used is None:
        present = [node.op("Concat", cache, new, axis=2) for cache, new in pairs]
        return present, present
    # One tensor sets the shapes of both, and no cast leads to it, so that the attention lies in one unit.
    used = node.op("StaticReshape", past.used, shape=(1,), special_zero=False)
    starts = node.op("Expand", used, node.op("Shape", heads.keys, end=1))
    present = [node.op("TensorScatter", cache, new, starts, axis=2) for cache, new in pairs]
    if past.beams is None:
        stop = node.op("Add", used, node.op("TypeCast", node.size(heads.keys, 2), output_type=INT32))
        return [first_tokens(node, cache, stop) for cache in present], present
    return [
        node.op("Concat", _of_each_beam(node, cache, past.beams, used), new, axis=2) for cache, new in pairs
    ], present


def _of_each_beam(node: OnnxNode, cache: LogicalTensor, beams: LogicalTensor, count: LogicalTensor) -> LogicalTensor:
    """The first `count` tokens of each beam, from the rows of the cache that `beams` names."""
    first_rows = node.op("Range", node.integer(0), node.size(cache, 0), node.size(beams, 1))
    sources = node.op("CastLike", first_tokens(node, beams, count), first_rows)
    rows = node.op("Flatten", node.op("Add", sources, node.unsqueezed(first_rows, 1, 2)), axis=2)
    used = first_tokens(node, cache, count)
    return node.op("GatherElements", used, node.op("Expand", node.unsqueezed(rows, 1, 3), node.op("Shape", used)))


def _attend(node: OnnxNode, heads: Heads, past: _Past, mask: Given, score_bias: Given) -> list[LogicalTensor]:
    """The result, the new caches of keys and of values, and the scores that the softmax took."""
    queries = heads.queries
    (keys, values), present = _with_past(node, heads, past)
    scores = scaled_scores(node, queries, keys)
    if score_bias:
        scores = node.op("Add", scores, score_bias)
    key_positions = positions(node, node.integer(0), node.size(keys, 2))
    if mask:
        filler, zero = (node.constant(x, np.float32) for x in (node.get("mask_filter_value", float, -10000.0), 0))
        hidden = node.op("HiddenKeys", mask, key_positions, queries)
        scores = node.op("Add", scores, node.op("Select", hidden, filler, zero))
    if node.get("unidirectional", int, 0):
        column = node.unsqueezed(_last_keys_seen(node, queries, past), 1)
        lowest = node.constant(np.finfo(np.float32).min, np.float32)
        scores = node.op("Select", node.op("Greater", key_positions, column), lowest, scores)
    return [mixed(node, node.op("SoftMax", scores, axis=-1), values), *present, scores]


def _last_keys_seen(node: OnnxNode, queries: LogicalTensor, past: _Past) -> LogicalTensor:
    """The last key that each query sees: the one at its own position. In ONNX Runtime the last query sees all keys."""
    all_but_last = past.following(node, node.op("Subtract", node.size(queries, 2), node.integer(1)))
    return node.op("Concat", all_but_last, node.constant([np.iinfo(np.int32).max], np.int32), axis=0)


RULES: dict[str, Rule] = {"Attention": _attention, "MultiHeadAttention": _multi_head_attention}
