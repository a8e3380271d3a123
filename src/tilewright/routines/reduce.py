"""Reductions, scans and softmax over the axes of an array in any layout."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64
from tilewright.kernels.elementwise.formula import Formula, result_type
from tilewright.kernels.reductions import reduce as kernels
from tilewright.kernels.reductions import value_range as range_kernel
from tilewright.routines.elementwise import apply, as_rows, with_rows
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open, typical

# Four sums at a time hide the latency of an addition.
_VECTORS = 4
# On maps of 28x28, a second stage cost more than it saved.
_LARGE_MAP_PIXELS = 2048
# A row of up to this many vectors is held in registers.
_MOST_ROW_VECTORS = 8
_SHIFTED_EXP = Formula.of("subtract", 2).then(Formula.of("exp"))
_SHIFTED_LOG = Formula.of("log").then(Formula.of("add", 2))


class Fold(NamedTuple):
    """A tensor with its axes in `order`, seen as [outer, length, columns], whose middle axis is to be reduced."""

    order: Shape
    outer: int
    length: int
    columns: int
    reduced_shape: Shape

    @classmethod
    def of(cls, x: Array, axes: Collection[int]) -> "Fold":
        order = [axis for axis in x.order if x.shape[axis] != 1]
        # Kept axes that lie inside every reduced one run along the vector.
        cut = max((place + 1 for place, axis in enumerate(order) if axis in axes), default=0)
        outer = [axis for axis in range(x.rank) if x.shape[axis] == 1] + [a for a in order[:cut] if a not in axes]
        parts = outer, [axis for axis in order if axis in axes], order[cut:]
        count, length, columns = (math.prod(x.shape[axis] for axis in part) for part in parts)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return cls(tuple(axis for part in parts for axis in part), count, length, columns, shape)

    def source(self, planner: Planner, x: Array) -> Array:
        """`x` with a contiguous last axis: a matrix if there is one column, and else of rank 3."""
        shape = (self.outer, self.length) if self.columns == 1 else (self.outer, self.length, self.columns)
        return as_rows(planner, x.transposed(self.order), shape)

    def result(self, planner: Planner, dtype: np.dtype) -> tuple[Array, Array]:
        """New memory for the totals, and a view of it as [outer, columns]."""
        out = planner.empty(self.reduced_shape, dtype, self.order)
        return out, out.transposed(self.order).view((self.outer, self.columns))


def slab_axis(x: Array, axes: Collection[int]) -> int | None:
    """If a large map is reduced to its channels, the axis whose slabs are best reduced apart, and then together.

    The channels alone make too few tasks, and each of those would read a part of every pixel.
    """
    fold = Fold.of(x, axes)
    reduced = [axis for axis in x.order if axis in axes and typical(x.shape[axis]) > 1]
    is_large = typical(fold.length) >= _LARGE_MAP_PIXELS
    return reduced[0] if is_large and len(reduced) > 1 and typical(fold.columns) > 1 else None


def row_vectors(planner: Planner, length: int, dtype: np.dtype) -> int | None:
    """How many vectors hold a short row, or None for a long one. Loops over a short row cost more than its work."""
    lanes = planner.target.lanes(dtype)
    return None if is_open(length) or not 0 < length <= _MOST_ROW_VECTORS * lanes else ceil_div(int(length), lanes)


def computed(planner: Planner, formula: Formula, x: Array, *others: Array) -> Array:
    """formula(x, *others), in new memory with the shape and layout of `x`."""
    out = planner.empty(x.shape, result_type(formula, tuple(y.dtype for y in (x, *others))), x.order)
    apply(planner, formula, (x, *others), out)
    return out


def converted(planner: Planner, x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else computed(planner, Formula.of("cast", 1, dtype), x)


def reduce(
    planner: Planner,
    x: Array,
    axes: Collection[int],
    function: str,
    *,
    term: str = "identity",
    mean: bool = False,
    dtype: np.dtype | None = None,
) -> Array:
    """Fold term(x) over `axes` with add, multiply, maximum or minimum, in `dtype` if given. The axes keep size 1."""
    dtype = x.dtype if dtype is None else dtype
    if dtype.kind == "f" and function != "multiply" and (slabs := slab_axis(x, axes)) is not None:
        x = _reduce_once(planner, x, set(axes) - {slabs}, function, term, mean, dtype)
        return _reduce_once(planner, x, [slabs], function, "identity", mean, dtype)
    return _reduce_once(planner, x, axes, function, term, mean, dtype)


def _reduce_once(
    planner: Planner, x: Array, axes: Collection[int], function: str, term: str, mean: bool, dtype: np.dtype
) -> Array:
    fold = Fold.of(x, axes)
    lanes = planner.target.lanes(dtype)
    out, totals = fold.result(planner, dtype)
    if fold.columns == 1:
        kernel = planner.kernel(kernels.reduce_rows, x.dtype, dtype, function, term, mean)
        units = fold.outer
        cycles = 4 * typical(fold.length) / lanes + 20
    else:
        kernel = planner.kernel(kernels.reduce_columns, x.dtype, dtype, function, term, mean, _VECTORS)
        units = fold.outer * ceil_div(fold.columns, _VECTORS * lanes)
        cycles = _VECTORS * typical(fold.length)
    each = planner.share(units, cycles)
    planner.call(kernel, ceil_div(units, each), x=fold.source(planner, x), out=totals, each=each)
    return out


def value_range(planner: Planner, x: Array) -> Array:
    """Two numbers: how far below 0 the elements reach, and how far above. NaN is left out."""
    x = x.transposed(x.order)
    rows = x.reshaped((1, x.size)) or as_rows(planner, x, (math.prod(x.shape[:-1]), x.shape[-1]))
    rows = with_rows(planner, rows)
    lanes = planner.target.lanes(x.dtype)
    strips = rows.shape[0] * ceil_div(rows.shape[1], range_kernel.STRIP)
    each = planner.share(strips, 2 * min(typical(rows.shape[1]), range_kernel.STRIP) / lanes + 10)
    by_lane = planner.empty((2, ceil_div(strips, each), range_kernel.VECTORS * lanes), x.dtype)
    planner.call(planner.kernel(range_kernel.value_range, x.dtype), by_lane.shape[1], x=rows, out=by_lane, each=each)
    return reduce(planner, by_lane, (1, 2), "maximum").view((2,))


def log_sum_exp(planner: Planner, x: Array, axes: Collection[int]) -> Array:
    """log(sum(exp(x))) over `axes`. The largest value is subtracted first, so that no exponential overflows."""
    largest = computed(planner, Formula.of("finite_or_zero"), reduce(planner, x, axes, "maximum"))
    total = reduce(planner, computed(planner, _SHIFTED_EXP, x, largest), axes, "add")
    return computed(planner, _SHIFTED_LOG, total, largest)


def locate(planner: Planner, x: Array, axis: int, function: str, *, last: bool = False) -> Array:
    """Where the maximum or minimum lies along `axis`, which stays with size 1. NaN counts as the extreme."""
    fold = Fold.of(x, [axis])
    lanes = kernels.locate_lanes(planner.target.vector_bytes, x.dtype)
    out, positions = fold.result(planner, INT64)
    if fold.columns == 1:
        kernel = kernels.locate_in_rows
        units = fold.outer
        cycles = 8 * typical(fold.length) / lanes + 40
    else:
        kernel = kernels.locate_in_columns
        units = fold.outer * ceil_div(fold.columns, lanes)
        cycles = 8 * typical(fold.length)
    each = planner.share(units, cycles)
    compiled = planner.kernel(kernel, x.dtype, function, last)
    planner.call(compiled, ceil_div(units, each), x=fold.source(planner, x), out=positions, each=each)
    return out


def scan(planner: Planner, x: Array, axis: int, function: str, *, exclusive: bool, reverse: bool) -> Array:
    """The running totals along `axis`."""
    fold = Fold.of(x, [axis])
    result = planner.empty(x.shape, x.dtype, fold.order)
    shape = (fold.outer, fold.length, fold.columns)
    x = fold.source(planner, x).view(shape)
    out = result.transposed(fold.order).view(shape)
    if reverse:
        x, out = (array.sliced(1, fold.length - 1, -1, -1) for array in (x, out))
    lanes = planner.target.lanes(x.dtype) if fold.columns > 1 else 1
    units = fold.outer * ceil_div(fold.columns, lanes)
    each = planner.share(units, 4 * typical(fold.length))
    kernel = planner.kernel(kernels.scan, x.dtype, function, exclusive, lanes)
    planner.call(kernel, ceil_div(units, each), x=x, out=out, each=each)
    return result


def softmax(planner: Planner, x: Array, out: Array, *, logarithm: bool, may_be_masked: bool = False) -> None:
    """The softmax along the last axis of the matrix `x`."""
    each = planner.share(x.shape[0], 20 * typical(x.shape[1]) / planner.target.lanes(x.dtype) + 60)
    if logarithm:
        kernel = planner.kernel(kernels.log_softmax, x.dtype)
    elif vectors := row_vectors(planner, x.shape[1], x.dtype):
        kernel = planner.kernel(kernels.short_softmax, x.dtype, may_be_masked, vectors)
    else:
        kernel = planner.kernel(kernels.softmax, x.dtype, may_be_masked)
    planner.call(kernel, ceil_div(x.shape[0], each), x=x, out=out, each=each)
