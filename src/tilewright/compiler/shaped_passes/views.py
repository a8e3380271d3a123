"""Takes views out of the way of fusion."""

import math
from collections.abc import Sequence

from tilewright.compiler.editor import Editor
from tilewright.compiler.inference import as_seen_by
from tilewright.compiler.program import Node
from tilewright.compiler.shape_arithmetic import unless_settled
from tilewright.ops.casts import TypeCast
from tilewright.ops.checks import inverse, permuted
from tilewright.ops.elementwise import Binary, Elementwise, Unary
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.operator import Spec
from tilewright.ops.sampling.resize import Resizing, Stretches
from tilewright.runtime.array import Shape, is_always_one
from tilewright.sizes.size import always_equal

VIEWS = (Reshaping, StaticTranspose)
# An op that moves above a chain of views copies the chain, so long ones would take quadratic time.
_MOST_VIEWS = 8


def skip_identities(editor: Editor) -> None:
    """Drop each reshape, resize or cast that changes nothing. Models have them to serve other shapes and types."""
    outputs = set(editor.outputs)
    for node in editor.visit(Reshaping | Resizing | TypeCast):
        result = node.outputs[0]
        if result not in outputs and _is_identity(editor, node):
            editor.replace_uses(result, node.reads[0])


def _is_identity(editor: Editor, node: Node) -> bool:
    x = editor.specs[node.reads[0]]
    if isinstance(node.operator, TypeCast):
        return bool(node.operator.output_type == x.dtype)
    if not is_same_shape(x.shape, editor.specs[node.outputs[0]].shape):
        return False
    return isinstance(node.operator, Reshaping) or all(each.is_identity for each in stretches(editor, node).values())


def hoist_above_views(editor: Editor) -> None:
    """Turn f(view(x)) into view(f(x)), where the elementwise f can then join the kernel that writes x."""
    for node in editor.visit(Unary | Binary):
        if getattr(node.operator, "auto_broadcast", "") == "none":
            continue
        shape = editor.specs[node.outputs[0]].shape
        whole = [x for x in node.reads if is_same_shape(editor.specs[x].shape, shape)]
        if any(_takes_followers(editor, x) for x in whole):
            continue
        chains = [views_before(editor, x) for x in whole]
        # All are judged first, because a failed attempt leaves views of the other input until the turn ends.
        for views in [views for views in chains if views and _takes_followers(editor, views[0].reads[0])]:
            if _hoist(editor, node, views):
                break


def _hoist(editor: Editor, node: Node, views: Sequence[Node]) -> bool:
    """Move an elementwise node above the views that give one of its inputs, unless the other input needs a copy."""
    top = views[0].reads[0]
    above = [top if x == views[-1].outputs[0] else _seen_above(editor, x, views) for x in node.reads]
    if None in above:
        return False
    dtype = editor.specs[node.outputs[0]].dtype
    latest = editor.add(node.operator, above, node.ops, Spec(dtype, editor.specs[top].shape))
    for view in views:
        output = node.outputs[0] if view is views[-1] else Spec(dtype, editor.specs[view.outputs[0]].shape)
        latest = editor.add(view.operator, (latest, *view.inputs[1:]), view.ops, output)
    return True


def views_before(editor: Editor, tensor: int) -> list[Node]:
    """The reshapes and transposes that lead to a tensor and to nothing else, in running order."""
    views: list[Node] = []
    while len(views) < _MOST_VIEWS and (node := editor.sole_writer(tensor, VIEWS)):
        views.insert(0, node)
        tensor = node.reads[0]
    return views


def reshaped(editor: Editor, x: int, shape: Shape, origin: Node) -> int:
    """`x` in another shape. The new node counts as a part of `origin`."""
    return x if is_same_shape(editor.specs[x].shape, shape) else editor.add_view(Reshaping(), x, shape, origin.ops)


def transposed(editor: Editor, x: int, order: Shape, origin: Node) -> int:
    spec = editor.specs[x]
    if order == tuple(range(spec.rank)):
        return x
    return editor.add_view(StaticTranspose(order=order), x, permuted(spec.shape, order), origin.ops)


def stretches(editor: Editor, resize: Node) -> Stretches:
    assert isinstance(resize.operator, Resizing)
    inputs = [None if x is None else unless_settled(editor.specs[x]) for x in resize.inputs]
    return resize.operator.stretches(editor.specs[resize.reads[0]].shape, *as_seen_by(resize.operator, inputs)[1:])


def is_same_shape(shape: Shape, other: Shape) -> bool:
    return len(shape) == len(other) and all(map(always_equal, shape, other))


def _takes_followers(editor: Editor, tensor: int) -> bool:
    """Whether the one reader of a tensor, if it is elementwise, fuses with its writer."""
    node = editor.sole_writer(tensor)
    if node is None or len(node.outputs) > 1:
        return False
    if isinstance(node.operator, MatMul):
        return editor.is_constant(node.reads[1])  # Else it may become an attention, which takes none.
    return isinstance(node.operator, Elementwise) or node.operator.takes_epilogue


def _seen_above(editor: Editor, operand: int, views: Sequence[Node]) -> int | None:
    """An operand that broadcasts to the views' result, rearranged to fit their input. None if that takes a copy."""
    if is_always_one(math.prod(editor.specs[operand].shape)):
        return reshaped(editor, operand, (), views[-1])
    for view in reversed(views):
        before = editor.specs[view.reads[0]].shape
        after = editor.specs[view.outputs[0]].shape
        shape = (1,) * (len(after) - editor.specs[operand].rank) + editor.specs[operand].shape
        if isinstance(view.operator, StaticTranspose):
            order = inverse(view.operator.axes(len(after)))
            operand = transposed(editor, reshaped(editor, operand, shape, view), order, view)
        elif all(map(is_always_one, shape[:-1])) and is_same_shape(before[-1:], shape[-1:]):
            operand = reshaped(editor, operand, shape[-1:], view)
        elif is_same_shape(shape, after) and len(before) > len(after):
            operand = reshaped(editor, operand, before, view)
        else:
            return None
    return operand
