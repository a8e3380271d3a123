"""Reads a sequence's tensors from where they were made, so that the sequence is unused and does not cut the plan."""

from typing import NamedTuple

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.errors import blame
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.movement.shapes import Unsqueeze
from tilewright.ops.sequences import (
    ConcatFromSequence,
    SequenceAt,
    SequenceConstruct,
    SequenceInsert,
    SplitPiece,
    SplitToSequence,
    position_in,
)


class _Items(NamedTuple):
    """A sequence that was put together from single tensors: the first `length` of a list that longer ones share."""

    shared: list[int]
    length: int

    def appended(self, tensor: int) -> "_Items":
        tensors = self.shared if len(self.shared) == self.length else self.shared[: self.length]
        tensors.append(tensor)
        return _Items(tensors, len(tensors))


def resolve_sequences(editor: Editor) -> None:
    """Exporters write `split`, `unbind` and lists of tensors with sequences that no run needs."""
    items: dict[int, _Items] = {}
    for node in editor.visit(SequenceConstruct | SequenceInsert | SequenceAt | ConcatFromSequence):
        result = node.outputs[0]
        match node.operator, node.reads:
            case SequenceConstruct(), tensors:
                items[result] = _Items(tensors, len(tensors))
            case SequenceInsert(), [sequence, tensor] if sequence in items:
                items[result] = items[sequence].appended(tensor)
            case SequenceAt(), [sequence, position] if editor.is_constant(position) and sequence in items:
                with blame(node):
                    number = position_in(items[sequence].length, editor.constants[position])
                editor.replace_uses(result, items[sequence].shared[number])
            case SequenceAt(), [sequence, position] if editor.is_constant(position):
                _read_piece(editor, node, sequence, position)
            case ConcatFromSequence() as concat, [sequence] if sequence in items and items[sequence].length:
                _join(editor, node, concat, items[sequence].shared[: items[sequence].length])


def _read_piece(editor: Editor, node: Node, sequence: int, position: int) -> None:
    """Take one piece straight from the tensor that was split into the sequence, if there is such a tensor."""
    split = editor.writer(sequence)
    if split is not None and isinstance(split.operator, SplitToSequence):
        x, *lengths = split.reads
        piece = SplitPiece(axis=split.operator.axis, keepdims=split.operator.keepdims)
        editor.replace(node, piece, [x, position, *lengths])


def _join(editor: Editor, node: Node, concat: ConcatFromSequence, tensors: list[int]) -> None:
    if concat.new_axis:
        (axes,) = editor.tensors([np.array([concat.axis], np.int64)])
        tensors = [editor.add(Unsqueeze(), [tensor, axes], node.ops) for tensor in tensors]
    editor.replace(node, Concat(axis=concat.axis), tensors)
