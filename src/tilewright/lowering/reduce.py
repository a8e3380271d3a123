"""Reductions and softmax over the axes of an array in any layout."""

import math
from collections.abc import Collection

from tilewright.kernels import reduce as kernels
from tilewright.lowering.elementwise import as_rows
from tilewright.runtime.array import Array
from tilewright.runtime.memory import ceil_div
from tilewright.runtime.planner import Planner

# Four sums at a time hide the latency of an addition.
_VECTORS = 4


def reduce(planner: Planner, x: Array, axes: Collection[int], function: str, *, mean: bool = False) -> Array:
    """Fold `axes` with add, multiply, maximum or minimum. They stay, with size 1."""
    order = [axis for axis in x.order if x.shape[axis] != 1]
    # Kept axes that lie inside every reduced one run along the vector.
    cut = max((place + 1 for place, axis in enumerate(order) if axis in axes), default=0)
    outer = [axis for axis in range(x.rank) if x.shape[axis] == 1] + [axis for axis in order[:cut] if axis not in axes]
    middle, inner = [axis for axis in order if axis in axes], order[cut:]
    count, length, columns = (math.prod(x.shape[axis] for axis in part) for part in (outer, middle, inner))

    order = [*outer, *middle, *inner]
    out = planner.empty([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype, order)
    x, totals, lanes = x.transposed(order), out.transposed(order).view((count, columns)), planner.target.lanes(x.dtype)
    if columns == 1:
        kernel = planner.kernel(kernels.reduce_rows, x.dtype, function, mean)
        x, units, cycles = as_rows(planner, x, (count, length)), count, 4 * length / lanes + 20
    else:
        kernel = planner.kernel(kernels.reduce_columns, x.dtype, function, mean, _VECTORS)
        x = as_rows(planner, x, (count, length, columns))
        units, cycles = count * ceil_div(columns, _VECTORS * lanes), _VECTORS * length
    each = planner.share(units, cycles)
    planner.call(kernel, ceil_div(units, each), x=x, out=totals, each=each)
    return out


def softmax(planner: Planner, x: Array, out: Array, *, logarithm: bool) -> None:
    """The softmax along the last axis of the matrix `x`."""
    each = planner.share(x.shape[0], 20 * x.shape[1] / planner.target.lanes(x.dtype) + 60)
    kernel = planner.kernel(kernels.softmax, x.dtype, logarithm)
    planner.call(kernel, ceil_div(x.shape[0], each), x=x, out=out, each=each)
