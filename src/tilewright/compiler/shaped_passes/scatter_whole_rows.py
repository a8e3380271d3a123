"""Lets a ScatterND that lists every element of whole rows list only the rows.

PyTorch's TorchScript exporter writes `cache[layer, :, :stop, :] = x` with an index for each element. Those indices are
a Concat of *planes*, one for each axis of the cache. A plane is a short range, expanded to the *grid* of the updates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.shape_arithmetic import without_sizes
from tilewright.compiler.shaped_passes.views import is_same_shape
from tilewright.ops.movement.indexing import Concat, Gather
from tilewright.ops.movement.scatter import ScatterND
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import Expand
from tilewright.runtime.array import Shape, is_always_one
from tilewright.sizes.size import always_equal


class _Plane(NamedTuple):
    """A plane before it is expanded. Its shape has the grid's rank. The grid's axes are counted from the end."""

    shape: Shape
    value: np.ndarray | None

    def repeats_along(self, axis: int) -> bool:
        if self.value is None:
            return is_always_one(self.shape[axis])
        return bool((self.value == self.value.take([0], axis)).all())

    def counts_along(self, axis: int, length: int) -> bool:
        """Whether the plane holds each position on this axis, from 0 up to `length`."""
        if self.value is None or not always_equal(self.shape[axis], length):
            return False
        return bool((np.moveaxis(self.value, axis, -1) == np.arange(self.value.shape[axis])).all())


def scatter_whole_rows(editor: Editor) -> None:
    for node in editor.visit(ScatterND):
        x, indices, updates = node.reads
        concat = editor.writer(indices, Concat)
        *grid, depth = editor.specs[indices].shape
        if concat is None or 0 in grid or not always_equal(depth, len(concat.reads)):
            continue
        if not all(is_same_shape(editor.specs[plane].shape, (*grid, 1)) for plane in concat.reads):
            continue
        planes = [_before_expanding(editor, plane) for plane in concat.reads]
        count = _whole_axes(planes, tuple(grid), editor.specs[x].shape[: len(planes)])
        if not count:
            continue
        kept = list(concat.reads[:-count])
        for _ in range(count):
            kept = [editor.add(Gather(axis=-2), [plane, np.int64(0)], concat.ops) for plane in kept]
        editor.replace(node, node.operator, [x, editor.add(Concat(axis=-1), kept, concat.ops), updates])


def _before_expanding(editor: Editor, plane: int) -> _Plane:
    grid = editor.specs[plane].shape[:-1]
    source = plane
    shape = grid
    unsqueeze = editor.writer(plane, Reshaping)
    expand = unsqueeze and editor.writer(unsqueeze.reads[0], Expand)
    if expand is not None and is_same_shape(editor.specs[expand.outputs[0]].shape, grid):
        source = expand.reads[0]
        shape = (1,) * (len(grid) - editor.specs[source].rank) + editor.specs[source].shape
    value = without_sizes(editor.specs[source]).value
    return _Plane(shape, None if value is None else value.reshape(shape))


def _whole_axes(planes: Sequence[_Plane], grid: Shape, lengths: Shape) -> int:
    """How many of the last indexed axes, of these `lengths`, the grid's last axes cover in order. One plane stays."""
    for count in range(min(len(planes) - 1, len(grid))):
        axis = -1 - count
        is_whole = always_equal(grid[axis], lengths[axis]) and planes[axis].counts_along(axis, lengths[axis])
        if not is_whole or not all(plane.repeats_along(axis) for plane in planes[:axis]):
            return count
    return min(len(planes) - 1, len(grid))
