"""Replaces the nodes of each attention by one op, whose epilogues are the elementwise nodes among them."""

from collections.abc import Mapping

from tilewright.compiler.editor import Editor
from tilewright.compiler.shaped_passes.attention_epilogue import path_epilogue
from tilewright.compiler.shaped_passes.find_attention import AttentionNodes, find_attentions
from tilewright.compiler.shaped_passes.join_integer_attention import join_integer_attention
from tilewright.compiler.shaped_passes.unflatten_softmax import unflatten_softmax
from tilewright.compiler.subnormals import attention_bears_flushing, with_viewed_constants
from tilewright.ops.attention import Attention
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import Spec
from tilewright.ops.softmax import SoftMax


def join_attention(editor: Editor) -> None:
    if editor.nodes(SoftMax):
        editor.run(unflatten_softmax, join_integer_attention, join_float_attention)


def join_float_attention(editor: Editor) -> None:
    by_result = {found.mixing.outputs[0]: found for found in find_attentions(editor)}
    if not by_result:
        return
    specs = with_viewed_constants(editor.nodes(), editor.specs)
    for node in editor.visit(MatMul):
        found = by_result.get(node.outputs[0])
        if found is not None and attention_bears_flushing(found.nodes, specs):
            ops = tuple(op for member in found.nodes for op in member.ops)
            editor.add(_operator(found, editor.specs), found.inputs, ops, node.outputs[0])


def _operator(found: AttentionNodes, specs: Mapping[int, Spec]) -> Attention:
    assert isinstance(found.softmax.operator, SoftMax)
    return Attention(
        scores_batch=specs[found.scoring.outputs[0]].shape[:-2],
        result_batch=specs[found.mixing.outputs[0]].shape[:-2],
        transpose_queries=found.queries.is_transposed,
        transpose_keys=found.keys.is_transposed,
        transpose_values=found.values.is_transposed,
        transpose_result=found.is_transposed,
        result_order=found.order,
        on_queries=path_epilogue(found.scales, specs),
        on_scores=path_epilogue(found.on_scores, specs),
        on_weights=path_epilogue(found.on_weights, specs),
        masked_rows_are_zero=found.softmax.operator.mode == "inf_as_zero",
    )
