"""Common subexpression elimination, of small constants and of nodes that do the same to the same inputs."""

from collections.abc import Hashable
from dataclasses import replace

from tilewright.compiler.inference import SMALL_ELEMENTS, is_foldable
from tilewright.compiler.program import Program
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.movement.shapes import ShapeOf


def merge_duplicates(program: Program) -> Program:
    """Exporters repeat shape arithmetic wherever it is used, and every new input size would pay for each copy."""
    first: dict[Hashable, tuple[int, ...]] = {}
    replacements: dict[int, int] = {}
    for tensor, value in program.constants.items():
        if value.size <= SMALL_ELEMENTS:
            (replacements[tensor],) = first.setdefault((value.dtype, value.shape, value.tobytes()), (tensor,))
    nodes = []
    for node in program.nodes:
        node = node._replace(inputs=tuple(None if x is None else replacements.get(x, x) for x in node.inputs))
        is_pure = is_foldable(node.operator) or isinstance(node.operator, ShapeOf)
        # An elementwise op with two readers would no longer fuse into either.
        is_mergeable = is_pure and not isinstance(node.operator, Elementwise)
        key = (node.signature, node.inputs)
        if is_mergeable and first.setdefault(key, node.outputs) != node.outputs:
            replacements.update(zip(node.outputs, first[key]))
        else:
            nodes.append(node)
    return replace(program, nodes=tuple(nodes), outputs=tuple(replacements.get(x, x) for x in program.outputs))
