"""The op If: a jump in the schedule, unless shapes alone decide it. Each template then has only the chosen branch."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from tilewright.compiler.inference import FEW_ELEMENTS, MOST_ELEMENTS, ValueBudget, infer_node, is_foldable
from tilewright.compiler.known_values import known_values
from tilewright.compiler.program import Node, Program
from tilewright.compiler.shape_arithmetic import pinned
from tilewright.errors import InvalidArgumentError
from tilewright.ops.movement.shapes import Identity, ShapeOf, SizeOf
from tilewright.ops.operator import Operator, Spec


class If(Operator, kind="If"):
    """Both branches take the inputs that follow the condition."""

    then_branch: Program
    else_branch: Program

    value_inputs = (0,)

    @property
    def branches(self) -> tuple[Program, Program]:
        return self.then_branch, self.else_branch

    def infer(self, condition: Spec, *captured: Spec) -> list[Spec]:
        raise AssertionError("an If is inlined before shapes are inferred")

    def output_count(self) -> int:
        return min(len(self.then_branch.outputs), len(self.else_branch.outputs))


def can_be_folded(node: Node, known: Collection[int], tensors: Collection[int]) -> bool:
    """Whether a node can be part of a unit. An If can if its condition is `known`, and neither branch needs a cut.

    `tensors` are the values that are certainly not sequences, which a unit cannot hold. Each output of a branch must be
    one of those, or be computed in that branch.
    """
    if not isinstance(node.operator, If):
        return not node.operator.is_dynamic
    if node.reads[0] not in known:
        return False
    for branch in node.operator.branches:
        captured = list(zip(branch.inputs, node.reads[1:]))
        inner_known = known_values(branch, [own for own, outer in captured if outer in known])
        inner_tensors = inner_known.union(own for own, outer in captured if outer in tensors)
        for each in branch.nodes:
            is_planned = inner_known.issuperset(each.outputs) or can_be_folded(each, inner_known, inner_tensors)
            if not is_planned or not inner_known.issuperset(each.value_reads):
                return False
            if not isinstance(each.operator, Identity) or inner_tensors.issuperset(each.reads):
                inner_tensors.update(each.outputs)
        if not inner_tensors.issuperset(branch.outputs):
            return False
    return True


def value_reads(node: Node) -> list[int]:
    """The inputs whose values must be known before a node can be planned. An If has those of its branches too."""
    reads = node.value_reads
    if isinstance(node.operator, If):
        for branch in node.operator.branches:
            needed = needed_values(branch.nodes)
            reads += [outer for own, outer in zip(branch.inputs, node.reads[1:]) if own in needed]
    return reads


def needed_values(nodes: Sequence[Node], results: Collection[int] = ()) -> set[int]:
    """The tensors whose values have to be known to plan these nodes as one unit, and to fold the `results`."""
    needed = set(results)
    for node in reversed(nodes):
        operator = node.operator
        is_folded = operator.is_dynamic or is_foldable(operator) and not needed.isdisjoint(node.outputs)
        if is_folded and not isinstance(operator, ShapeOf | SizeOf):
            needed.update(node.reads)
        needed.update(value_reads(node))
    return needed


def decisions(program: Program, inputs: Sequence[Spec]) -> tuple[bool, ...]:
    """The condition of each If that a unit meets on these inputs, in running order. Open sizes get their guards."""
    choices: list[bool] = []
    last = max((number for number, node in enumerate(program.nodes) if isinstance(node.operator, If)), default=None)
    if last is not None:
        _infer_through_branches(program, program.nodes[: last + 1], inputs, choices)
    return tuple(choices)


def _infer_through_branches(
    program: Program, nodes: Sequence[Node], inputs: Sequence[Spec], choices: list[bool]
) -> dict[int, Spec]:
    """The specs of the tensors of `nodes`, following only the chosen branches. Each choice is added to `choices`."""
    specs = {tensor: Spec.of(value) for tensor, value in program.constants.items()} | dict(zip(program.inputs, inputs))
    needed = needed_values(program.nodes)
    budget = ValueBudget()
    for node in nodes:
        if isinstance(node.operator, If):
            choices.append(_is_met(node, pinned(specs[node.reads[0]])))
            branch = node.operator.branches[not choices[-1]]
            inner = _infer_through_branches(branch, branch.nodes, [specs[x] for x in node.reads[1:]], choices)
            results = [inner[tensor] for tensor in branch.outputs]
        else:
            sets_shape = node.operator.is_dynamic or not needed.isdisjoint(node.outputs)
            results = infer_node(node, specs, MOST_ELEMENTS if sets_shape else FEW_ELEMENTS, sets_shape)
            budget.spend(node, results)
        specs.update(zip(node.outputs, results))
    return specs


def _is_met(node: Node, condition: Spec) -> bool:
    if condition.value is None or condition.value.size != 1 or condition.dtype.kind != "b":
        raise InvalidArgumentError(f"{node}: the condition is {condition.dtype}{list(condition.shape)}, not one bool.")
    return bool(condition.value.item())


def inline(program: Program, choices: Sequence[bool]) -> Program:
    """The program with each If replaced by the branch that `decisions` gave."""
    nodes: list[Node] = []
    constants = dict(program.constants)
    fresh = count(program.unused_id())
    remaining = iter(choices)

    def add(node: Node) -> None:
        if not isinstance(node.operator, If):
            nodes.append(node)
            return
        branch = bound(node.operator.branches[not next(remaining)], node.reads[1:], {}, fresh)
        constants.update(branch.constants)
        for inner in branch.nodes:
            add(inner)
        nodes.extend(Node(Identity(), (own,), (outer,), node.ops) for own, outer in zip(branch.outputs, node.outputs))

    for node in program.nodes:
        add(node)
    return replace(program, nodes=tuple(nodes), constants=constants)


def bound(body: Program, captured: Sequence[int], constants: Mapping[int, np.ndarray], fresh: Iterator[int]) -> Program:
    """A branch or a loop's body, whose last inputs become the outer tensors `captured`. All others get fresh ids.

    The captured tensors among the `constants` become the body's constants, so that weights are folded and packed once.
    """
    own_inputs = body.inputs[: len(body.inputs) - len(captured)]
    ids = dict(zip([*own_inputs, *body.constants, *body.writers()], fresh))
    ids.update(zip(body.inputs[len(own_inputs) :], captured))
    nodes = tuple(node.renamed(ids) for node in body.nodes)
    inputs = (*(ids[tensor] for tensor in own_inputs), *dict.fromkeys(x for x in captured if x not in constants))
    values = {ids[tensor]: value for tensor, value in body.constants.items()}
    values.update((tensor, constants[tensor]) for tensor in captured if tensor in constants)
    return Program(nodes, inputs, tuple(ids[tensor] for tensor in body.outputs), values)
