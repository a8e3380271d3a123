"""Counts and lists the elements that are not zero. A task takes one piece, of `each` elements."""

from collections.abc import Iterator

import numpy as np

from tilewright.jit import BOOL, INT64, Builder, Index, Value, View
from tilewright.kernels.loops import share, whole_and_ragged

# The elements that are tested at once, whatever their type. `mask_bits` needs at least 8.
_STRIP = 16


def count_nonzero(k: Builder, dtype: np.dtype) -> None:
    """counts[piece] = how many elements of that piece of `x` are not zero."""
    x = k.tensor("x", dtype, 1)
    counts = k.tensor("counts", INT64, 1)
    each = k.size("each")
    count = k.variable(0)
    for _, bits in _strips(k, x, each):
        count.value += k.intrinsic("ctpop", bits)
    counts.store(k.task, value=count.value)


def total_count(k: Builder) -> None:
    """total[0] = the sum of the `counts`."""
    counts = k.tensor("counts", INT64, 1)
    total = k.tensor("total", INT64, 1)
    total.store(0, value=sum_of_first(k, counts, counts.shape[0]))


def list_nonzero(k: Builder, dtype: np.dtype, rank: int) -> None:
    """out[:, n] = the index, in `shape`, of the nth element of `x` that is not zero. `counts` are `count_nonzero`'s."""
    x = k.tensor("x", dtype, 1)
    counts = k.tensor("counts", INT64, 1)
    out = k.tensor("out", INT64, 2, contiguous=False)
    shape = k.sizes("shape", rank)
    each = k.size("each")
    listed = k.variable(sum_of_first(k, counts, k.task))
    for start, bits in _strips(k, x, each):
        left = k.variable(bits)
        with k.repeat() as leave_if:
            # The second test matters only if another thread has written to an input since it was counted.
            leave_if(left.value.equals(0) | (listed.value >= out.shape[1]))
            for axis, position in enumerate(k.unravel(start + k.trailing_zeros(left.value), shape)):
                out.store(axis, listed.value, value=position)
            listed.value += 1
            left.value &= left.value - 1


def sum_of_first(k: Builder, counts: View, length: Index) -> Value:
    total = k.variable(0)
    with k.loop(length) as number:
        total.value += counts.load(number)
    return total.value


def _strips(k: Builder, x: View, each: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over the task's piece. Each step gives a strip's start, and a bit for each element that is not zero."""
    first, stop = share(k, k.task, each, x.shape[0])
    for strip_loop in whole_and_ragged(k, stop - first, _STRIP):
        with strip_loop as (start, count):
            values = x.vector(first + start, count=count, lanes=_STRIP)
            yield first + start, k.mask_bits(values.astype(BOOL)).astype(INT64)
