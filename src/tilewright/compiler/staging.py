"""Finds how much of a program can be planned from its inputs' shapes, and which inputs' values that takes."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from tilewright.compiler.control_flow import If
from tilewright.compiler.inference import is_foldable
from tilewright.compiler.known_values import known_values
from tilewright.compiler.program import Node, Program
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.movement.shapes import Reshaping
from tilewright.sizes.classes import is_fixed

# These ops' inputs are no larger than their results. So an input that reaches a shape only through them is small.
_KEEPS_SIZE = (Elementwise, Reshaping, Concat)
_CUTS_IN_A_PIECE = 8


class Staging(NamedTuple):
    """How a program divides into its first stage and the rest."""

    pinned: set[int]
    """The inputs whose values a plan is made for."""
    known: set[int]
    """The tensors whose values are then known while planning."""
    decidable: list[int]
    """The positions of the Ifs whose condition is known while planning."""
    later: set[int]
    """The positions of the nodes that have to wait: for an If, or for data that sets a shape."""


def find_staging(program: Program, pinned: Collection[int] = ()) -> Staging:
    """The first stage, with the `pinned` inputs, and any other small ones whose values would settle a shape."""
    first = _staging_with(program, set(pinned))
    writers = program.writers()
    wanted = set(pinned)
    for position in first.later:
        for tensor in program.nodes[position].value_reads:
            wanted |= _small_sources(program, writers, first.known, tensor)
    return first if wanted == first.pinned else _staging_with(program, wanted)


def worth_pinning(program: Program, known: Collection[int]) -> set[int]:
    """The inputs with `known` values that can settle a shape. To pin any other would only multiply the plans."""
    known = known_values(program, set(known).intersection(program.inputs))
    wanted: set[int] = set()
    for node in reversed(program.nodes):
        passes_on = known.issuperset(node.outputs) and is_foldable(node.operator)
        if (passes_on or isinstance(node.operator, _KEEPS_SIZE)) and not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
        wanted.update(node.value_reads)
    return wanted.intersection(known, program.inputs)


def with_fixed_shapes(program: Program, staging: Staging) -> Program:
    """The program, stating which tensors have the same shape in every run. They may become inputs of a later stage."""
    stated = program.stated_shapes
    fixed = {x for x in program.inputs if is_fixed(stated.get(x)) and x not in staging.pinned}.union(program.constants)
    made: list[int] = []
    for position, node in enumerate(program.nodes):
        if position not in staging.later and fixed.issuperset(node.reads):
            fixed.update(node.outputs)
            made += node.outputs
    return replace(program, stated_shapes={**stated, **dict.fromkeys(made, "fixed")})


def cut_into_series(program: Program, staging: Staging) -> list[Program]:
    """The program as pieces that run in turn, each with only a few cuts that wait for one another."""
    depths = dict[int, int]()
    known = known_values(program, staging.pinned)
    groups: dict[int, list[Node]] = {}
    for node in program.nodes:
        is_cut = node.operator.is_dynamic or isinstance(node.operator, If) or not known.issuperset(node.value_reads)
        depth = max((depths.get(tensor, 0) for tensor in node.reads), default=0) + (1 if is_cut else 0)
        depths.update(dict.fromkeys(node.outputs, depth))
        groups.setdefault(max(depth - 1, 0) // _CUTS_IN_A_PIECE, []).append(node)
    if len(groups) == 1:
        return [program]

    pieces = list[Program]()
    wanted = set[int]()
    for _, nodes in sorted(groups.items(), reverse=True):
        made = {tensor for node in nodes for tensor in node.outputs}
        outputs = tuple(sorted(made & wanted)) if pieces else program.outputs
        needed = sorted({*outputs, *(tensor for node in nodes for tensor in node.reads)} - made)
        constants = {tensor: program.constants[tensor] for tensor in needed if tensor in program.constants}
        inputs = tuple(tensor for tensor in needed if tensor not in constants)
        pieces.append(replace(program, nodes=tuple(nodes), inputs=inputs, outputs=outputs, constants=constants))
        wanted.update(inputs)
    return pieces[::-1]


def _staging_with(program: Program, pinned: set[int]) -> Staging:
    known = known_values(program, pinned)
    decidable = []
    later = set[int]()
    waiting = set[int]()
    for position, node in enumerate(program.nodes):
        is_branch = isinstance(node.operator, If)
        if is_branch and known.issuperset(node.value_reads):
            decidable.append(position)
        is_ready = waiting.isdisjoint(node.reads) and known.issuperset(node.value_reads)
        needs_data = node.operator.is_dynamic and not known.issuperset(node.outputs)
        if is_branch or needs_data or not is_ready:
            later.add(position)
            waiting.update(node.outputs)
            # The shape of a tensor that waits is known only in a later stage.
            known.difference_update(node.outputs)
    return Staging(pinned, known, decidable, later)


def _small_sources(program: Program, writers: dict[int, int], known: set[int], tensor: int) -> set[int]:
    """The inputs that would make `tensor` known, if they are sure to be small. Otherwise none."""
    seen = set()
    pending = [tensor]
    while pending:
        tensor = pending.pop()
        if tensor in known or tensor in seen:
            continue
        seen.add(tensor)
        if tensor in writers:
            node = program.nodes[writers[tensor]]
            if not isinstance(node.operator, _KEEPS_SIZE):
                return set()
            pending += node.reads
    return seen.difference(writers)
