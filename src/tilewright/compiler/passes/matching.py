"""What the passes that look for a pattern of several nodes share."""

import math
from collections.abc import Callable
from dataclasses import replace

from tilewright.compiler.program import Node, Program
from tilewright.ops.operator import KINDS, Operator
from tilewright.ops.reduction import Reduction


class Match:
    """One attempt to find a pattern, from its last node backward. It remembers the nodes that it has taken."""

    def __init__(self, program: Program, writers: dict[int, int]) -> None:
        self.program, self._writers = program, writers
        self.taken: dict[int, Node] = {}

    def peek(self, tensor: int, *kinds: str) -> Node | None:
        """The node that writes `tensor`, if it is of one of these kinds and broadcasts as NumPy does."""
        node = self.program.nodes[self._writers[tensor]] if tensor in self._writers else None
        if node is None or not any(type(node.operator) is KINDS[kind] for kind in kinds):
            return None
        return node if getattr(node.operator, "auto_broadcast", "numpy") == "numpy" else None

    def take(self, tensor: int, *kinds: str) -> Node | None:
        if (node := self.peek(tensor, *kinds)) is not None:
            self.taken[self._writers[tensor]] = node
        return node

    def number(self, tensor: int) -> float | None:
        """The value of a constant float of rank 0. Any other constant could change a result's shape."""
        value = self.program.constants.get(tensor)
        return float(value) if value is not None and value.ndim == 0 and value.dtype.kind == "f" else None

    def plus(self, tensor: int) -> tuple[int, float]:
        """`tensor` as another one plus a number, which may be 0."""
        node = self.peek(tensor, "Add")
        for x, other in (node.reads, node.reads[::-1]) if node else ():
            if (number := self.number(other)) is not None:
                self.take(tensor, "Add")
                return x, number
        return tensor, 0.0

    def reduction(self, tensor: int, kind: str) -> tuple[int, tuple[int, ...]] | None:
        """The tensor that this is a reduction of, and the axes, which it keeps."""
        node = self.take(tensor, kind)
        if node is None or not isinstance(node.operator, Reduction) or not node.operator.keep_dims:
            return None
        axes = node.operator.axes
        if len(node.reads) > 1:
            value = self.program.constants.get(node.reads[1])
            is_list = value is not None and value.ndim == 1 and value.dtype.kind == "i" and not axes
            axes = tuple(value.tolist()) if value is not None and is_list else ()
        return (node.reads[0], axes) if axes else None

    def is_near(self, number: float, wanted: float) -> bool:
        """Whether they are the same, but for rounding in the type of the constants that have been taken."""
        constants = self.program.constants
        sizes = [constants[x].itemsize for node in self.taken.values() for x in node.reads if x in constants]
        return math.isclose(number, wanted, rel_tol=4e-16 if 8 in sizes else 2e-7)


Finder = Callable[[Match, int], tuple[Operator, int] | None]
"""If a tensor is the end of a pattern, it gives the operator for the whole pattern, and that operator's one input."""


def replace_patterns(program: Program, find: Finder) -> Program:
    """Replace each pattern that `find` knows, unless something else reads a tensor inside it."""
    nodes: list[Node | None] = list(program.nodes)
    writers, readers = program.writers(), program.readers()
    for position in reversed(range(len(nodes))):
        match, last = Match(program, writers), nodes[position]
        if last is None or (found := find(match, last.outputs[0])) is None:
            continue
        inner = [node for place, node in match.taken.items() if place != position]
        if all(reader in match.taken for node in inner for reader in readers[node.outputs[0]]):
            for place in match.taken:
                nodes[place] = None
            ops = tuple(op for place in sorted(match.taken) for op in match.taken[place].ops)
            nodes[position] = Node(found[0], (found[1],), last.outputs, ops)
    return replace(program, nodes=tuple(node for node in nodes if node))
