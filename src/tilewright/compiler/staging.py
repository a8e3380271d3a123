"""Finds how much of a program can be planned from its inputs' shapes, and which inputs' values that takes."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from tilewright.compiler.control_flow import If
from tilewright.compiler.inference import is_foldable
from tilewright.compiler.program import Node, Program
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.movement.shapes import Reshaping, ShapeOf, SizeOf
from tilewright.sizes.classes import is_fixed

# Their inputs are no larger than their result. An input that reaches a shape only through these is small too.
_KEEPS_SIZE = (Elementwise, Reshaping, Concat)
_CUTS_IN_A_PIECE = 8


class Staging(NamedTuple):
    pinned: set[int]
    """The inputs whose values a plan is made for."""
    known: set[int]
    """The tensors whose values are then known while planning."""
    decidable: list[int]
    """The positions of the Ifs with such a condition."""
    later: set[int]
    """The positions of the nodes that have to wait: for an If, or for data that sets a shape."""


def find_staging(program: Program, pinned: Collection[int] = ()) -> Staging:
    first = _sweep(program, set(pinned))
    writers = program.writers()
    wanted = set(pinned)
    for position in first.later:
        for tensor in program.nodes[position].value_reads:
            wanted |= _small_sources(program, writers, first.known, tensor)
    return first if wanted == first.pinned else _sweep(program, wanted)


def worth_pinning(program: Program, known: Collection[int]) -> set[int]:
    """Those of the inputs with `known` values that can settle a shape. Others would only multiply the plans."""
    known = _sweep_values(program, set(known).intersection(program.inputs))
    wanted: set[int] = set()
    for node in reversed(program.nodes):
        passes_on = known.issuperset(node.outputs) and is_foldable(node.operator)
        if (passes_on or isinstance(node.operator, _KEEPS_SIZE)) and not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
        wanted.update(node.value_reads)
    return wanted.intersection(known, program.inputs)


def _sweep_values(program: Program, pinned: set[int]) -> set[int]:
    """The tensors whose values are known while the stage that they fall in is planned."""
    known = {*program.constants, *pinned}
    deferred = _deferred_selections(program, pinned)
    for node in program.nodes:
        if _has_known_value(node, known) and node.outputs[0] not in deferred:
            known.update(node.outputs)
    return known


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
    known = _sweep_values(program, staging.pinned)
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


def _sweep(program: Program, pinned: set[int]) -> Staging:
    result = Staging(pinned, {*program.constants, *pinned}, [], set())
    waiting = set[int]()
    deferred = _deferred_selections(program, pinned)
    for position, node in enumerate(program.nodes):
        is_ready = waiting.isdisjoint(node.reads) and result.known.issuperset(node.value_reads)
        if isinstance(node.operator, If) and result.known.issuperset(node.value_reads):
            result.decidable.append(position)
        if is_ready and _has_known_value(node, result.known) and node.outputs[0] not in deferred:
            result.known.update(node.outputs)
        elif not is_ready or node.operator.is_dynamic or isinstance(node.operator, If):
            result.later.add(position)
            waiting.update(node.outputs)
    return result


def _deferred_selections(program: Program, pinned: set[int]) -> set[int]:
    """The results of ops like NonZero on a tensor that is cut or grown to an open size, such as a slice of a constant.

    They could be computed while planning. But that would pin the size, and a lowering costs far more than a cut.
    """
    varying = {x for x in program.inputs if x in pinned or not is_fixed(program.stated_shapes.get(x))}
    resized = set[int]()
    deferred = set[int]()
    for node in program.nodes:
        if varying.isdisjoint(node.reads):
            continue
        varying.update(node.outputs)
        reads_resized = not resized.isdisjoint(node.reads) and not isinstance(node.operator, ShapeOf | SizeOf)
        if reads_resized or not varying.isdisjoint(node.value_reads):
            resized.update(node.outputs)
        if reads_resized and node.operator.is_dynamic:
            deferred.update(node.outputs)
    return deferred


def _has_known_value(node: Node, known: set[int]) -> bool:
    return isinstance(node.operator, ShapeOf | SizeOf) or is_foldable(node.operator) and known.issuperset(node.reads)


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
