"""Picks parts of a tensor by indices that arrive with the data. Each index is tested before it is used."""

import numpy as np

from tilewright.jit import INT64, Builder, Index, Status, Value
from tilewright.kernels.loops import product, share, walk, whole_and_ragged


def checked_position(k: Builder, index: Value, size: Index) -> Value:
    """The index counted from the front. The kernel fails if it is out of range."""
    position = index.astype(INT64)
    if index.dtype.kind == "i":
        position = k.select(position < 0, position + size, position)
    k.fail_if(~position.within(size), Status.BAD_INDEX)
    return position


def gather(k: Builder, dtype: np.dtype, index_type: np.dtype, depth: int, scalars: bool) -> None:
    """out[b, i, :] = x[b, *indices[b, i, :], :], with `depth` indices for each row. A task takes `each` rows.

    With `scalars`, a row is one element.
    """
    x = k.tensor("x", dtype, depth + 2)
    out = k.tensor("out", dtype, 3)
    indices = k.tensor("indices", index_type, 3, contiguous=False)
    each = k.size("each")
    grid = out.shape[:2]
    lanes = k.target.lanes(dtype)
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((batch, row), _):
        positions = [checked_position(k, indices.load(batch, row, axis), x.shape[1 + axis]) for axis in range(depth)]
        source = x[(batch, *positions)]
        destination = out[batch, row]
        if scalars:
            destination.store(0, value=source.load(0))
        else:
            for strip_loop in whole_and_ragged(k, k.index(out.shape[2]), lanes):
                with strip_loop as (start, count):
                    destination.store(start, value=source.vector(start, count=count), count=count)


def gather_elements(k: Builder, dtype: np.dtype, index_type: np.dtype, rank: int, axis: int) -> None:
    """out[..., i, ...] = x[..., indices[..., i, ...], ...], with i on `axis`. A task takes `each` elements."""
    x = k.tensor("x", dtype, rank, contiguous=False)
    out = k.tensor("out", dtype, rank, contiguous=False)
    indices = k.tensor("indices", index_type, rank, contiguous=False)
    each = k.size("each")
    with walk(k, *share(k, k.task, each, product(out.shape)), out.shape) as (index, _):
        position = checked_position(k, indices.load(*index), x.shape[axis])
        out.store(*index, value=x.load(*index[:axis], position, *index[axis + 1 :]))
