"""Drops the nodes and constants that no output depends on."""

from dataclasses import replace

from tilewright.compiler.program import Program


def remove_unused(program: Program) -> Program:
    needed = set(program.outputs)
    nodes = []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.reads)
    constants = {tensor: value for tensor, value in program.constants.items() if tensor in needed}
    return replace(program, nodes=tuple(reversed(nodes)), constants=constants)
