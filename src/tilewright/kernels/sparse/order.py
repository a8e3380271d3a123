"""Finds how far COO entries are in order already, and moves rows of values by a known order."""

import numpy as np

from tilewright.jit import INT64, Builder, Status, Value, View
from tilewright.kernels.loops import share, whole_and_ragged
from tilewright.kernels.reductions.reduce import Reducer


def ordered_axes(k: Builder, dtype: np.dtype) -> None:
    """out[task] = the `sorted_axes` of the task's entries."""
    indices = k.tensor("indices", dtype, 2)
    out = k.tensor("out", dtype, 1)
    chunk = k.size("chunk")
    out.store(k.task, value=sorted_axes(k, indices, *share(k, k.task, chunk, indices.shape[1] - 1)))


def sorted_axes(k: Builder, indices: View, start: Value, stop: Value) -> Value:
    """The number of leading axes by which the entries from `start` to `stop`, inclusive, are sorted.

    It is one more than the rank if they are sorted by every axis, and no two are equal.
    """
    dtype = indices.dtype
    rank = k.index(indices.shape[0])
    lanes = k.target.lanes(dtype)
    rising = (rank + 1).astype(dtype).splat(lanes)
    fewest = k.variable(rising)
    for strip_loop in whole_and_ragged(k, stop - start, lanes):
        with strip_loop as (offset, count):
            # The first axis on which two neighbours differ decides, so it is looked at last.
            axes = k.variable(rank.astype(dtype).splat(lanes))
            with k.loop(rank) as step:
                axis = rank - 1 - step
                this, following = (indices.vector(axis, start + offset + ahead, count=count) for ahead in (0, 1))
                axes.value = k.select(following > this, rising, axes.value)
                axes.value = k.select(following < this, axis.astype(dtype), axes.value)
            found = axes.value if count is None else k.select(k.first_lanes(count, lanes), axes.value, rising)
            fewest.value = k.minimum(fewest.value, found)
    return Reducer(k, "minimum", dtype).across(fewest.value).lane(0)


def move_rows(k: Builder, index: np.dtype, word: np.dtype, wide: bool, inverse: bool) -> None:
    """out[i] = x[order[i]], or the inverse: out[order[i]] = x[i]. Unless they are `wide`, rows are one word."""
    x = k.tensor("x", word, 2)
    out = k.tensor("out", word, 2)
    order = k.tensor("order", index, 1)
    chunk = k.size("chunk")
    with k.loop(*share(k, k.task, chunk, order.shape[0])) as position:
        other = order.load(position).astype(INT64)
        k.fail_if(~other.within(order.shape[0]), Status.BAD_INDEX)
        source, destination = (x[position], out[other]) if inverse else (x[other], out[position])
        if wide:
            for strip_loop in whole_and_ragged(k, k.index(x.shape[1]), k.target.lanes(word)):
                with strip_loop as (start, count):
                    destination.store(start, value=source.vector(start, count=count), count=count)
        else:
            destination.store(0, value=source.load(0))
