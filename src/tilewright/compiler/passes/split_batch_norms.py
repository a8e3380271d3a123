"""Splits a training batch norm into its statistics and an elementwise op, which a residual and an activation join."""

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.ops.elementwise import channel_axis
from tilewright.ops.gradients.normalisation import BatchNormForwardTraining, BatchStatistics, Normalise


def split_batch_norms(editor: Editor) -> None:
    for node in editor.visit(BatchNormForwardTraining):
        norm = node.operator
        assert isinstance(norm, BatchNormForwardTraining)
        result, *statistics = node.outputs
        statistics += [editor.new_tensor() for _ in range(norm.output_count() - len(node.outputs))]
        factor = editor.new_tensor()
        offset = editor.new_tensor()
        editor.insert(Node(BatchStatistics(**vars(norm)), node.inputs, (factor, offset, *statistics), node.ops))
        mean = statistics[2]
        normalise = Normalise(axis=channel_axis(norm.data_format))
        editor.add(normalise, [node.inputs[0], mean, factor, offset], node.ops, result)
