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


def skip_half_casts(program: Program) -> Program:
    if not any(map(_casts_to_half, program.nodes)):
        return program
    new_ids = count(program.unused_id())
    unrounded: dict[int | None, int] = {}
    nodes = []
    for node in program.nodes:
        if _casts_to_half(node):
            unrounded[node.outputs[0]] = twin = next(new_ids)
            nodes.append(node._replace(operator=TypeCast(output_type=FLOAT32), outputs=(twin,)))
        elif _ARITHMETIC.intersection(onnx_types(node.ops)):
            node = node._replace(inputs=tuple(unrounded.get(tensor, tensor) for tensor in node.inputs))
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _casts_to_half(node: Node) -> bool:
    return isinstance(node.operator, TypeCast) and node.operator.output_type == np.float16
