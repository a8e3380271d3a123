"""Common subexpression elimination, of small constants and of nodes that do the same to the same inputs."""

from collections.abc import Hashable

from tilewright.compiler.editor import Editor
from tilewright.compiler.inference import SMALL_ELEMENTS, is_foldable
from tilewright.compiler.program import Node
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.movement.shapes import ShapeOf


def merge_duplicates(editor: Editor) -> None:
    """Exporters repeat shape arithmetic wherever it is used, and every new input size would pay for each copy."""
    first_constants: dict[Hashable, int] = {}
    for tensor, value in editor.constants.items():
        if value.size <= SMALL_ELEMENTS:
            first = first_constants.setdefault((value.dtype, value.shape, value.tobytes()), tensor)
            if first != tensor:
                editor.replace_uses(tensor, first)
    first_nodes: dict[Hashable, Node] = {}
    for node in editor.visit():
        is_pure = is_foldable(node.operator) or isinstance(node.operator, ShapeOf)
        # An elementwise op with two readers would no longer fuse into either.
        if is_pure and not isinstance(node.operator, Elementwise):
            earlier = first_nodes.setdefault((node.signature, node.inputs), node)
            if earlier is not node:
                for tensor, same in zip(node.outputs, earlier.outputs):
                    editor.replace_uses(tensor, same)
