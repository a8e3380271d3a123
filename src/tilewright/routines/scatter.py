"""Scatters into a dense array, in place. The updates of one element are applied in their order."""

import math
from collections.abc import Callable

import numpy as np

from tilewright.jit import FLOAT64, INT64
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.sampling import scatter as kernels
from tilewright.routines.elementwise import apply, as_rows, copy, reshaped
from tilewright.routines.reduce import computed, converted
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open, typical

Scatter = Callable[[Array, Array, str | None], None]
"""Takes (out, updates, function), and applies the updates at indices that it already holds."""

# Every task of `scatter_rows` reads all the indices. That pays only if a row takes much longer than its index.
_LEAST_SHARED_ROW_BYTES = 128
_HALF_BITS = 32


def scatter_rows(planner: Planner, indices: Array, out: Array, updates: Array, function: str | None) -> None:
    """Update slices of `out`. The last axis of the indices holds a position on its first axes."""
    depth = indices.shape[-1]
    count = math.prod(indices.shape[:-1])
    length = math.prod(out.shape[depth:])
    row_bytes = typical(length) * out.dtype.itemsize
    each = out.size
    if row_bytes >= _LEAST_SHARED_ROW_BYTES:
        cycles = typical(count) * row_bytes / planner.target.vector_bytes * 2
        each = planner.share(out.size, cycles / typical(out.size), each_thread=1)
    scalars = not is_open(length) and length == 1
    planner.call(
        planner.kernel(kernels.scatter_rows, out.dtype, indices.dtype, depth, function, scalars),
        ceil_div(out.size, each),
        out=out.view((*out.shape[:depth], length)),
        updates=as_rows(planner, updates, (count, length)),
        indices=reshaped(planner, indices, (count, depth)),
        each=each,
    )


def scatter_elements(
    planner: Planner, indices: Array, axis: int, out: Array, updates: Array, function: str | None
) -> None:
    """Update single elements of `out`. Each index is a position along `axis`."""
    # A first axis of size 1 gives even a vector an axis that the tasks can share.
    out, updates, indices = (x.view((1, *x.shape)) for x in (out, updates, indices))
    axis += 1
    shape = typical(indices.shape)
    others = [other for other in range(indices.rank) if other != axis]
    # Tasks that shared the last axis would write to the same cache lines.
    shared_axis = max(others, key=lambda other: shape[other] / (16 if other == indices.rank - 1 else 1))
    each = planner.share(indices.shape[shared_axis], 4 * math.prod(shape) / shape[shared_axis], each_thread=1)
    kernel = planner.kernel(kernels.scatter_elements, out.dtype, indices.dtype, out.rank, axis, shared_axis, function)
    tasks = ceil_div(indices.shape[shared_axis], each)
    planner.call(kernel, tasks, out=out, updates=updates, indices=indices, each=each)


def scatter_runs(planner: Planner, starts: Array, axis: int, out: Array, updates: Array, is_circular: bool) -> None:
    """Replace a run of positions along `axis`, which begins at `starts[item]` for each item of the first axis."""
    heads = (out.shape[0], math.prod(out.shape[1:axis]))
    length = math.prod(out.shape[axis + 1 :])
    rows = math.prod(updates.shape[: axis + 1])
    each = planner.share(rows, 4 + 2 * typical(length) / planner.target.lanes(out.dtype))
    planner.call(
        planner.kernel(kernels.scatter_runs, out.dtype, starts.dtype, is_circular),
        ceil_div(rows, each),
        out=out.view((*heads, out.shape[axis], length)),
        updates=as_rows(planner, updates, (*heads, updates.shape[axis], length)),
        starts=starts,
        each=each,
    )


def scatter_mean(planner: Planner, scatter: Scatter, x: Array, updates: Array, out: Array) -> None:
    """out = the mean of each element of `x` and its updates. The mean of integers is rounded down."""

    def sums(term: Callable[[Array], Array]) -> Array:
        terms = term(x)
        totals = planner.empty(x.shape, terms.dtype)
        copy(planner, terms, totals)
        scatter(totals, term(updates), "add")
        return totals

    def binary(function: str, left: Array, right: Array | int) -> Array:
        operand = right if isinstance(right, Array) else Array.of(np.array(right, left.dtype))
        return computed(planner, Formula.of(function, 2), left, operand)

    wide = FLOAT64 if x.dtype.kind == "f" else INT64
    counts = sums(lambda y: Array.of(np.ones((), wide)).broadcast(y.shape))
    if wide == FLOAT64:
        means = binary("divide", sums(lambda y: converted(planner, y, wide)), counts)
    else:
        # The high and low halves are summed apart, so that no sum overflows. Then comes a long division.
        high = sums(lambda y: converted(planner, binary("shift_right", y, _HALF_BITS), wide))
        low = sums(lambda y: binary("and", converted(planner, y, wide), 2**_HALF_BITS - 1))
        carry = binary("modulo", high, counts)
        high_mean = binary("divide", binary("subtract", high, carry), counts)
        low_mean = binary("divide", binary("add", binary("shift_left", carry, _HALF_BITS), low), counts)
        means = binary("add", binary("shift_left", high_mean, _HALF_BITS), low_mean)
    apply(planner, Formula.of("cast", 1, out.dtype), [means], out)
