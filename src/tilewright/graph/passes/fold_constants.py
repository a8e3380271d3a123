"""Computes the nodes whose inputs are all constant."""

from dataclasses import replace

from tilewright.graph.control_flow import If
from tilewright.graph.inference import MOST_ELEMENTS, infer_node
from tilewright.graph.program import Program
from tilewright.ops.operator import Spec


def fold_constants(program: Program) -> Program:
    specs, nodes = {tensor: Spec.of(value) for tensor, value in program.constants.items()}, []
    for node in program.nodes:
        if not isinstance(node.operator, If) and all(tensor in specs for tensor in node.reads):
            results = infer_node(node, specs, MOST_ELEMENTS)
            if all(result.value is not None for result in results):
                specs.update(zip(node.outputs, results))
                continue
        nodes.append(node)
    constants = {tensor: spec.value for tensor, spec in specs.items() if spec.value is not None}
    return replace(program, nodes=tuple(nodes), constants=constants)
