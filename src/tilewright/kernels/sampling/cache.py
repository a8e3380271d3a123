"""Appends a step's keys or values to a decoder's cache."""

import numpy as np

from tilewright.jit import INT64, Builder, Status
from tilewright.kernels.loops import copy_row, pieces, share, whole_and_ragged

PIECE_PLACES = 64
"""A piece is so many places of one head. Finding and checking it takes about as long as writing one of them."""


def append_to_cache(k: Builder, dtype: np.dtype) -> None:
    """out[item, head] = the first `starts[item]` rows of `past`, then all the rows of `new`, and then zeros.

    The other rows of `past` are not read. Each of the `last_places` must be below `total`. A task takes `each` pieces.
    """
    past = k.tensor("past", dtype, 4)
    new = k.tensor("new", dtype, 4)
    starts = k.tensor("starts", INT64, 1, contiguous=False)
    last_places = k.tensor("last_places", INT64, 2, contiguous=False)
    out = k.tensor("out", dtype, 4)
    total = k.size("total")
    each = k.size("each")
    batch, heads, places, depth = out.shape
    head_pieces = pieces(places, PIECE_PLACES)
    with k.loop(*share(k, k.task, each, head_pieces * batch * heads)) as number:
        item, head, piece = k.unravel(number, (batch, heads, head_pieces))
        first, end = share(k, piece, k.index(PIECE_PLACES), places)
        new_start = starts.load(item)
        new_end = new_start + new.shape[2]
        k.fail_if(~new_start.within(past.shape[2] + 1) | (new_end > places), Status.BAD_INDEX)
        k.fail_if(~last_places.load(item, 0).within(total), Status.BAD_INDEX)
        rows = out[item, head]
        with k.loop(first, k.minimum(end, new_start)) as place:
            copy_row(k, past[item, head, place], rows[place], depth)
        with k.loop(k.maximum(first, new_start), k.minimum(end, new_end)) as place:
            copy_row(k, new[item, head, place - new_start], rows[place], depth)
        with k.loop(k.maximum(first, new_end), end) as place:
            for strip_loop in whole_and_ragged(k, k.index(depth), k.target.lanes(dtype)):
                with strip_loop as (channel, count):
                    rows.store(place, channel, value=k.zeros(dtype), count=count)
