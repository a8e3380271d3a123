"""Turns a convolution or a MatMul of two dequantised tensors into an integer product, a scale and a bias."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.editor import Editor, Input
from tilewright.compiler.passes.join_quantised.levels import (
    SIGN_OFFSET,
    are_levels,
    flipped,
    levels_type,
    type_of,
    zero_point,
)
from tilewright.compiler.program import Node
from tilewright.jit import FLOAT32, FLOAT64, INT32, UINT8
from tilewright.ops.arithmetic import BiasAdd
from tilewright.ops.casts import TypeCast
from tilewright.ops.convolution import Convolution, ConvTranspose
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.integer_products import IntegerConvolution, IntegerConvTranspose, IntegerMatMul
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import KINDS
from tilewright.ops.quantisation import INT8, DequantizeLinear, MultiplyAdd
from tilewright.ops.reduction import Reduction, ValueRange

_INTEGER_TWINS = {Convolution: IntegerConvolution, ConvTranspose: IntegerConvTranspose, MatMul: IntegerMatMul}
_INT16 = np.dtype(np.int16)
# Where an exporter spells out DynamicQuantizeLinear, the zero point is 8 nodes away from the reductions.
_SCALAR_DEPTH = 10


class QuantisedOperand(NamedTuple):
    """One side of a product: its DequantizeLinear, and the type of its levels."""

    node: Node
    operator: DequantizeLinear
    dtype: np.dtype


def join_products(editor: Editor) -> None:
    for node in editor.visit(tuple(_INTEGER_TWINS)):
        _join(editor, node)


def _join(editor: Editor, node: Node) -> None:
    if type(node.operator) not in _INTEGER_TWINS:
        return
    x, weights = (_quantised_operand(editor, tensor) for tensor in node.reads[:2])
    if x is None or weights is None or not _has_one_zero_point_and_scale(editor, x):
        return
    if (scale := _filter_scales(editor, node, weights)) is None:
        return
    if x.operator.output_type == weights.operator.output_type == FLOAT32:
        sums = _add_product(editor, node, x, weights, FLOAT32)
        _scale_and_add_bias(editor, node, sums, x.node.reads[1], scale)
    elif _is_unscaled(editor, node, x, weights) and (cast := _cast_to(editor, node.outputs[0], INT32)):
        # A dynamically quantised file converts its sums at once, and so shows no integers.
        to_float = _cast_to(editor, cast.outputs[0], FLOAT32)
        output_type, output = (FLOAT32, to_float.outputs[0]) if to_float else (INT32, cast.outputs[0])
        _add_product(editor, node, x, weights, output_type, output)


def _quantised_operand(editor: Editor, tensor: int) -> QuantisedOperand | None:
    node = editor.writer(tensor)
    if node is None or not isinstance(node.operator, DequantizeLinear) or (dtype := levels_type(editor, node)) is None:
        return None
    zero = zero_point(editor, node)
    if zero is None:
        # Only oneDNN lets a zero point have another type than the levels.
        is_level = node.operator.input_type is None or type_of(editor, node.reads[2]) == dtype
    else:
        is_level = are_levels(zero, dtype)
    return QuantisedOperand(node, node.operator, dtype) if is_level else None


def _is_unscaled(editor: Editor, node: Node, *operands: QuantisedOperand) -> bool:
    """Whether the node sums integers in float64, which is how ConvInteger and MatMulInteger arrive."""
    scales = [editor.constants.get(operand.node.reads[1]) for operand in operands]
    is_integer = all(scale is not None and np.array_equal(scale, 1) for scale in scales)
    return is_integer and len(node.reads) == 2 and all(operand.operator.output_type == FLOAT64 for operand in operands)


def _cast_to(editor: Editor, tensor: int, dtype: np.dtype) -> Node | None:
    """The cast to `dtype` that is the only reader of `tensor`."""
    node = editor.only_reader(tensor)
    return node if node and isinstance(node.operator, TypeCast) and node.operator.output_type == dtype else None


def _has_one_zero_point_and_scale(editor: Editor, operand: QuantisedOperand) -> bool:
    parameters = operand.node.reads[1:]
    if operand.operator.qtype == "per_tensor":
        return all(editor.constants[x].size == 1 for x in parameters if x in editor.constants)
    return all(_is_one_number(editor, x, _SCALAR_DEPTH) for x in parameters)


def _is_one_number(editor: Editor, tensor: int, depth: int) -> bool:
    if tensor in editor.constants:
        return editor.constants[tensor].size == 1
    node = editor.writer(tensor)
    if node is None or depth == 0:
        return False
    if isinstance(node.operator, Reduction):
        return node.operator.all_if_empty and not node.operator.axes and len(node.reads) == 1
    if isinstance(node.operator, ValueRange):
        return True
    return isinstance(node.operator, Elementwise) and all(_is_one_number(editor, x, depth - 1) for x in node.reads)


def _weights_rank(editor: Editor, product: Any, weights: QuantisedOperand) -> int | None:
    """The weights' rank, if known. Computed weights have no shape yet, but a convolution's attributes may tell."""
    if (rank := editor.rank(weights.node.reads[0])) is not None:
        return rank
    listed = None if isinstance(product, MatMul) else product.strides or product.pads_begin
    return len(listed) + 2 if listed else None


def _filter_axes(product: Any, rank: int | None) -> tuple[int, ...]:
    """The numbers, from the front and from the back, of the weights' axis that holds the filters."""
    # The one axis of a vector is summed over, and weights of an unknown rank may be a vector.
    if rank is None or rank < 2:
        return ()
    if isinstance(product, MatMul):
        back = -2 if product.transpose_b else -1
        return rank + back, back
    if rank < 3:
        return ()
    front = product.weights_order(rank)[-1]
    return front, front - rank


