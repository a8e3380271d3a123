"""Tells which ops of a program will run in NumPy, before any shape is known."""

from collections.abc import Collection, Iterator

from tilewright.compiler.inference import is_foldable
from tilewright.compiler.program import Node, Program
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.movement.shapes import ShapeOf, SizeOf


def host_nodes(program: Program, known_inputs: Collection[int] = ()) -> Iterator[Node]:
    """The nodes that have no kernel, also in branches and loops. One that reads only shapes is computed in the plan."""
    known = {*program.constants, *known_inputs}
    for node in program.nodes:
        operator = node.operator
        bodies = [value for value in vars(operator).values() if isinstance(value, Program)]
        if isinstance(operator, ShapeOf | SizeOf) or (is_foldable(operator) and known.issuperset(node.reads)):
            known.update(node.outputs)
        elif not bodies and not isinstance(operator, Elementwise) and not hasattr(operator, "lower"):
            yield node
        for body in bodies:
            # A body's last inputs are the outer tensors that it reads, and they keep their ids.
            yield from host_nodes(body, known.intersection(body.inputs))
