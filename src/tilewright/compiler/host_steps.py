"""Tells which ops of a program will run in NumPy, before any shape is known."""

from collections.abc import Collection, Iterator

from tilewright.compiler.known_values import known_values
from tilewright.compiler.program import Node, Program
from tilewright.compiler.scheduling import is_scheduled
from tilewright.ops.elementwise import Elementwise


def host_nodes(program: Program, known_inputs: Collection[int] = ()) -> Iterator[Node]:
    """The nodes that have no kernel and are not folded while planning, also those in branches and loops."""
    known = known_values(program, known_inputs)
    for node in program.nodes:
        operator = node.operator
        bodies = [value for value in vars(operator).values() if isinstance(value, Program)]
        is_native = isinstance(operator, Elementwise) or hasattr(operator, "lower") or is_scheduled(operator)
        if not is_native and not known.issuperset(node.outputs):
            yield node
        for body in bodies:
            # A body's last inputs are the outer tensors that it reads, and they keep their ids.
            yield from host_nodes(body, known.intersection(body.inputs))
