"""Lets the readers of an Identity read its input, so that it stands in the way of no fusion."""

from dataclasses import replace

from tilewright.compiler.program import Program
from tilewright.ops.movement.shapes import Identity


def remove_identities(program: Program) -> Program:
    sources: dict[int, int] = {}
    nodes = []
    for node in program.nodes:
        node = node._replace(
            inputs=tuple(None if tensor is None else sources.get(tensor, tensor) for tensor in node.inputs)
        )
        if isinstance(node.operator, Identity):
            sources[node.outputs[0]] = node.reads[0]
        else:
            nodes.append(node)
    return replace(
        program, nodes=tuple(nodes), outputs=tuple(sources.get(tensor, tensor) for tensor in program.outputs)
    )
