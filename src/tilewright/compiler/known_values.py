"""Finds the tensors whose values are known while planning, so that no run has to compute them."""

from collections.abc import Collection

from tilewright.compiler.inference import is_foldable
from tilewright.compiler.program import Program
from tilewright.ops.movement.shapes import ShapeOf, SizeOf
from tilewright.ops.selection import Counting
from tilewright.sizes.classes import is_fixed


def known_values(program: Program, given: Collection[int] = (), *, with_shapes: bool = True) -> set[int]:
    """The constants, the `given` tensors, and every tensor that can be folded from them.

    `with_shapes` adds what can be folded from shapes, which are known once a tensor's unit is planned. Without it,
    the result is what is known before there is any input.
    """
    known = {*program.constants, *given}
    deferred = _deferred_selections(program, given)
    for node in program.nodes:
        if isinstance(node.operator, ShapeOf | SizeOf):
            is_known = with_shapes
        else:
            is_known = is_foldable(node.operator) and known.issuperset(node.reads) and node.outputs[0] not in deferred
        if is_known:
            known.update(node.outputs)
    return known


def _deferred_selections(program: Program, given: Collection[int]) -> set[int]:
    """The results of ops like NonZero on a tensor that is cut or grown to an open size, such as a slice of a constant.

    They could be computed while planning. But that would pin the size, and a lowering costs far more than a cut.
    """
    varying = {x for x in program.inputs if x in given or not is_fixed(program.stated_shapes.get(x))}
    resized = set[int]()
    deferred = set[int]()
    for node in program.nodes:
        if varying.isdisjoint(node.reads):
            continue
        varying.update(node.outputs)
        reads_resized = not resized.isdisjoint(node.reads) and not isinstance(node.operator, ShapeOf | SizeOf)
        if reads_resized or not varying.isdisjoint(node.value_reads):
            resized.update(node.outputs)
        if reads_resized and (node.operator.is_dynamic or isinstance(node.operator, Counting)):
            deferred.update(node.outputs)
    return deferred
