"""Lets an attention whose heads share their keys and values read those in place.

Models repeat each shared head along a new axis, and then merge that axis with the heads. The repetition is a view, but
the merging would copy. An `Attention` op takes any batch axes that hold the right number of matrices, so it needs none.
"""

import math

from tilewright.compiler.editor import Editor
from tilewright.compiler.shaped_passes.views import is_same_shape, transposed
from tilewright.ops.attention import Attention
from tilewright.ops.movement.arrangement import Tile
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import Expand, StaticTranspose
from tilewright.runtime.array import Shape


def share_keys(editor: Editor) -> None:
    for node in editor.visit(Attention):
        operator = node.operator
        assert isinstance(operator, Attention)
        inputs = list(node.reads)
        for number, batch in ((1, operator.scores_batch), (2, operator.result_batch)):
            unmerged = _unmerged(editor, inputs[number], batch)
            inputs[number] = inputs[number] if unmerged is None else unmerged
        if inputs != node.reads:
            editor.replace(node, operator, inputs)


def _unmerged(editor: Editor, tensor: int, batch: Shape) -> int | None:
    """The same matrices with their repetitions on an axis of their own, if the model has them so."""
    transpose = editor.writer(tensor, StaticTranspose)
    if transpose is not None:
        assert isinstance(transpose.operator, StaticTranspose)
        rank = editor.specs[tensor].rank
        if transpose.operator.axes(rank) != _swapping_order(rank):
            return None
        tensor = transpose.reads[0]
    source = tensor
    while (merging := editor.writer(source, Reshaping)) is not None:
        source = merging.reads[0]
    shape = editor.specs[source].shape
    keeps_matrices = is_same_shape(shape[-2:], editor.specs[tensor].shape[-2:])
    if editor.writer(source, Expand | Tile) is None or not keeps_matrices or len(shape) - 2 <= len(batch):
        return None
    if math.prod(shape[:-2]) != math.prod(batch):
        return None
    return source if transpose is None else transposed(editor, source, _swapping_order(len(shape)), transpose)


def _swapping_order(rank: int) -> Shape:
    return (*range(rank - 2), rank - 1, rank - 2)
