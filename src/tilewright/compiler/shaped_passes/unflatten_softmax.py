"""Drops the reshapes that ONNX's version converter puts around a Softmax, since they hide an attention."""

from tilewright.compiler.editor import Editor
from tilewright.compiler.passes.join_quantised.levels import parameters_of
from tilewright.compiler.program import Node
from tilewright.compiler.shaped_passes.views import is_same_shape
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.softmax import SoftMax

# A dequantiser, the softmax and a quantiser.
_MOST_NODES = 3


def unflatten_softmax(editor: Editor) -> None:
    specs = editor.specs
    for restoring in editor.visit(Reshaping):
        rows = restoring.reads[0]
        chain: list[Node] = []
        while len(chain) < _MOST_NODES and (node := editor.sole_writer(rows)) and _works_on_rows(editor, node):
            chain.insert(0, node)
            rows = node.reads[0]
        flattening = editor.writer(rows, Reshaping)
        if flattening is None or not any(isinstance(node.operator, SoftMax) for node in chain):
            continue
        x = flattening.reads[0]
        shape = specs[x].shape
        if is_same_shape(shape, specs[restoring.outputs[0]].shape) and is_same_shape(
            shape[-1:], specs[rows].shape[-1:]
        ):
            for node in chain:
                operator = node.operator
                operator = SoftMax(axis=-1, mode=operator.mode) if isinstance(operator, SoftMax) else operator
                x = editor.add(
                    operator, [x, *node.inputs[1:]], node.ops, restoring.outputs[0] if node is chain[-1] else None
                )


def _works_on_rows(editor: Editor, node: Node) -> bool:
    """Whether the node is a softmax along the last axis, or a quantiser of the whole tensor."""
    if not isinstance(node.operator, SoftMax):
        return parameters_of(editor, node) is not None
    rank = editor.specs[node.reads[0]].rank
    return len(node.outputs) == 1 and list(node.operator.inner(rank)) == [rank - 1]
