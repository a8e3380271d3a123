"""Lets the readers of an Identity read its input, so that it stands in the way of no fusion."""

from tilewright.compiler.editor import Editor
from tilewright.ops.movement.shapes import Identity


def remove_identities(editor: Editor) -> None:
    for node in editor.visit(Identity):
        editor.replace_uses(node.outputs[0], node.reads[0])
