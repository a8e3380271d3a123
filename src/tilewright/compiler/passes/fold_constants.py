"""Computes the nodes whose inputs are all constant."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tilewright.compiler.control_flow import If
from tilewright.compiler.inference import MOST_BYTES, MOST_ELEMENTS, infer_node, value_bytes
from tilewright.compiler.program import Node, Program
from tilewright.ops.operator import Spec

# Dequantising makes 4 bytes of each one, and may be written as three or four ops.
_GROWTH = 16
_WIDEST_ELEMENT = 8


def fold_constants(program: Program, keep: Callable[[Node, Mapping[int, Spec]], bool] | None = None) -> Program:
    """What would exceed the budget of memory is left to the kernels. So is a node that `keep` picks by its inputs."""
    specs = {tensor: Spec.of(value) for tensor, value in program.constants.items()}
    nodes = []
    room = MOST_BYTES + _GROWTH * value_bytes(specs.values())
    for node in program.nodes:
        is_constant = not isinstance(node.operator, If) and all(tensor in specs for tensor in node.reads)
        if is_constant and not (keep and keep(node, specs)):
            results = infer_node(node, specs, min(MOST_ELEMENTS, room // _WIDEST_ELEMENT))
            if all(result.value is not None for result in results):
                specs.update(zip(node.outputs, results))
                room -= value_bytes(results)
                continue
        nodes.append(node)
    constants = {tensor: spec.value for tensor, spec in specs.items() if spec.value is not None}
    return replace(program, nodes=tuple(nodes), constants=constants)
