"""Replaces the nodes of each attention by one `Attention` op, whose epilogues are the elementwise nodes among them."""

from collections.abc import Mapping, Sequence

from tilewright.compiler.editor import Editor
from tilewright.compiler.shape_arithmetic import without_sizes
from tilewright.compiler.shaped_passes.find_attention import AttentionNodes, PathNode, find_attentions
from tilewright.compiler.subnormals import attention_bears_flushing, with_viewed_constants
from tilewright.kernels.elementwise.formula import FormulaBuilder
from tilewright.ops.attention import Attention, AttentionEpilogue, OperandView
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import Spec
from tilewright.ops.softmax import SoftMax


def join_attention(editor: Editor) -> None:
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
        on_queries=_epilogue(found.scales, specs),
        on_scores=_epilogue(found.on_scores, specs),
        on_weights=_epilogue(found.on_weights, specs),
        masked_rows_are_zero=found.softmax.operator.mode == "inf_as_zero",
    )


def _epilogue(path: Sequence[PathNode], specs: Mapping[int, Spec]) -> AttentionEpilogue:
    """The path's elementwise nodes as one formula."""
    path = [member for member in path if isinstance(member.node.operator, Elementwise)]
    builder = FormulaBuilder(1 + sum(len(member.operands) for member in path))
    operands: list[OperandView] = []
    latest = 0
    for member in path:
        numbers = {member.source: latest}
        for node in (*member.inlined, member.node):
            assert isinstance(node.operator, Elementwise)
            input_specs = [without_sizes(specs[tensor]) for tensor in node.reads]
            inputs = []
            for tensor, shape in zip(node.reads, node.operator.aligned(*input_specs)):
                if tensor not in numbers:
                    operands.append(OperandView(shape, specs[member.node.outputs[0]].shape, member.keys_last))
                inputs.append(numbers.get(tensor, len(operands)))
            latest = numbers[node.outputs[0]] = builder.apply(node.operator.formula(*input_specs), inputs)
    return AttentionEpilogue(builder.formula(), tuple(operands))
