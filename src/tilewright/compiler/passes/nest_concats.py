"""Lets a Concat that repeats the inputs of an earlier Concat read the earlier result, which is then written in place.

Each layer of a dense block joins all the maps before it. Nested, the Concats share one buffer and copy nothing.
"""

from tilewright.compiler.editor import Editor
from tilewright.ops.movement.indexing import Concat


def nest_concats(editor: Editor) -> None:
    results: dict[tuple[int, tuple[int | None, ...]], int] = {}
    """The result of each Concat so far, by its axis and its inputs."""
    lengths: set[int] = set()
    for node in editor.visit(Concat):
        if type(node.operator) is not Concat:
            continue
        axis = node.operator.axis
        inputs = node.inputs
        for length in (length for length in reversed(range(1, len(inputs))) if length in lengths):
            if (axis, inputs[:length]) in results:
                editor.replace(node, node.operator, [results[axis, inputs[:length]], *inputs[length:]])
                break
            if (axis, inputs[-length:]) in results:
                editor.replace(node, node.operator, [*inputs[:-length], results[axis, inputs[-length:]]])
                break
        results[axis, inputs] = node.outputs[0]
        lengths.add(len(inputs))
