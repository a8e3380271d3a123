"""Keeps a MatMul's quantised weights at their own width, where constant folding would make float32 of them."""

import numpy as np

from tilewright.compiler.editor import Editor, Input
from tilewright.compiler.inference import infer_node
from tilewright.compiler.program import Node
from tilewright.dtypes import pack_bits
from tilewright.jit import FLOAT32, UINT8
from tilewright.ops.blocked_weights import DequantizeNBits, NarrowMatMul
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.operator import Spec
from tilewright.ops.quantisation import DequantizeLinear

# A scale for a whole column is repeated for blocks of the first size, which adds 3% to 8-bit weights.
_BLOCK_SIZES = (128, 64, 32, 16)
# With more zeros than this, the algorithm `pruned` may gain more from float32 weights.
_MOST_ZEROS = 0.6


def keep_blocked_weights(editor: Editor) -> None:
    """Join each DequantizeNBits to its MatMul, or else compute it.

    Folding could not do the latter, because a language model's last layer exceeds its limit on size.
    """
    for node in editor.visit(MatMul):
        widening = editor.writer(node.reads[1], DequantizeNBits)
        if widening is None or not all(map(editor.is_constant, widening.reads)):
            continue
        specs = {x: Spec.of(editor.constants[x]) for x in widening.reads}
        (result,) = infer_node(widening, specs, most_elements=0)
        weights = widening.operator
        assert isinstance(weights, DequantizeNBits)
        levels, scales, zeros, block_of_row = (*widening.inputs, None, None)[:4]
        if block_of_row is None and result.dtype == FLOAT32 and NarrowMatMul.suits(weights):
            _replace(editor, node, weights, [levels, scales, zeros])
        else:
            (result,) = infer_node(widening, specs, most_elements=weights.depth * weights.columns)
            assert result.value is not None
            editor.set_constant(widening.outputs[0], result.value)


def keep_dequantised_weights(editor: Editor) -> None:
    """Join a DequantizeLinear of constant bytes to each MatMul of floats that takes it as its weights."""
    for node in editor.visit(MatMul):
        operator = node.operator
        if type(operator) is not MatMul or operator.transpose_a:
            continue
        tensor = node.reads[1]
        is_by_column = operator.transpose_b
        transpose = editor.writer(tensor, StaticTranspose)
        if transpose is not None and getattr(transpose.operator, "order", None) in ((), (1, 0)):
            tensor = transpose.reads[0]
            is_by_column = not is_by_column
        if parts := _dequantised_matrix(editor, tensor):
            levels, scales, zeros = (x if is_by_column else x.T for x in parts)
            _keep_matrix(editor, node, levels, scales, zeros)


def _dequantised_matrix(editor: Editor, tensor: int) -> list[np.ndarray] | None:
    """The levels, scales and zero points of a dequantised constant, each in the shape of the matrix."""
    node = editor.writer(tensor)
    if node is None or not isinstance(node.operator, DequantizeLinear) or not all(map(editor.is_constant, node.reads)):
        return None
    values = [editor.constants[x] for x in node.reads]
    levels, scale = values[:2]
    if levels.ndim != 2 or levels.dtype.itemsize != 1 or not scale.dtype == node.operator.output_type == FLOAT32:
        return None
    specs = list(map(Spec.of, values))
    infer_node(node, dict(zip(node.reads, specs)), most_elements=0)  # This refuses parameters that do not fit.
    aligned = [value.reshape(shape) for value, shape in zip(values, node.operator.aligned(*specs))]
    return [np.broadcast_to(value, levels.shape) for value in (*aligned, np.zeros((), UINT8))[:3]]


def _keep_matrix(editor: Editor, node: Node, levels: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> None:
    """Restate a matrix [column, depth] as the inputs of a DequantizeNBits, if it suits a `NarrowMatMul`."""
    columns, depth = levels.shape
    block_size = next((size for size in _BLOCK_SIZES if _has_blocks(scales, size) and _has_blocks(zeros, size)), 0)
    weights = DequantizeNBits(depth=depth, columns=columns, block_size=block_size, bits=8)
    if (
        not block_size
        or not NarrowMatMul.suits(weights)
        or np.count_nonzero(levels == zeros) > _MOST_ZEROS * levels.size
    ):
        return
    lowest = int(levels.min())
    if int(levels.max()) - lowest < 16:
        weights = DequantizeNBits(depth=depth, columns=columns, block_size=block_size, bits=4)
    else:
        lowest = int(np.iinfo(levels.dtype).min)
    unsigned = levels.view(UINT8) - np.uint8(lowest % 256) if lowest else levels.view(UINT8)
    if depth % block_size:
        unsigned = np.pad(unsigned, ((0, 0), (0, -depth % block_size)))
    block_scales, block_zeros = (np.array(x[:, ::block_size], FLOAT32, order="C") for x in (scales, zeros))
    _replace(editor, node, weights, [pack_bits(unsigned, weights.bits), block_scales, block_zeros - lowest])


def _has_blocks(parameter: np.ndarray, size: int) -> bool:
    """Whether a parameter [column, depth] is the same throughout each block of this size."""
    if parameter.strides[1] == 0:
        return True
    changes = np.flatnonzero((parameter[:, 1:] != parameter[:, :-1]).any(axis=0)) + 1
    return not (changes % size).any()


def _replace(editor: Editor, node: Node, weights: DequantizeNBits, inputs: list[Input]) -> None:
    x, _, *bias = node.inputs
    editor.replace(node, NarrowMatMul(**vars(weights)), [x, *inputs, *bias])
