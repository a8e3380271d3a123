"""Lets ONNX's arithmetic read a tensor as it was before a Cast to float16, as it does in ONNX Runtime.

Exported models rely on that. They mask scores with float32's lowest value, which float16 holds only as minus infinity,
so the softmax of a row that is wholly masked would be NaN.
"""

from dataclasses import replace
from itertools import count

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.jit import FLOAT32
from tilewright.op import onnx_types
from tilewright.ops.casts import TypeCast

# The ops that apply a mask. On float16 tensors, ONNX Runtime computes them in float32 too.
_ARITHMETIC = {"Add", "Div", "LogSoftmax", "Max", "Min", "Mul", "Softmax", "Sub", "Sum", "Where"}
# The ops that may read the rounded tensor beside them. Any other, such as a mean that is subtracted again, has to see
# the same numbers as the arithmetic.
_INSPECTING = {"Cast", "IsInf", "IsNaN", "Shape", "Size"}


def skip_half_casts(program: Program) -> Program:
    if not any(map(_casts_to_half, program.nodes)):
        return program
    new_ids = count(program.unused_id())
    others = (node for node in program.nodes if not _is_from(node, _ARITHMETIC | _INSPECTING))
    stay_rounded = {tensor for node in others for tensor in node.reads}
    unrounded: dict[int | None, int] = {}
    nodes = []
    for node in program.nodes:
        if _casts_to_half(node) and node.outputs[0] not in stay_rounded:
            unrounded[node.outputs[0]] = twin = next(new_ids)
            nodes.append(node._replace(operator=TypeCast(output_type=FLOAT32), outputs=(twin,)))
        elif _is_from(node, _ARITHMETIC):
            node = node._replace(inputs=tuple(unrounded.get(tensor, tensor) for tensor in node.inputs))
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _casts_to_half(node: Node) -> bool:
    is_to_half = isinstance(node.operator, TypeCast) and node.operator.output_type == np.float16
    return is_to_half and _is_from(node, {"Cast", "CastLike"})


def _is_from(node: Node, types: set[str]) -> bool:
    """Whether the node was translated from an ONNX node of one of these types."""
    return not types.isdisjoint(onnx_types(node.ops))
