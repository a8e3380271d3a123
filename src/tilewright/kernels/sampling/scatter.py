"""Updates parts of a tensor in place, by indices that arrive with the data. Each index is tested before it is used.

One task applies all the updates of an element, in their order. So no result depends on the number of tasks.
"""

import numpy as np

from tilewright.jit import INT64, Builder, Index, Status, Value, View
from tilewright.kernels.elementwise.functions import FUNCTIONS
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import dot, nest, product, share, walk, whole_and_ragged
from tilewright.kernels.sampling.gather import checked_position


def scatter_rows(
    k: Builder, dtype: np.dtype, index_type: np.dtype, depth: int, function: str | None, scalars: bool
) -> None:
    """out[*indices[i, :], :] = function(itself, updates[i, :]), with `depth` indices for each row.

    Every task reads all the indices, and updates only the rows that start in its `each` elements of the dense `out`.
    Without a function, an update replaces its row. With `scalars`, a row is one element.
    """
    out = k.tensor("out", dtype, depth + 1)
    updates = k.tensor("updates", dtype, 2)
    indices = k.tensor("indices", index_type, 2, contiguous=False)
    each = k.size("each")
    with k.loop(indices.shape[0]) as row:
        positions = tuple(checked_position(k, indices.load(row, axis), out.shape[axis]) for axis in range(depth))
        with k.when((dot(positions, out.strides) - k.task * each).within(each)):
            if scalars:
                _update(k, function, out[positions], (0,), updates.load(row, 0))
            else:
                _update_row(k, function, out[positions], updates[row])


def scatter_elements(
    k: Builder, dtype: np.dtype, index_type: np.dtype, rank: int, axis: int, shared_axis: int, function: str | None
) -> None:
    """out[..., indices[..., i, ...], ...] = function(itself, updates[..., i, ...]), with i on `axis`.

    A task takes `each` positions of `shared_axis`, which is another axis.
    """
    out = k.tensor("out", dtype, rank, contiguous=False)
    updates = k.tensor("updates", dtype, rank, contiguous=False)
    indices = k.tensor("indices", index_type, rank, contiguous=False)
    start, stop = share(k, k.task, k.size("each"), indices.shape[shared_axis])
    slab = list(indices.shape)
    slab[shared_axis] = stop - start
    with nest(k, slab) as index:
        index[shared_axis] += start
        position = checked_position(k, indices.load(*index), out.shape[axis])
        _update(k, function, out, (*index[:axis], position, *index[axis + 1 :]), updates.load(*index))


def scatter_runs(k: Builder, dtype: np.dtype, index_type: np.dtype, is_circular: bool) -> None:
    """out[item, head, starts[item] + i, :] = updates[item, head, i, :]. A task takes `each` rows of the updates."""
    out = k.tensor("out", dtype, 4)
    updates = k.tensor("updates", dtype, 4)
    starts = k.tensor("starts", index_type, 1, contiguous=False)
    each = k.size("each")
    grid = updates.shape[:3]
    size = out.shape[2]
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((item, head, step), _):
        start = starts.load(item).astype(INT64)
        if is_circular:
            position = (start % size + size + step) % size
        else:
            k.fail_if(~start.within(size - grid[2] + 1), Status.BAD_INDEX)
            position = start + step
        _update_row(k, None, out[item, head, position], updates[item, head, step])


def _update_row(k: Builder, function: str | None, row: View, updates: View) -> None:
    for strip_loop in whole_and_ragged(k, k.index(row.shape[0]), k.target.lanes(row.dtype)):
        with strip_loop as (start, count):
            _update(k, function, row, (start,), updates.vector(start, count=count), count)


def _update(
    k: Builder, function: str | None, out: View, index: tuple[Index, ...], value: Value, count: Value | None = None
) -> None:
    if function is not None:
        value = FUNCTIONS[function](VectorMath(k), out.vector(*index, count=count, lanes=value.lanes), value)
    out.store(*index, value=value, count=count)
