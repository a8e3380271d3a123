"""The rules for GroupQueryAttention and RotaryEmbedding, which ONNX Runtime's builder of decoders writes."""

import math

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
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
from tilewright.jit import INT32, INT64
from tilewright.logical_tensor import LogicalTensor

# The values of `qk_output` that ask for the scores and for the weights.
_SCORES = 1
_WEIGHTS = 2


def _rotary_embedding(node: OnnxNode) -> LogicalTensor:
    x, given, cosines, sines = map(node.input, range(4))
    if (scale := node.get("scale", float, 1.0)) != 1:
        raise UnsupportedError(f"scale is {scale}, but only 1 is supported. Scale the tables of angles instead.")
    rotated = node.get("rotary_embedding_dim", int, 0)
    heads = node.get("num_heads", int, 0)
    places = node.op("TokenPositions", given, _token_numbers(node, x))
    tables = [node.op("Gather", table, places) for table in (cosines, sines)]
    interleaved = node.get("interleaved", int, 0) != 0
    # Unless only a part of each head turns, ONNX Runtime takes the size of a head from the tables.
    return node.op("Rotate", x, *tables, heads=heads if rotated else 0, rotated=rotated, interleaved=interleaved)


def _grouped_attention(node: OnnxNode) -> list[LogicalTensor]:
    """Each item of the batch has its own length. Its new tokens are the last, except in a prompt that is padded."""
    past_keys, past_values, last_places, total = map(node.input, range(3, 7))
    score_bias = node.input(10)
    _refuse_special_caches(node)
    heads = _normalised(node, _split_heads(node))
    # Every shape follows from this one tensor. If the data sets it, the attention then still lies in one unit.
    longest = node.op("StaticReshape", total, shape=(1,), special_zero=False)
    last_place = node.op(
        "StaticReshape", node.op("TypeCast", last_places, output_type=INT64), shape=(-1, 1), special_zero=False
    )
    query_places = node.op("Add", _first_place(node, last_place, heads.queries), _token_numbers(node, heads.queries))
    if node.get("do_rotary", int, 0):
        heads = _rotated(node, heads, _rotary_positions(node, heads.queries, query_places, longest))

    starts = node.op("Squeeze", _first_place(node, last_place, heads.keys), node.integer([1]))
    present = [
        node.op("AppendToCache", new, starts, last_place, longest, past)
        for new, past in ((heads.keys, past_keys), (heads.values, past_values))
    ]
    keys, values = (_for_each_query_head(node, first_tokens(node, cache, longest)) for cache in present)
    scores = scaled_scores(node, heads.queries, keys)
    if (cap := node.get("softcap", float, 0.0)) > 0:
        scores = node.op("Linear", node.op("Tanh", node.op("Linear", scores, alpha=1 / cap)), alpha=cap)
    if score_bias:
        scores = node.op("Add", scores, first_tokens(node, score_bias, longest, axis=3))
    hidden = _hidden_keys(node, query_places, last_place, node.size(keys, 2))
    weights = _weights(node, node.op("Select", hidden, node.constant(-math.inf, np.float32), scores))
    outputs = [mixed(node, weights, values), *present]
    if (asked := node.get("qk_output", int, 0)) == _SCORES:
        return [*outputs, node.op("Select", hidden, node.constant(0, np.float32), scores)]
    return [*outputs, weights] if asked == _WEIGHTS else outputs


def _refuse_special_caches(node: OnnxNode) -> None:
    is_quantised = [node.get(name, str, "NONE") != "NONE" for name in ("k_quant_type", "v_quant_type")]
    is_special = [node.get(name, int, 0) for name in ("kv_cache_bit_width", "sliding_window_cache")]
    if any(is_quantised + is_special) or node.input(12) or node.input(13):
        raise UnsupportedError(
            "a cache that is quantised or holds only a window is not supported. Build the model with a plain one."
        )


def _head_counts(node: OnnxNode) -> tuple[int, int]:
    """The heads of the queries, and those of the keys and values."""
    heads = node.get("num_heads", int)
    shared_heads = node.get("kv_num_heads", int)
    if min(heads, shared_heads) < 1 or heads % shared_heads:
        raise InvalidArgumentError(f"num_heads is {heads}, but must be a multiple of kv_num_heads, {shared_heads}.")
    return heads, shared_heads


def _split_heads(node: OnnxNode) -> Heads:
    heads, shared_heads = _head_counts(node)
    counts = [heads, shared_heads, shared_heads]
    if node.input(1) or node.input(2):
        return Heads(*(node.op("SplitHeads", node.input(part), heads=count) for part, count in enumerate(counts)))
    packed = node.op("SplitHeads", node.input(0), heads=sum(counts))
    return Heads(*node.op_with_outputs("Split", [packed, node.integer(counts)], 3, axis=1, parts=3))


