"""Restates int8 activations as uint8 ones, which the integer kernels take. Only the graph's edges then convert."""

from dataclasses import replace

from tilewright.compiler.editor import Editor
from tilewright.compiler.passes.join_quantised.levels import SIGN_OFFSET, flipped, parameters_of, type_of
from tilewright.compiler.passes.join_quantised.movement import add_moving, moved_inputs, pad_constant
from tilewright.compiler.program import Node
from tilewright.jit import UINT8
from tilewright.ops.quantisation import INT8, DequantizeLinear, FlipSign, QuantizeLinear


def restate_unsigned(editor: Editor) -> None:
    for node in editor.visit():
        _restate(editor, node)


def _restate(editor: Editor, node: Node) -> None:
    signed = parameters_of(editor, node)
    if signed is None or signed.dtype != INT8:
        return _restate_moving(editor, node)
    operator = node.operator
    x = node.reads[0]
    parameters = signed._replace(zero=signed.zero + SIGN_OFFSET, dtype=UINT8).inputs()
    if isinstance(operator, QuantizeLinear):
        levels = editor.add(replace(operator, output_type=UINT8), [x, *parameters], node.ops)
        editor.add(FlipSign(output_type=INT8), [levels], node.ops, node.outputs[0])
    elif isinstance(operator, DequantizeLinear) and x not in editor.constants:
        levels = flipped(editor, x, UINT8, node.ops)
        editor.add(replace(operator, input_type=UINT8), [levels, *parameters], node.ops, node.outputs[0])


def _restate_moving(editor: Editor, node: Node) -> None:
    """Restate an op that moves int8 levels. A QOperator file pools and reshapes the levels themselves."""
    moved = moved_inputs(node)
    padding = pad_constant(editor, node, INT8)
    if not moved or padding is None or not any(editor.writer(x, FlipSign) for x in moved):
        return
    if all(type_of(editor, x) == INT8 for x in moved):
        inputs = [flipped(editor, x, UINT8, node.ops) for x in moved]
        results = add_moving(editor, node, inputs, UINT8.type(int(padding) % 256 ^ SIGN_OFFSET))
        for result, output in zip(results, node.outputs):
            editor.add(FlipSign(output_type=INT8), [result], node.ops, output)
