"""Finds how much of a program can be planned from its inputs' shapes, and which inputs' values that takes."""

from collections.abc import Collection
from typing import NamedTuple

from tilewright.compiler.control_flow import If
from tilewright.compiler.inference import is_foldable
from tilewright.compiler.program import Node, Program
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.indexing import Concat
from tilewright.ops.shapes import Reshaping, ShapeOf, SizeOf

# Their inputs are no larger than their result. An input that reaches a shape only through these is small too.
_KEEPS_SIZE = (Elementwise, Reshaping, Concat)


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
    writers, wanted = program.writers(), set(pinned)
    for position in first.later:
        for tensor in program.nodes[position].value_reads:
            wanted |= _small_sources(program, writers, first.known, tensor)
    return first if wanted == first.pinned else _sweep(program, wanted)


def _sweep(program: Program, pinned: set[int]) -> Staging:
    result = Staging(pinned, {*program.constants, *pinned}, [], set())
    waiting: set[int] = set()
    for position, node in enumerate(program.nodes):
        is_ready = waiting.isdisjoint(node.reads) and result.known.issuperset(node.value_reads)
        if isinstance(node.operator, If) and result.known.issuperset(node.value_reads):
            result.decidable.append(position)
        if is_ready and _has_known_value(node, result.known):
            result.known.update(node.outputs)
        elif not is_ready or node.operator.is_dynamic or isinstance(node.operator, If):
            result.later.add(position)
            waiting.update(node.outputs)
    return result


def _has_known_value(node: Node, known: set[int]) -> bool:
    return isinstance(node.operator, ShapeOf | SizeOf) or is_foldable(node.operator) and known.issuperset(node.reads)


def _small_sources(program: Program, writers: dict[int, int], known: set[int], tensor: int) -> set[int]:
    """The inputs that would make `tensor` known, if they are sure to be small. Otherwise none."""
    seen, pending = set(), [tensor]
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
