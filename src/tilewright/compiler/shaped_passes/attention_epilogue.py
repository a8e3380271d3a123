"""Turns the elementwise nodes inside an attention into one of its epilogues."""

from collections.abc import Mapping, Sequence

from tilewright.compiler.shape_arithmetic import without_sizes
from tilewright.compiler.shaped_passes.find_attention import PathNode
from tilewright.kernels.elementwise.formula import FormulaBuilder
from tilewright.ops.attention import AttentionEpilogue, OperandView
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.operator import Spec


def path_epilogue(path: Sequence[PathNode], specs: Mapping[int, Spec]) -> AttentionEpilogue:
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
