"""Turns a chain of reshapes and transposes that could take several copies into one that takes at most one.

MobileViT's patches are such a chain. Each axis is cut into the factors that the chain never separates. The chain then
only permutes those: it is a reshape that splits axes, which is always a view, a transpose, and one more reshape.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.compiler.shaped_passes.views import VIEWS, reshaped, transposed, views_before
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import StaticTranspose
from tilewright.runtime.array import Shape, is_always_one
from tilewright.sizes.size import always_equal


class Factor(NamedTuple):
    """One factor of the size of an axis of the chain's input."""

    origin: tuple[int, ...]
    """The axis, and then 0 for the outer part or 1 for the inner part of each cut. Origins sort in row-major order."""
    size: int


Axes = list[list[Factor]]
"""The factors of each axis of a tensor, outermost first."""


def compose_views(editor: Editor) -> None:
    for node in editor.visit(VIEWS):
        reader = editor.only_reader(node.outputs[0])
        if reader is None or not isinstance(reader.operator, VIEWS):
            _compose(editor, [*views_before(editor, node.reads[0]), node])


def _compose(editor: Editor, views: Sequence[Node]) -> None:
    x = views[0].reads[0]
    if sum(isinstance(view.operator, Reshaping) for view in views) < 2 or 0 in editor.specs[x].shape:
        return
    axes: Axes = [
        [] if is_always_one(size) else [Factor((axis,), size)] for axis, size in enumerate(editor.specs[x].shape)
    ]
    merges = 0
    for view in views:
        if isinstance(view.operator, StaticTranspose):
            axes = [axes[axis] for axis in view.operator.axes(len(axes))]
            continue
        regrouped = _regrouped(axes, editor.specs[view.outputs[0]].shape)
        if regrouped is None:
            return
        merges += _merges_axes(axes, regrouped)
        axes = regrouped
    if merges < 2:
        return
    factors = [factor for axis in axes for factor in axis]
    origins = sorted(factor.origin for factor in factors)
    sizes = dict(factors)
    x = reshaped(editor, x, tuple(sizes[origin] for origin in origins), views[0])
    x = transposed(editor, x, tuple(origins.index(factor.origin) for factor in factors), views[0])
    editor.add(Reshaping(), [x], tuple(op for view in views for op in view.ops), views[-1].outputs[0])


def _regrouped(axes: Sequence[Sequence[Factor]], shape: Shape) -> Axes | None:
    """The axes after a reshape, or None if one of them would end inside a factor that it does not divide."""
    pending = [factor for axis in axes for factor in axis]
    regrouped: Axes = []
    for size in shape:
        regrouped.append([])
        while not is_always_one(size):
            if not pending:
                return None
            factor = pending.pop(0)
            if not always_equal(size % factor.size, 0):
                if not always_equal(factor.size % size, 0):
                    return None
                pending.insert(0, Factor((*factor.origin, 1), factor.size // size))
                factor = Factor((*factor.origin, 0), size)
            regrouped[-1].append(factor)
            size //= factor.size
    return None if pending else regrouped


def _merges_axes(before: Axes, after: Axes) -> bool:
    """Whether some axis after a reshape has factors from two axes before it. Only then can it need a copy."""
    old_axis = {factor.origin: number for number, axis in enumerate(before) for factor in axis}

    def source(origin: tuple[int, ...]) -> int:
        return old_axis[origin] if origin in old_axis else source(origin[:-1])

    return any(len({source(factor.origin) for factor in axis}) > 1 for axis in after)
