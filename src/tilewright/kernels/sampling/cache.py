"""Appends a step's keys or values to a decoder's cache."""

import numpy as np

from tilewright.jit import INT64, Builder, Status
from tilewright.kernels.loops import copy_row, product, share, walk


def append_to_cache(k: Builder, dtype: np.dtype) -> None:
    """out[item, head] = the first `starts[item]` rows of `past`, then all the rows of `new`, and then zeros.

    The other rows of `past` are not read. Each of the `last_places` must be below `total`. A task takes `each` rows of
    `out`.
    """
    past = k.tensor("past", dtype, 4)
    new = k.tensor("new", dtype, 4)
    starts = k.tensor("starts", INT64, 1, contiguous=False)
    last_places = k.tensor("last_places", INT64, 2, contiguous=False)
    out = k.tensor("out", dtype, 4)
    total = k.size("total")
    each = k.size("each")
    *grid, depth = out.shape
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((item, head, place), _):
        start = starts.load(item)
        stop = start + new.shape[2]
        k.fail_if(~start.within(past.shape[2] + 1) | (stop > out.shape[2]), Status.BAD_INDEX)
        k.fail_if(~last_places.load(item, 0).within(total), Status.BAD_INDEX)
        row = out[item, head, place]
        with k.when(place < stop):
            copy_row(k, past[item, head, place].where(place < start, new[item, head, place - start]), row, depth)
        with k.when(place >= stop), k.loop(0, depth, k.target.lanes(dtype)) as channel:
            row.store(channel, value=k.zeros(dtype), count=depth - channel)
