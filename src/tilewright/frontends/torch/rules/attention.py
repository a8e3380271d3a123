"""The rules for attention. They emit plain ops, which the compiler fuses again."""

import math

import numpy as np

from tilewright.frontends.torch.call import Call, Operand, Rule, TorchSize, require, symbols_in
from tilewright.logical_tensor import LogicalTensor

_KEY_PADDING = 1
"""The `mask_type` of a mask that is [batch, key]."""


def _scaled_dot_product(
    call: Call,
    queries: Operand,
    keys: Operand,
    values: Operand,
    dropout: float,
    is_causal: bool,
    mask: Operand | None,
    scale: float | None,
) -> LogicalTensor:
    """Attention on tensors of [batch, head, token, channel]. A query whose keys are all masked gives zeros."""
    require(dropout == 0, "it has dropout")
    if scale is None:
        require(not symbols_in(queries.shape[-1:]), "the size of its heads changes from call to call")
        scale = queries.shape[-1] ** -0.5
    own_keys, own_values = (_for_each_head(call, x, queries.shape[1]) for x in (keys, values))
    scores = call.op("Multiply", call.op("MatMul", queries, own_keys, transpose_b=True), scale)
    if mask is not None:
        scores = call.op("Add", scores, mask)
    if is_causal:
        query_numbers = call.reshaped(_numbers(call, queries.shape[2]), [-1, 1])
        scores = call.op("Select", call.op("Greater", _numbers(call, keys.shape[2]), query_numbers), -math.inf, scores)
    return call.op("MatMul", call.op("SoftMax", scores, axis=-1, mode="inf_as_zero"), own_values)


def _for_each_head(call: Call, x: Operand, heads: TorchSize) -> Operand | LogicalTensor:
    """Keys or values, repeated for each head of queries. In grouped attention, several such heads share them."""
    batch, groups, *matrix = x.shape
    if groups in (heads, 1):
        return x
    require(not symbols_in([groups, heads]), "its number of heads changes from call to call")
    grouped = call.reshaped(x, [batch, groups, 1, *matrix])
    repeated = call.op("Expand", grouped, call.integers([batch, groups, heads // groups, *matrix]))
    return call.reshaped(repeated, [batch, heads, *matrix])


def _numbers(call: Call, count: TorchSize) -> LogicalTensor:
    numbers = call.op("Range", *(call.integers([number]) for number in (0, count, 1)))
    return call.op("TypeCast", numbers, output_type=np.dtype(np.int32))


def _encoder_layer(
    call: Call,
    x: Operand,
    width: int,
    heads: int,
    joint_weights: Operand,
    joint_bias: Operand,
    out_weights: Operand,
    out_bias: Operand,
    uses_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Operand,
    first_shift: Operand,
    second_scale: Operand,
    second_shift: Operand,
    up_weights: Operand,
    up_bias: Operand,
    down_weights: Operand,
    down_bias: Operand,
    mask: Operand | None,
    mask_type: int | None,
) -> LogicalTensor:
    """A whole `nn.TransformerEncoderLayer`, which is one op in inference. Its mask hides a key wherever it is not 0."""
    batch, tokens, _ = x.shape

    def linear(y: Operand | LogicalTensor, weights: Operand, bias: Operand) -> LogicalTensor:
        return call.op("MatMul", y, weights, bias, transpose_b=True)

    def attend(y: Operand | LogicalTensor) -> LogicalTensor:
        joint = call.reshaped(linear(y, joint_weights, joint_bias), [batch, tokens, 3, heads, width // heads])
        parts = call.op("StaticTranspose", joint, order=(2, 0, 3, 1, 4))
        queries, keys, values = (call.op("Slice", parts, call.integers([n]), call.integers([n + 1])) for n in range(3))
        scores = call.op("Multiply", call.op("MatMul", queries, keys, transpose_b=True), (width // heads) ** -0.5)
        if mask is not None:
            aligned = call.reshaped(mask, [batch, 1, 1, tokens]) if mask_type == _KEY_PADDING else mask
            scores = call.op("Select", call.op("Equal", aligned, 0.0), scores, -math.inf)
        mixed = call.op("MatMul", call.op("SoftMax", scores, axis=-1), values)
        joined = call.reshaped(call.op("StaticTranspose", mixed, order=(0, 1, 3, 2, 4)), x.shape)
        return linear(joined, out_weights, out_bias)

    def feed_forward(y: Operand | LogicalTensor) -> LogicalTensor:
        hidden = call.op("GELU" if uses_gelu else "ReLU", linear(y, up_weights, up_bias))
        return linear(hidden, down_weights, down_bias)

    result = x.tensor
    for block, scale, shift in ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        if norm_first:
            normalised = call.op("LayerNorm", result, scale, shift, epsilon=epsilon, keep_stats=False)
            result = call.op("Add", block(normalised), result)
        else:
            total = call.op("Add", block(result), result)
            result = call.op("LayerNorm", total, scale, shift, epsilon=epsilon, keep_stats=False)
    return result


RULES: dict[str, Rule] = {
    "aten._safe_softmax.default": lambda call, x, axis, _: call.op("SoftMax", x, axis=axis, mode="inf_as_zero"),
    "aten._scaled_dot_product_flash_attention_for_cpu.default": _scaled_dot_product,
    "aten._transformer_encoder_layer_fwd.default": _encoder_layer,
    "aten.masked_fill.Scalar": lambda call, x, mask, value: call.op("Select", mask, value, x),
    "aten.masked_fill.Tensor": lambda call, x, mask, value: call.op("Select", mask, value, x),
    "aten.where.self": lambda call, condition, x, y: call.op("Select", condition, x, y),
}
TAKE_A_MASK = {"aten.masked_fill.Scalar": 1, "aten.masked_fill.Tensor": 1, "aten.where.self": 0}
"""The ops with a boolean input, and its position."""
