"""Lets a Concat that joins all the parts of a Split again read the whole, which can then be written in its place."""

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.ops.movement.indexing import Concat, Rejoin
from tilewright.ops.movement.views import Split


def skip_splits(editor: Editor) -> None:
    for concat in editor.visit(Concat):
        for start, tensor in enumerate(concat.reads):
            split = editor.writer(tensor, Split)
            if split is not None and tensor == split.outputs[0] and (rejoin := _rejoin(editor, concat, split, start)):
                stop = start + rejoin.parts
                editor.replace(concat, rejoin, [*concat.inputs[:start], split.inputs[0], *concat.inputs[stop:]])
                break


def _rejoin(editor: Editor, concat: Node, split: Node, start: int) -> Rejoin | None:
    """The operator that reads the Split's input, if the Concat's inputs from `start` on are all its parts in order."""
    joining = concat.operator
    splitting = split.operator
    assert isinstance(joining, Concat) and isinstance(splitting, Split)
    if joining.axis != splitting.axis or concat.inputs[start : start + splitting.parts] != split.outputs:
        return None
    sizes = editor.constants.get(split.reads[1]) if len(split.reads) > 1 else np.zeros(0, np.int64)
    if len(split.outputs) != splitting.parts or sizes is None or sizes.dtype.kind != "i" or sizes.ndim != 1:
        return None
    return Rejoin(
        axis=joining.axis, position=start, parts=splitting.parts, uneven=splitting.uneven, sizes=tuple(sizes.tolist())
    )
