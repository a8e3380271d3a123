"""Normalises an array over any axes, along whichever of its axes is contiguous."""

from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT64
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.kernels.reductions import normalise as kernels
from tilewright.routines.elementwise import apply
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.reduce import Fold, computed, reduce, row_vectors, slab_axis
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

# Each vector has a sum, a sum of squares and an origin: 12 of the 16 registers that every target has.
_VECTORS = 4
_SUBTRACT = Formula.of("subtract", 2)
_STANDARDISE = _SUBTRACT.then(_SUBTRACT).then(Formula.of("multiply", 2))
"""(x - the rounded mean - the remainder of the mean) * factor."""
_SPREAD = Formula.of("squared_difference", 2).then(Formula.of("add", 2))


class Moments(NamedTuple):
    """A mean and a variance, in float64. The reduced axes stay, with size 1."""

    mean: Array
    variance: Array


def normalise(
    planner: Planner, x: Array, out: Array, axes: Collection[int], epsilon: float, epilogue: Epilogue, *, centred: bool
) -> Moments:
    """out = epilogue((x - mean) / sqrt(variance + epsilon)). Unless it is `centred`, the mean is taken to be 0."""
    fold = Fold.of(x, axes)
    if fold.columns == 1 and x.size:
        matrices = [_as_matrix(array.broadcast(x.shape), fold) for array in (x, out, *epilogue.operands)]
        rows = [matrix for matrix in matrices if matrix is not None]
        if len(rows) == len(matrices) and rows[0].strides[1] == rows[1].strides[1] == 1:
            return _moments(planner, x, fold, centred, epsilon, (rows[1], Epilogue(epilogue.formula, tuple(rows[2:]))))

    # A channels-last group norm has its kept axis between reduced ones. Each channel then gets its own moments first.
    order = [axis for axis in x.order if x.shape[axis] != 1]
    inner = list(takewhile(axes.__contains__, reversed(order)))
    outer = [axis for axis in order if axis in axes and axis not in inner]
    if inner and outer:
        parts = _moments_by_slab(planner, x, outer, centred)
        moments = _merged(planner, parts, inner)
    else:
        parts = moments = _moments_by_slab(planner, x, axes, centred)
    # Repeating the statistics for each channel keeps the last pass's rows long.
    mean, remainder, factor = (planner.empty(parts.mean.shape, x.dtype, x.order) for _ in range(3))
    narrow = Formula.of("cast", 1, x.dtype)
    inverse_deviation = Formula.of("affine", 1, 1.0, epsilon).then(Formula.of("fixed_power", 1, -0.5))
    apply(planner, narrow, [moments.mean], mean)
    apply(planner, _remainder(x.dtype), [moments.mean], remainder)
    apply(planner, inverse_deviation.then(narrow), [moments.variance], factor)
    formula, operands = epilogue.after(_STANDARDISE, mean, remainder, factor)
    apply(planner, formula, (x, *operands), out)
    return moments


def _remainder(dtype: np.dtype) -> Formula:
    """What rounding a float64 to `dtype` leaves out."""
    exact, rounded, widened, difference = range(4)
    terms = (
        Term("cast", (exact,), (dtype,)),
        Term("cast", (rounded,), (FLOAT64,)),
        Term("subtract", (exact, widened)),
        Term("cast", (difference,), (dtype,)),
    )
    return Formula(1, terms)


def _as_matrix(x: Array, fold: Fold) -> Array | None:
    matrix = x.transposed(fold.order).reshaped((fold.outer, fold.length))
    return matrix if matrix is not None and matrix.strides[1] in (0, 1) else None


def _moments_by_slab(planner: Planner, x: Array, axes: Collection[int], centred: bool) -> Moments:
    if (slabs := slab_axis(x, axes)) is None:
        return _moments(planner, x, Fold.of(x, axes), centred)
    return _merged(planner, _moments(planner, x, Fold.of(x, set(axes) - {slabs}), centred), [slabs])


def _moments(
    planner: Planner,
    x: Array,
    fold: Fold,
    centred: bool,
    epsilon: float = 0,
    output: tuple[Array, Epilogue] | None = None,
) -> Moments:
    """The moments over the fold's middle axis. Given an `output` and its epilogue, the kernel normalises rows too."""
    mean, means = fold.result(planner, FLOAT64)
    variance, variances = fold.result(planner, FLOAT64)
    x = fold.source(planner, x)
    epilogue_options, arguments = (None, {}) if output is None else output[1].bind(planner, output[0], x)
    if fold.columns == 1:
        if epilogue_options and (vectors := row_vectors(planner, fold.length, x.dtype)):
            kernel = planner.kernel(kernels.normalise_short_rows, x.dtype, centred, epsilon, epilogue_options, vectors)
        else:
            kernel = planner.kernel(kernels.normalise_rows, x.dtype, centred, epsilon, epilogue_options)
        units = fold.outer
        cycles = 10 * typical(fold.length) / planner.target.lanes(x.dtype) + 60
    else:
        kernel = planner.kernel(kernels.column_moments, x.dtype, centred, _VECTORS)
        units = fold.outer * ceil_div(fold.columns, _VECTORS * planner.target.lanes(FLOAT64))
        cycles = 2 * _VECTORS * typical(fold.length) + 60
    each = planner.share(units, cycles)
    planner.call(kernel, ceil_div(units, each), x=x, mean=means, variance=variances, each=each, **arguments)
    return Moments(mean, variance)


def _merged(planner: Planner, parts: Moments, axes: Collection[int]) -> Moments:
    """The moments of equal parts together. The variance is the mean variance plus the variance of the means."""
    mean = reduce(planner, parts.mean, axes, "add", mean=True)
    spread = computed(planner, _SPREAD, parts.mean, mean, parts.variance)
    return Moments(mean, reduce(planner, spread, axes, "add", mean=True))
