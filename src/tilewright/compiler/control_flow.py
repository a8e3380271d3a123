"""The If op, which never runs: once its condition is known, the chosen branch takes its place in the program."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from tilewright.compiler.program import Node, Program
from tilewright.errors import InvalidArgumentError
from tilewright.ops.movement.shapes import Identity
from tilewright.ops.operator import Operator, Spec


class If(Operator, kind="If"):
    """A choice between two programs. Both branches take the inputs that follow the condition."""

    then_branch: Program
    else_branch: Program

    value_inputs = (0,)

    def infer(self, condition: Spec, *captured: Spec) -> list[Spec]:
        raise AssertionError("an If is inlined before shapes are inferred")

    def output_count(self) -> int:
        return min(len(self.then_branch.outputs), len(self.else_branch.outputs))


def is_met(node: Node, condition: Spec) -> bool:
    if condition.value is None or condition.value.size != 1 or condition.dtype.kind != "b":
        raise InvalidArgumentError(f"{node}: the condition is {condition.dtype}{list(condition.shape)}, not one bool.")
    return bool(condition.value.item())


def inline(program: Program, decisions: Mapping[int, bool]) -> Program:
    """The program with the If at each position replaced by one of its branches."""
    nodes = list[Node]()
    constants = dict(program.constants)
    fresh = count(program.unused_id())
    for position, node in enumerate(program.nodes):
        if position not in decisions:
            nodes.append(node)
            continue
        assert isinstance(node.operator, If)
        branch = node.operator.then_branch if decisions[position] else node.operator.else_branch
        ids = dict(zip(branch.inputs, node.reads[1:])) | dict(zip([*branch.constants, *branch.writers()], fresh))
        constants |= {ids[tensor]: value for tensor, value in branch.constants.items()}
        for inner in branch.nodes:
            inputs = tuple(None if tensor is None else ids[tensor] for tensor in inner.inputs)
            nodes.append(inner._replace(inputs=inputs, outputs=tuple(ids[tensor] for tensor in inner.outputs)))
        nodes += (
            Node(Identity(), (ids[inner],), (outer,), node.ops) for inner, outer in zip(branch.outputs, node.outputs)
        )
    return replace(program, nodes=tuple(nodes), constants=constants)
