"""Computes the nodes whose inputs are all constant."""

from collections.abc import Callable, Mapping

from tilewright.compiler.control_flow import If
from tilewright.compiler.editor import Editor
from tilewright.compiler.inference import MOST_BYTES, MOST_ELEMENTS, infer_node, value_bytes
from tilewright.compiler.program import Node
from tilewright.ops.operator import Spec

# Dequantising makes 4 bytes of each one, and may be written as three or four ops.
_GROWTH = 16
_WIDEST_ELEMENT = 8


def fold_constants(editor: Editor, keep: Callable[[Node, Mapping[int, Spec]], bool] | None = None) -> None:
    """A result that would exceed the budget of memory is left to the kernels. So is a node that `keep` picks."""
    specs = {tensor: Spec.of(value) for tensor, value in editor.constants.items()}
    room = MOST_BYTES + _GROWTH * value_bytes(specs.values())
    for node in editor.visit():
        is_constant = not isinstance(node.operator, If) and all(tensor in specs for tensor in node.reads)
        if not is_constant or (keep and keep(node, specs)):
            continue
        results = infer_node(node, specs, min(MOST_ELEMENTS, room // _WIDEST_ELEMENT))
        values = [result.value for result in results if result.value is not None]
        if len(values) == len(results):
            specs.update(zip(node.outputs, results))
            room -= value_bytes(results)
            for tensor, value in zip(node.outputs, values):
                editor.set_constant(tensor, value)
