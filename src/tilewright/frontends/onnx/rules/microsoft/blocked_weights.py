"""The rules for weights of a few bits with a scale for each block. They are widened to float32 once, at load."""

import math

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.quantisation import check_scale
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.frontends.onnx.tensors import unpack_bits
from tilewright.jit import FLOAT32, UINT8
from tilewright.logical_tensor import LogicalTensor
from tilewright.sizes.rounding import ceil_div

# What the 16 codes of bitsandbytes stand for, by `quant_type`: its 4-bit float, and the quantiles of a normal.
_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4_NEGATIVE = (-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_CODE_BOOKS = {
    0: (*_FP4_MAGNITUDES, *(-x for x in _FP4_MAGNITUDES)),
    1: (*_NF4_NEGATIVE, 0, *_NF4_POSITIVE),
}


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


def _constant(node: OnnxNode, number: int, name: str) -> np.ndarray:
    tensor = node.input(number)
    if tensor is None or tensor.id not in node.draft.constants:
        raise UnsupportedError(f"{name} must be a constant. Store it as an initializer.")
    return node.draft.constants[tensor.id]


def _shaped(value: np.ndarray, name: str, dtype: np.dtype, *shape: int) -> np.ndarray:
    """Files give these arrays flat or with their axes."""
    if value.dtype != dtype or value.size != math.prod(shape):
        raise InvalidArgumentError(
            f"{name} is {value.dtype} of shape {value.shape}, but must be {dtype} of shape {shape}."
        )
    return value.reshape(shape)


def _matmul_n_bits(node: OnnxNode) -> LogicalTensor:
    depth, columns, block_size = (_positive(node, name) for name in ("K", "N", "block_size"))
    bits = _bits(node)
    blocks = ceil_div(depth, block_size)
    if node.get("weight_prepacked", int, 0):
        raise UnsupportedError("weights that are packed for a GPU are not supported. Quantise the model for CPUs.")
    check_scale(node, "scales", node.input(2))
    packed = _shaped(_constant(node, 1, "B"), "B", UINT8, columns, ceil_div(blocks * block_size * bits, 8))
    scales = _shaped(_constant(node, 2, "scales"), "scales", FLOAT32, columns, blocks)
    block_of = _blocks_of_rows(node, depth, blocks) if node.input(4) else np.arange(depth) // block_size
    weights = unpack_bits(packed, bits)[:, :depth].astype(FLOAT32)
    weights -= _zero_points(node, bits, columns, blocks)[:, block_of] if node.input(3) else 1 << (bits - 1)
    weights *= scales[:, block_of]
    return node.op("MatMul", node.input(0), node.constant(weights), node.input(5), transpose_b=True)


def _blocks_of_rows(node: OnnxNode, depth: int, blocks: int) -> np.ndarray:
    indices = _constant(node, 4, "g_idx").reshape(-1)[:depth]
    if indices.dtype.kind != "i" or indices.size < depth or indices.min() < 0 or indices.max() >= blocks:
        raise InvalidArgumentError(f"g_idx must give each of the {depth} rows one of the {blocks} blocks.")
    return indices


def _zero_points(node: OnnxNode, bits: int, columns: int, blocks: int) -> np.ndarray:
    zeros = _constant(node, 3, "zero_points")
    if zeros.dtype.kind == "f":
        return _shaped(zeros, "zero_points", FLOAT32, columns, blocks)
    return unpack_bits(_shaped(zeros, "zero_points", UINT8, columns, ceil_div(blocks * bits, 8)), bits)[:, :blocks]


def _matmul_bnb4(node: OnnxNode) -> LogicalTensor:
    depth, columns, block_size = (_positive(node, name) for name in ("K", "N", "block_size"))
    if (kind := node.get("quant_type", int)) not in _CODE_BOOKS:
        raise InvalidArgumentError(f"quant_type is {kind}, but must be 0 for FP4 or 1 for NF4.")
    check_scale(node, "absmax", node.input(2))
    count = depth * columns
    packed = _shaped(_constant(node, 1, "B"), "B", UINT8, ceil_div(count, 2), 1)
    scales = _shaped(_constant(node, 2, "absmax"), "absmax", FLOAT32, ceil_div(count, block_size))
    # Here the high half of a byte comes first.
    codes = unpack_bits(packed, 4)[:, ::-1].reshape(-1)[:count]
    weights = np.array(_CODE_BOOKS[kind], FLOAT32)[codes] * scales.repeat(min(block_size, count))[:count]
    matrix = node.constant(weights.reshape(columns, depth))
    return node.op("MatMul", node.input(0), matrix, transpose_b=node.get("transB", int, 1) != 0)


def _gather_block_quantized(node: OnnxNode) -> LogicalTensor:
    levels, indices, scales, zeros = map(node.input, range(4))
    check_scale(node, "scales", scales)
    if node.draft.types.packed(levels) is None:
        levels, zeros = _unpacked_table(node)
    blocks = {"axis": node.get("quantize_axis", int, 1), "block_size": _positive(node, "block_size", 128)}
    parameters = [x and node.op("RepeatBlocks", x, levels, **blocks) for x in (scales, zeros)]
    table = node.op("DequantizeLinear", levels, *parameters)
    result = node.op("Gather", table, indices, axis=node.get("gather_axis", int, 0))
    node.draft.types.state(result, scales or 0)
    return result


def _unpacked_table(node: OnnxNode) -> tuple[LogicalTensor, LogicalTensor]:
    """The levels and zero points of a table that is packed into uint8 along its last axis."""
    bits = _bits(node)
    table = _constant(node, 0, "data")
    scales = _constant(node, 2, "scales")
    zeros = _constant(node, 3, "zero_points") if node.input(3) else None
    if any(x.dtype != UINT8 or x.ndim == 0 for x in (table, zeros) if x is not None) or scales.ndim == 0:
        raise InvalidArgumentError("data and zero_points must be arrays of int4, uint4 or uint8, and scales an array.")
    zeros = np.array([1 << (bits - 1)], UINT8) if zeros is None else unpack_bits(zeros, bits)[..., : scales.shape[-1]]
    return node.constant(unpack_bits(table, bits)), node.constant(zeros)


RULES: dict[str, Rule] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulBnb4": _matmul_bnb4,
    "MatMulNBits": _matmul_n_bits,
}
