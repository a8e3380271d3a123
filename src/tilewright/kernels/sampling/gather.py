"""Picks parts of a tensor by indices that arrive with the data. Each index is tested before it is used."""

import numpy as np

from tilewright.jit import INT64, Builder, Index, Status, Value
from tilewright.kernels.loops import copy_row, product, share, walk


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
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((batch, row), _):
        positions = [checked_position(k, indices.load(batch, row, axis), x.shape[1 + axis]) for axis in range(depth)]
        source = x[(batch, *positions)]
        destination = out[batch, row]
        if scalars:
            destination.store(0, value=source.load(0))
        else:
            copy_row(k, source, destination, out.shape[2])


def gather_elements(k: Builder, dtype: np.dtype, index_type: np.dtype, rank: int, axis: int) -> None:
    """out[..., i, ...] = x[..., indices[..., i, ...], ...], with i on `axis`. A task takes `each` elements."""
    x = k.tensor("x", dtype, rank, contiguous=False)
    out = k.tensor("out", dtype, rank, contiguous=False)
    indices = k.tensor("indices", index_type, rank, contiguous=False)
    each = k.size("each")
    with walk(k, *share(k, k.task, each, product(out.shape)), out.shape) as (index, _):
        position = checked_position(k, indices.load(*index), x.shape[axis])
        out.store(*index, value=x.load(*index[:axis], position, *index[axis + 1 :]))


def reverse_sequences(k: Builder, dtype: np.dtype, index_type: np.dtype) -> None:
    """out[item, time, :] = x[item, lengths[item] - 1 - time, :], and x itself past that length. A task takes `each`."""
    x = k.tensor("x", dtype, 3)
    out = k.tensor("out", dtype, 3)
    lengths = k.tensor("lengths", index_type, 1, contiguous=False)
    each = k.size("each")
    grid = out.shape[:2]
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((item, time), _):
        length = lengths.load(item).astype(INT64)
        k.fail_if(~length.within(grid[1] + 1), Status.BAD_INDEX)
        copy_row(k, x[item, k.select(time < length, length - 1 - time, time)], out[item, time], out.shape[2])
