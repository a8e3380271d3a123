"""Tells which ops of a program will run in NumPy, before any shape is known."""

from collections.abc import Collection, Iterator

from tilewright.compiler.known_values import known_values
from tilewright.compiler.program import Node, Program
from tilewright.ops.elementwise import Elementwise


def host_nodes(program: Program, known_inputs: Collection[int] = ()) -> Iterator[Node]:
    """The nodes that have no kernel and are not folded while planning, also those in branches and loops."""
    known = known_values(program, known_inputs)
    for node in program.nodes:
        operator = node.operator
        bodies = [value for value in vars(operator).values() if isinstance(value, Program)]
        has_kernel = isinstance(operator, Elementwise) or hasattr(operator, "lower")
        if not bodies and not has_kernel and not known.issuperset(node.outputs):
            yield node
        for body in bodies:
            # A body's last inputs are the outer tensors that it reads, and they keep their ids.
            yield from host_nodes(body, known.intersection(body.inputs))
