"""The rules for weights of a few bits with a scale for each block."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.quantisation import Given, check_scale
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.jit import UINT8
from tilewright.logical_tensor import LogicalTensor
from tilewright.ops.blocked_weights import DequantizeBnb4, UnpackBits
from tilewright.ops.operator import Operator, Spec

# What the 16 codes of bitsandbytes stand for, by `quant_type`: its 4-bit float, and the quantiles of a normal.
_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4_NEGATIVE = (-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_CODE_BOOKS = {
    0: (*_FP4_MAGNITUDES, *(-x for x in _FP4_MAGNITUDES)),
    1: (*_NF4_NEGATIVE, 0, *_NF4_POSITIVE),
}
# The `accuracy_level` at which ONNX Runtime rounds the input of a MatMulNBits to int8.
_INT8_ACCURACY = 4


def _positive(node: OnnxNode, name: str, *default: int) -> int:
    value: int = node.get(name, int, *default)
    if value < 1:
        raise InvalidArgumentError(f"{name} is {value}, but must be at least 1.")
    return value


def _bits(node: OnnxNode) -> int:
    bits: int = node.get("bits", int, 4)
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits is {bits}, but only 2, 4 and 8 are supported. Quantise the model again with one.")
    return bits


def _initializer(node: OnnxNode, number: int, name: str) -> LogicalTensor:
    tensor = node.input(number)
    if tensor is None or tensor.id not in node.draft.constants:
        raise UnsupportedError(f"{name} must be a constant. Store it as an initializer.")
    return tensor


def _widened(node: OnnxNode, widening: type[Operator], inputs: Sequence[Given], **attributes: Any) -> LogicalTensor:
    """The result of an op on initializers. It is left in the graph only if a caller may replace one of them.

    Otherwise it is computed here, because folding has a limit on size that a language model's last layer exceeds.
    """
    if any(map(node.is_overridable, inputs)):
        return node.op(widening.__name__, *inputs, **attributes)
    operator = widening(**attributes)
    specs = [x and Spec.of(node.draft.constants[x.id]) for x in inputs]
    operator.infer(*specs)
    return node.constant(operator.evaluate(*(x and x.value for x in specs)))


def _matrix_sizes(node: OnnxNode) -> dict[str, int]:
    names = {"depth": "K", "columns": "N", "block_size": "block_size"}
    return {ours: _positive(node, theirs) for ours, theirs in names.items()}


def _matmul_n_bits(node: OnnxNode) -> LogicalTensor:
    sizes = _matrix_sizes(node)
    bits = _bits(node)
    if node.get("weight_prepacked", int, 0):
        raise UnsupportedError("weights that are packed for a GPU are not supported. Quantise the model for CPUs.")
    check_scale(node, "scales", node.input(2))
    inputs = [
        _initializer(node, 1, "B"),
        _initializer(node, 2, "scales"),
        node.input(3) and _initializer(node, 3, "zero_points"),
        node.input(4) and _initializer(node, 4, "g_idx"),
    ]
    allows_rounding = node.get("accuracy_level", int, 0) == _INT8_ACCURACY
    weights = node.op("DequantizeNBits", *inputs, bits=bits, allows_rounding=allows_rounding, **sizes)
    return node.op("MatMul", node.input(0), weights, node.input(5), transpose_b=True)


def _matmul_bnb4(node: OnnxNode) -> LogicalTensor:
    sizes = _matrix_sizes(node)
    if (kind := node.get("quant_type", int)) not in _CODE_BOOKS:
        raise InvalidArgumentError(f"quant_type is {kind}, but must be 0 for FP4 or 1 for NF4.")
    check_scale(node, "absmax", node.input(2))
    inputs = [_initializer(node, 1, "B"), _initializer(node, 2, "absmax")]
    weights = _widened(node, DequantizeBnb4, inputs, code_book=_CODE_BOOKS[kind], **sizes)
    return node.op("MatMul", node.input(0), weights, transpose_b=node.get("transB", int, 1) != 0)


def _gather_block_quantized(node: OnnxNode) -> LogicalTensor:
    levels, indices, scales, zeros = map(node.input, range(4))
    check_scale(node, "scales", scales)
    block_size = _positive(node, "block_size", 128)
    block_axis = node.get("quantize_axis", int, 1)
    gather_axis = node.get("gather_axis", int, 0)
    is_in_bytes = node.draft.types.packed(levels) is None
    if is_in_bytes:
        zeros = _unpacked_zero_points(node)

    def dequantised(axis: int, levels: Given, *parameters: Given) -> LogicalTensor:
        repeated = [x and node.op("RepeatBlocks", x, levels, axis=axis, block_size=block_size) for x in parameters]
        return node.op("DequantizeLinear", levels, *repeated)

    if gather_axis == 0 and block_axis in (1, -1) and _is_embedding(node, levels, scales):
        # The table stays packed, and only the rows that a run picks are widened.
        has_one_zero = zeros is None or node.draft.constants.get(zeros.id, np.empty(0)).shape == (1,)
        zeros = zeros if has_one_zero else node.op("Gather", zeros, indices)
        result = dequantised(-1, _gathered_levels(node), node.op("Gather", scales, indices), zeros)
    else:
        levels = _widened(node, UnpackBits, [levels], bits=_bits(node)) if is_in_bytes else levels
        result = node.op("Gather", dequantised(block_axis, levels, scales, zeros), indices, axis=gather_axis)
    node.draft.types.state(result, scales or 0)
    return result


def _is_embedding(node: OnnxNode, *inputs: Given) -> bool:
    """Whether the levels and the scales are constant matrices with equally many rows."""
    levels, scales = (node.draft.constants.get(x.id) if x else None for x in inputs)
    return levels is not None and scales is not None and levels.ndim == scales.ndim == 2 and len(levels) == len(scales)


def _gathered_levels(node: OnnxNode) -> LogicalTensor:
    """The picked rows of the table, with a byte for each level."""
    table = _initializer(node, 0, "data")
    indices = node.input(1)
    packed_type = node.draft.types.packed(table)
    if packed_type is None:
        return node.op("UnpackBits", node.op("Gather", table, indices), bits=_bits(node))
    count, length = node.draft.constants[table.id].shape
    stored = node.draft.packed_bytes.get(table.id)
    if stored is None or node.is_overridable(table) or length * packed_type.bits % 8:
        return node.op("Gather", table, indices)
    rows = node.op("Gather", node.constant(stored.reshape(count, length * packed_type.bits // 8)), indices)
    levels = node.op("TypeCast", node.op("UnpackBits", rows, bits=packed_type.bits), output_type=packed_type.dtype)
    # This extends the sign of a signed level.
    sign = node.constant(-packed_type.limits[0], packed_type.dtype)
    return node.op("Subtract", node.op("BitwiseXor", levels, sign), sign)


def _unpacked_zero_points(node: OnnxNode) -> LogicalTensor:
    """The zero points of a table that is packed into uint8 along its last axis."""
    bits = _bits(node)
    table = _initializer(node, 0, "data")
    scales_shape = node.draft.constants[_initializer(node, 2, "scales").id].shape
    zeros = node.input(3) and _initializer(node, 3, "zero_points")
    packed = [node.draft.constants[x.id] for x in (table, zeros) if x is not None]
    if any(x.dtype != UINT8 or x.ndim == 0 for x in packed) or not scales_shape:
        raise InvalidArgumentError("data and zero_points must be arrays of int4, uint4 or uint8, and scales an array.")
    if zeros is None:
        return node.constant([1 << (bits - 1)], UINT8)
    return _widened(node, UnpackBits, [zeros], bits=bits, length=scales_shape[-1])


RULES: dict[str, Rule] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulBnb4": _matmul_bnb4,
    "MatMulNBits": _matmul_n_bits,
}
