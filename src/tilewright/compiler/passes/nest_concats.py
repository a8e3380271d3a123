"""Lets a Concat that repeats an earlier one's inputs read that one's result, which can then be written in its place.

Each layer of a dense block joins all the maps before it. Nested, the Concats share one buffer and copy nothing.
"""

from dataclasses import replace

from tilewright.compiler.program import Program
from tilewright.ops.movement.indexing import Concat


def nest_concats(program: Program) -> Program:
    results: dict[tuple[int, tuple[int | None, ...]], int] = {}
    """Of the Concats so far, by axis and inputs."""
    lengths: set[int] = set()
    nodes = []
    for node in program.nodes:
        if type(node.operator) is Concat:
            axis = node.operator.axis
            inputs = node.inputs
            for length in sorted((length for length in lengths if length < len(inputs)), reverse=True):
                if (axis, inputs[:length]) in results:
                    node = node._replace(inputs=(results[axis, inputs[:length]], *inputs[length:]))
                    break
                if (axis, inputs[-length:]) in results:
                    node = node._replace(inputs=(*inputs[:-length], results[axis, inputs[-length:]]))
                    break
            results[axis, inputs] = node.outputs[0]
            lengths.add(len(inputs))
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))
