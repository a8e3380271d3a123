"""Takes views out of the way of fusion."""

import math
from collections.abc import Sequence

from tilewright.compiler.inference import as_seen_by
from tilewright.compiler.program import Node
from tilewright.compiler.shape_arithmetic import unless_settled
from tilewright.compiler.shaped_passes.editor import ShapedEditor
from tilewright.ops.checks import inverse, permuted
from tilewright.ops.elementwise import Binary, Elementwise, Unary
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.operator import Spec
from tilewright.ops.sampling.resize import Resizing, Stretches
from tilewright.runtime.array import Shape, is_always_one
from tilewright.sizes.size import always_equal

# An op that moves above a chain of views copies the chain, so long ones would take quadratic time.
_MOST_VIEWS = 8


def skip_identity(editor: ShapedEditor, node: Node) -> None:
    """Drop a reshape or a resize that changes nothing. Exporters write them, because they serve other shapes."""
    if not isinstance(node.operator, Reshaping | Resizing) or node.outputs[0] in editor.program.outputs:
        return
    x = node.reads[0]
    result = node.outputs[0]
    if not is_same_shape(editor.specs[x].shape, editor.specs[result].shape):
        return
    if isinstance(node.operator, Reshaping) or all(each.is_identity for each in stretches(editor, node).values()):
        editor.alias(result, x)


def hoist_above_views(editor: ShapedEditor, node: Node) -> None:
    """Turn f(view(x)) into view(f(x)), where the elementwise f can then join the kernel that writes x."""
    if not isinstance(node.operator, Unary | Binary) or getattr(node.operator, "auto_broadcast", "") == "none":
        return
    result = editor.specs[node.outputs[0]]
    whole = [x for x in node.reads if is_same_shape(editor.specs[x].shape, result.shape)]
    if any(_takes_followers(editor, x) for x in whole):
        return
    for source in whole:
        views = views_before(editor, source)
        if not views or not _takes_followers(editor, views[0].reads[0]):
            continue
        top = views[0].reads[0]
        above = [top if x == source else _seen_above(editor, x, views) for x in node.reads]
        inputs = [x for x in above if x is not None]
        if len(inputs) < len(above):
            continue
        latest = editor.add(node.operator, inputs, Spec(result.dtype, editor.specs[top].shape), node.ops)
        for view in views:
            seen = node.outputs[0] if view is views[-1] else Spec(result.dtype, editor.specs[view.outputs[0]].shape)
            latest = editor.add(view.operator, (latest, *view.inputs[1:]), seen, view.ops)
        return


def is_view(node: Node | None) -> bool:
    return node is not None and isinstance(node.operator, Reshaping | StaticTranspose)


def views_before(editor: ShapedEditor, tensor: int) -> list[Node]:
    """The reshapes and transposes that lead to a tensor and to nothing else, in running order."""
    views: list[Node] = []
    while len(views) < _MOST_VIEWS and (node := editor.sole_writer(tensor)) is not None and is_view(node):
        views.insert(0, node)
        tensor = node.reads[0]
    return views


def reshaped(editor: ShapedEditor, x: int, shape: Shape, origin: Node) -> int:
    """`x` in another shape. The new node counts as a part of `origin`."""
    return x if is_same_shape(editor.specs[x].shape, shape) else editor.add_view(Reshaping(), x, shape, origin.ops)


def transposed(editor: ShapedEditor, x: int, order: Shape, origin: Node) -> int:
    spec = editor.specs[x]
    if order == tuple(range(spec.rank)):
        return x
    return editor.add_view(StaticTranspose(order=order), x, permuted(spec.shape, order), origin.ops)


def stretches(editor: ShapedEditor, resize: Node) -> Stretches:
    assert isinstance(resize.operator, Resizing)
    inputs = [None if x is None else unless_settled(editor.specs[x]) for x in resize.inputs]
    return resize.operator.stretches(editor.specs[resize.reads[0]].shape, *as_seen_by(resize.operator, inputs)[1:])


def is_same_shape(shape: Shape, other: Shape) -> bool:
    return len(shape) == len(other) and all(map(always_equal, shape, other))


def _takes_followers(editor: ShapedEditor, tensor: int) -> bool:
    """Whether the one reader of a tensor, if it is elementwise, fuses with its writer."""
    node = editor.sole_writer(tensor)
    if node is None or len(node.outputs) > 1:
        return False
    if isinstance(node.operator, MatMul):
        return editor.is_constant(node.reads[1])  # Any other may be a part of an attention, which has no epilogue.
    return isinstance(node.operator, Elementwise) or node.operator.takes_epilogue


def _seen_above(editor: ShapedEditor, operand: int, views: Sequence[Node]) -> int | None:
    """An operand that broadcasts to the result of the views, as one for their input, if that takes no copy."""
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
