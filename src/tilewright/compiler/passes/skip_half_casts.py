"""Lets ONNX's arithmetic read a number that a Cast to float16 would make infinite, as it does in ONNX Runtime.

Exported models rely on that. They mask scores with float32's lowest value, which float16 holds only as minus infinity,
so the softmax of a row that is wholly masked would be NaN. Numbers in float16's range stay rounded for every reader.
"""

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.jit import FLOAT32
from tilewright.op import onnx_types
from tilewright.ops.arithmetic import IsInf, Select
from tilewright.ops.casts import TypeCast

# The ops that apply a mask. On float16 tensors, ONNX Runtime computes them in float32 too.
_ARITHMETIC = {"Add", "Div", "Gemm", "LogSoftmax", "Mul", "Softmax", "Sub", "Sum", "Where"}


def skip_half_casts(editor: Editor) -> None:
    for node in editor.visit(TypeCast):
        readers = editor.readers(node.outputs[0])
        if not _casts_to_half(node) or not any(reader and _is_from(reader, _ARITHMETIC) for reader in readers):
            continue
        # The visited node comes after the new ones, so they round by a cast of their own.
        rounded = editor.add(node.operator, node.inputs, node.ops)
        unrounded = editor.add(TypeCast(output_type=FLOAT32), node.inputs, node.ops)
        overflows = editor.add(IsInf(), [rounded], node.ops)
        finite = editor.add(Select(), [overflows, unrounded, rounded], node.ops)
        editor.replace_uses(node.outputs[0], finite, where=lambda reader: _is_from(reader, _ARITHMETIC))


def _casts_to_half(node: Node) -> bool:
    is_to_half = isinstance(node.operator, TypeCast) and node.operator.output_type == np.float16
    return is_to_half and _is_from(node, {"Cast", "CastLike"})


def _is_from(node: Node, types: set[str]) -> bool:
    """Whether the node was translated from an ONNX node of one of these types."""
    return not types.isdisjoint(onnx_types(node.ops))