def _normalised(node: OnnxNode, heads: Heads) -> Heads:
    """The heads, after the RMS norms of the queries and the keys if the node has their weights."""
    common_epsilon = node.get("qk_norm_epsilon", float, 1e-6)

    def normalised(x: LogicalTensor, weights: Given, attribute: str) -> LogicalTensor:
        epsilon = node.get(attribute, float, common_epsilon)
        return node.op("RMSNorm", x, weights, epsilon=epsilon) if weights else x

    queries = normalised(heads.queries, node.input(14), "q_norm_epsilon")
    return Heads(queries, normalised(heads.keys, node.input(15), "k_norm_epsilon"), heads.values)


def _token_numbers(node: OnnxNode, x: Given) -> LogicalTensor:
    return node.op("Range", node.integer(0), node.size(x, -2), node.integer(1))


def _rotary_positions(
    node: OnnxNode, queries: LogicalTensor, query_places: LogicalTensor, longest: LogicalTensor
) -> LogicalTensor:
    """Each new token's row in the tables of angles, as [batch, token]."""
    total = node.op("TypeCast", longest, output_type=INT64)
    given = node.input(9)
    if given is None:
        # Padding may lie past the tables' end.
        return node.op("Minimum", query_places, node.op("Subtract", total, node.integer(1)))
    if node.input(16):
        return given
    # The op says that a first prompt counts up from the first of the given positions, and ignores the others.
    first = node.op("Gather", node.op("Flatten", given, axis=0), node.integer(0), axis=1)
    is_first_prompt = node.op("Equal", total, node.size(queries, 2))
    return node.op("Select", is_first_prompt, node.op("Add", first, _token_numbers(node, queries)), given)


def _rotated(node: OnnxNode, heads: Heads, places: LogicalTensor) -> Heads:
    """The heads with a rotary embedding of their queries and keys. A layer that shares a cache brings no keys."""
    interleaved = node.get("rotary_interleaved", int, 0) != 0
    tables = [node.op("Gather", node.input(number), places) for number in (7, 8)]
    key_count = node.unsqueezed(node.size(heads.keys, 2), 0)
    key_tables = [first_tokens(node, table, key_count, axis=1) for table in tables]
    queries = node.op("Rotate", heads.queries, *tables, rotated=None, interleaved=interleaved)
    keys = node.op("Rotate", heads.keys, *key_tables, rotated=None, interleaved=interleaved)
    return Heads(queries, keys, heads.values)


def _first_place(node: OnnxNode, last_place: LogicalTensor, new: LogicalTensor) -> LogicalTensor:
    """Where each item's first new token lies in the cache, as [batch, 1]."""
    if unpadded := node.input(16):
        count = node.unsqueezed(node.op("CastLike", unpadded, last_place), 1)
    else:
        count = node.size(new, 2)
    return node.op("Maximum", node.op("Subtract", node.op("Add", last_place, node.integer(1)), count), node.integer(0))


def _for_each_query_head(node: OnnxNode, x: LogicalTensor) -> LogicalTensor:
    """Shared heads, each repeated for its group. The compiler reads them in place."""
    heads, shared_heads = _head_counts(node)
    repeated = node.op("Expand", node.unsqueezed(x, 2), node.integer([heads // shared_heads, 1, 1]))
    shape = node.op("Concat", node.op("Shape", x, end=1), node.integer([heads]), node.op("Shape", x, start=2), axis=0)
    return node.op("Reshape", repeated, shape, special_zero=False)


def _hidden_keys(
    node: OnnxNode, query_places: LogicalTensor, last_place: LogicalTensor, count: LogicalTensor
) -> LogicalTensor:
    """Which of `count` keys each query does not see, as [batch, 1, query, key]."""
    window = node.get("local_window_size", int, -1)
    is_causal = node.get("causal", int, 1)
    if window > 0 and not is_causal:
        raise InvalidArgumentError("local_window_size needs causal attention.")
    last_seen = node.op("Minimum", query_places, last_place) if is_causal else last_place
    last_seen = node.unsqueezed(node.op("TypeCast", last_seen, output_type=INT32), 1, 3)
    keys = positions(node, node.integer(0), count)
    hidden = node.op("Greater", keys, last_seen)
    if window <= 0:
        return hidden
    last_forgotten = node.op("Subtract", last_seen, node.constant(window, np.int32))
    return node.op("Or", hidden, node.op("LessEqual", keys, last_forgotten))


def _weights(node: OnnxNode, scores: LogicalTensor) -> LogicalTensor:
    """The softmax. A head's sink is one more score, which takes its share of the weight and has no value."""
    sinks = node.input(11)
    if not node.get("smooth_softmax", int, 0) and sinks is None:
        return node.op("SoftMax", scores, axis=-1)
    weights, log_total = node.op_with_outputs("SoftMax", [scores], 2, axis=-1)
    lead = node.op("Subtract", log_total, node.unsqueezed(sinks, 1, 2)) if sinks else log_total
    return node.op("Multiply", weights, node.op("Sigmoid", lead))


RULES: dict[str, Rule] = {"GroupQueryAttention": _grouped_attention, "RotaryEmbedding": _rotary_embedding}
