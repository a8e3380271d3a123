"""Lets an LSTM whose file asks for dynamic quantisation multiply its 8-bit weights as they are."""

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.passes.join_quantised.levels import are_levels, levels_type, zero_point
from tilewright.jit import FLOAT32, INT8, INT16
from tilewright.ops.integer_products import MOST_TERMS
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.quantisation import DequantizeLinear
from tilewright.ops.quantised.recurrent import IntegerLSTM
from tilewright.ops.recurrent import LSTM

_SWAP = (0, 2, 1)


def join_recurrent(editor: Editor) -> None:
    for node in editor.visit(LSTM):
        if not isinstance(node.operator, LSTM) or not node.operator.may_quantise:
            continue
        x, _, _, *optional = node.inputs
        w, r = (_centred_and_scales(editor, tensor) for tensor in node.reads[1:3])
        if w is not None and r is not None:
            editor.replace(node, IntegerLSTM(**vars(node.operator)), [w[1], r[1], x, w[0], r[0], *optional])


def _centred_and_scales(editor: Editor, weights: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Constant weights [direction, gate, input] less their zero points, and their scales [direction, gate].

    The front end gives them as [direction, input, gate], dequantised and then transposed.
    """
    transpose = editor.writer(weights)
    if transpose is None or not isinstance(transpose.operator, StaticTranspose) or transpose.operator.order != _SWAP:
        return None
    node = editor.writer(transpose.reads[0], DequantizeLinear)
    if node is None or levels_type(editor, node) is None:
        return None
    levels, scale = map(editor.constants.get, node.reads[:2])
    zero = zero_point(editor, node)
    if levels is None or scale is None or zero is None or levels.ndim != 3 or scale.dtype != FLOAT32:
        return None
    directions, depth, gates = levels.shape
    shapes = {(), (1, 1, 1), (directions, 1, 1), (directions, 1, gates)}
    if not 0 < depth <= MOST_TERMS or not {scale.shape, zero.shape} <= shapes:
        return None
    centred = (levels.astype(INT16) - zero.astype(INT16)).transpose(_SWAP)
    scales = np.broadcast_to(scale, (directions, 1, gates))[:, 0].copy()
    return np.ascontiguousarray(centred, INT8 if are_levels(centred, INT8) else INT16), scales
