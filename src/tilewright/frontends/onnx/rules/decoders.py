"""The rules for a decoder's ops whose definitions as functions depend on shapes, and for sampling its token."""

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.frontends.onnx.tensors import element_type
from tilewright.logical_tensor import LogicalTensor

_INT32 = 6
"""ONNX's number for int32."""


def _rotary_embedding(node: OnnxNode) -> LogicalTensor:
    x, cosines, sines, positions = map(node.input, range(4))
    if positions:
        cosines, sines = (node.op("Gather", table, positions) for table in (cosines, sines))
    return node.op(
        "Rotate",
        x,
        cosines,
        sines,
        heads=node.get("num_heads", int, 0),
        rotated=node.get("rotary_embedding_dim", int, 0),
        interleaved=node.get("interleaved", int, 0) != 0,
    )


def _causal_convolution(node: OnnxNode) -> list[LogicalTensor]:
    """A depthwise convolution over the state and the input. Its windows are gathered, since it may have none."""
    x, weights, bias, state = map(node.input, range(4))
    dilation = node.get("dilation", int, 1)
    activation = node.get("activation", str, "none")
    if dilation < 1:
        raise InvalidArgumentError(f"dilation is {dilation}, but must be at least 1.")
    if activation not in ("none", "silu", "swish"):
        raise InvalidArgumentError(f"activation is {activation!r}, but must be one of none, silu, swish.")
    length = node.size(x, 2)
    history = node.op("Multiply", node.op("Subtract", node.size(weights, 2), node.integer(1)), node.integer(dilation))
    state_shape = node.op("Concat", node.op("Shape", x, end=2), node.unsqueezed(history, 0), axis=0)
    # Each Reshape refuses an input of another size, which would be broadcast.
    if state:
        state = node.op("Reshape", state, state_shape, special_zero=False)
    else:
        state = node.op("Expand", node.op("CastLike", node.integer(0), x), state_shape)
    samples = node.op("Concat", state, x, axis=2)

    taps = node.op("Range", node.integer(0), node.op("Add", history, node.integer(1)), node.integer(dilation))
    places = node.op("Add", node.unsqueezed(taps, 1), node.op("Range", node.integer(0), length, node.integer(1)))
    channels = node.op("Shape", x, start=1, end=2)
    by_tap_shape = node.op("Concat", channels, node.op("Shape", taps), node.integer([1]), axis=0)
    by_tap = node.op("Reshape", weights, by_tap_shape, special_zero=False)
    terms = node.op("Multiply", node.op("Gather", samples, places, axis=2), by_tap)
    result = node.op("ReduceSum", terms, axes=[2], keep_dims=False)
    result = node.op("Add", result, node.unsqueezed(bias, 1)) if bias else result
    bounds = (node.unsqueezed(length, 0), node.op("Shape", samples, start=2), node.integer([2]))
    return [result if activation == "none" else node.op("SiLU", result), node.op("Slice", samples, *bounds)]


def _multinomial(node: OnnxNode) -> LogicalTensor:
    """Each sample is the first class whose cumulative probability exceeds a uniform draw."""
    samples = node.get("sample_size", int, 1)
    dtype = element_type(node.get("dtype", int, _INT32))
    if samples < 1 or dtype not in (np.int32, np.int64):
        raise InvalidArgumentError(
            f"it draws {samples} samples of {dtype}, but must draw at least 1 of int32 or int64."
        )
    seed = {"seed": node.get("seed", float)} if node.has("seed") else {}
    rows = node.op("StaticTranspose", *node.inputs, order=(0, 1))  # This refuses any other rank.
    cumulative = node.unsqueezed(node.op("CumSum", node.op("SoftMax", rows, axis=1), node.integer(1)), 1)
    totals = node.op("Expand", node.op("Gather", cumulative, node.integer([-1]), axis=2), node.integer([samples, 1]))
    draws = node.op("SeededRandom" if seed else "Random", totals, distribution="uniform", **seed)
    exceeds = node.op("Greater", cumulative, node.op("Multiply", draws, totals))
    classes = node.op("ArgMax", node.op("CastLike", exceeds, rows), axis=2, keep_dims=False)
    result = node.op("TypeCast", classes, output_type=dtype)
    node.draft.types.state(result, node.get("dtype", int, _INT32))
    return result


RULES: dict[str, Rule] = {
    "CausalConvWithState": _causal_convolution,
    "Multinomial": _multinomial,
    "RotaryEmbedding": _rotary_embedding,
}