def _filter_scales(editor: Editor, node: Node, weights: QuantisedOperand) -> Input:
    """The weights' scale in a form that broadcasts to the result, unless it varies inside a sum."""
    product: Any = node.operator
    scale_tensor = weights.node.reads[1]
    if _has_one_zero_point_and_scale(editor, weights):
        return editor.constants[scale_tensor].reshape(()) if scale_tensor in editor.constants else scale_tensor
    rank = _weights_rank(editor, product, weights)
    scale = editor.constants.get(scale_tensor)
    zero = zero_point(editor, weights.node)
    if scale is None or zero is None or max(scale.ndim, zero.ndim) > 1 or weights.operator.qtype == "per_tensor":
        return None
    if weights.operator.axis not in _filter_axes(product, rank):
        return None
    if (levels := editor.constants.get(weights.node.reads[0])) is not None:
        if not {scale.size, zero.size} <= {1, levels.shape[weights.operator.axis]}:
            return None
    if scale.size == 1:
        return scale.reshape(())
    # The groups of a transposed convolution share one axis of filters.
    return _along_channels(product, np.tile(scale, product.groups) if type(product) is ConvTranspose else scale, rank)


def _along_channels(product: Any, vector: np.ndarray, rank: int | None) -> np.ndarray:
    if isinstance(product, MatMul) or product.data_format == "NXC":
        return vector
    assert rank is not None
    return vector.reshape(-1, *(1,) * (rank - 2))


def _add_product(
    editor: Editor,
    node: Node,
    x: QuantisedOperand,
    weights: QuantisedOperand,
    output_type: np.dtype,
    output: int | None = None,
) -> int:
    levels = x.node.reads[0]
    constant_zero = zero_point(editor, x.node)
    zero: Input
    if constant_zero is not None:
        zero = np.array(constant_zero.item() + (SIGN_OFFSET if x.dtype == INT8 else 0), UINT8)
    else:
        zero = flipped(editor, x.node.reads[2], UINT8, x.node.ops) if x.dtype == INT8 else x.node.reads[2]
    if x.dtype == INT8:
        levels = flipped(editor, levels, UINT8, x.node.ops)
    operator = _INTEGER_TWINS[type(node.operator)](**vars(node.operator), output_type=output_type)
    return editor.add(operator, [levels, _centred(editor, weights), zero], node.ops, output)


def _centred(editor: Editor, weights: QuantisedOperand) -> Input:
    """The levels less their zero point: as int8 if they are sure to fit, and else as int16."""
    levels = weights.node.reads[0]
    zero = zero_point(editor, weights.node)
    if zero is not None and weights.dtype == INT8 and not zero.any():
        return levels
    if zero is None or levels not in editor.constants:
        if zero is not None and weights.dtype == UINT8 and (zero == SIGN_OFFSET).all():
            return flipped(editor, levels, INT8, weights.node.ops)
        subtract = replace(weights.operator, output_type=_INT16, qtype="by_shape")
        return editor.add(subtract, [levels, np.ones((), FLOAT32), *weights.node.reads[2:]], weights.node.ops)
    values = editor.constants[levels]
    axes_after = 0 if zero.size == 1 else values.ndim - 1 - weights.operator.axis % values.ndim
    centred = values.astype(_INT16) - zero.astype(_INT16).reshape(-1, *(1,) * axes_after)
    return centred.astype(INT8) if are_levels(centred, INT8) else centred


def _scale_and_add_bias(editor: Editor, node: Node, sums: int, x_scale: int, filter_scales: Input) -> None:
    product: Any = node.operator
    scale: Input
    if x_scale in editor.constants and isinstance(filter_scales, np.ndarray):
        scale = np.asarray(filter_scales * editor.constants[x_scale].item(), FLOAT32)
    else:
        scale = editor.add(KINDS["Multiply"](), [x_scale, filter_scales], node.ops)
    bias = _broadcasting_bias(editor, node)
    if bias is not None:
        editor.add(MultiplyAdd(), [sums, scale, bias], node.ops, node.outputs[0])
        return
    # The op that adds this bias checks it too.
    scaled = editor.add(MultiplyAdd(), [sums, scale, np.zeros((), FLOAT32)], node.ops)
    add = KINDS["Add"]() if isinstance(product, MatMul) else BiasAdd(data_format=product.data_format)
    editor.add(add, [scaled, node.reads[2]], node.ops, node.outputs[0])


def _broadcasting_bias(editor: Editor, node: Node) -> np.ndarray | None:
    """The bias as a constant that broadcasts to the result, if it is known to have one number for each filter."""
    if len(node.reads) < 3:
        return np.zeros((), FLOAT32)
    product: Any = node.operator
    dequantiser = editor.writer(node.reads[1])
    assert dequantiser is not None
    bias = editor.constants.get(node.reads[2])
    levels = editor.constants.get(dequantiser.reads[0])
    if bias is None or levels is None or bias.dtype != FLOAT32 or not (axes := _filter_axes(product, levels.ndim)):
        return None
    filters = levels.shape[axes[0]] * (product.groups if type(product) is ConvTranspose else 1)
    return _along_channels(product, bias, levels.ndim) if bias.shape == (filters,) else None
