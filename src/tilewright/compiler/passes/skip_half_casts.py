"""Lets ONNX's arithmetic read a tensor as it was before a Cast to float16, as it does in ONNX Runtime.

Exported models rely on that. They mask scores with float32's lowest value, which float16 holds only as minus infinity,
so the softmax of a row that is wholly masked would be NaN.
"""

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.jit import FLOAT32
from tilewright.op import onnx_types
from tilewright.ops.casts import TypeCast

# The ops that apply a mask. On float16 tensors, ONNX Runtime computes them in float32 too.
_ARITHMETIC = {"Add", "Div", "LogSoftmax", "Max", "Min", "Mul", "Softmax", "Sub", "Sum", "Where"}
# The ops that may read the rounded tensor beside them. Any other, such as a mean that is subtracted again, has to see
# the same numbers as the arithmetic.
_INSPECTING = {"Cast", "IsInf", "IsNaN", "Shape", "Size"}


def skip_half_casts(editor: Editor) -> None:
    for node in editor.visit(TypeCast):
        if not _casts_to_half(node):
            continue
        rounded = node.outputs[0]
        if all(reader is None or _is_from(reader, _ARITHMETIC | _INSPECTING) for reader in editor.readers(rounded)):
            unrounded = editor.add(TypeCast(output_type=FLOAT32), node.inputs, node.ops)
            editor.replace_uses(rounded, unrounded, where=lambda reader: _is_from(reader, _ARITHMETIC))


def _casts_to_half(node: Node) -> bool:
    is_to_half = isinstance(node.operator, TypeCast) and node.operator.output_type == np.float16
    return is_to_half and _is_from(node, {"Cast", "CastLike"})


def _is_from(node: Node, types: set[str]) -> bool:
    """Whether the node was translated from an ONNX node of one of these types."""
    return not types.isdisjoint(onnx_types(node.ops))
