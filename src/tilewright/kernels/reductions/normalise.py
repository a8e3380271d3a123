"""Means and variances along an axis, and the normalisation of rows by them.

Unless it is `centred`, a kernel takes the mean to be 0, so that the variance is the mean square.
Moments are float64: data with a large mean and a small spread needs more of the mean's digits than float32 holds.
"""

import numpy as np

from tilewright.jit import FLOAT64, Builder, Value, View
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import lanes_left, pieces, share, walk, whole_and_ragged
from tilewright.kernels.reductions.reduce import Reducer, ShortRows

# Each pass takes a block of rows that fits L1. A short row's sums and divisions then overlap with its neighbours'.
_BLOCK_ELEMENTS = 2048
# Converting to float64 is slow enough that the CPU does not run ahead to fetch the next lines by itself.
_ROWS_AHEAD = 16


def normalise_rows(
    k: Builder, dtype: np.dtype, centred: bool, epsilon: float, epilogue: EpilogueOptions | None
) -> None:
    """Find each row's mean and variance. With an epilogue, give it (x - mean) / sqrt(variance + epsilon) as well.

    A task takes `each` rows. A row is read three times, but only once from beyond the cache.
    """
    x = k.tensor("x", dtype, 2)
    means = k.tensor("mean", FLOAT64, 2)
    variances = k.tensor("variance", FLOAT64, 2)
    out = epilogue and k.record("out", Output, dtype, epilogue)
    each = k.size("each")
    length = k.index(x.shape[1])
    lanes = k.target.lanes(dtype)
    start, stop = share(k, k.task, each, x.shape[0])
    block = k.maximum(k.index(_BLOCK_ELEMENTS) // k.maximum(length, 1), 1)

    def write_row(out: Output, row: Value) -> None:
        rounded, remainder = _split(means.load(row, 0), dtype)
        # The factor's error moves a whole row one way, so it is rounded only once.
        factor = (1.0 / k.intrinsic("sqrt", variances.load(row, 0) + epsilon)).astype(dtype)
        for strip_loop in whole_and_ragged(k, length, lanes):
            with strip_loop as (at, count):
                x.prefetch(row + block, at)
                out.values.prefetch(row + block, at)
                value = x.vector(row, at, count=count)
                if centred:
                    value = value - rounded - remainder.astype(dtype)
                out.write(row, at, value * factor, count)

    with k.loop(start, stop, block) as first:
        rows = first, k.minimum(first + block, stop)
        with k.loop(*rows) as row:
            means.store(row, 0, value=_mean(k, x[row]) if centred else 0)
        with k.loop(*rows) as row:
            variances.store(row, 0, value=_variance(k, x[row], means.load(row, 0)))
        if out:
            with k.loop(*rows) as row:
                write_row(out, row)


def normalise_short_rows(
    k: Builder, dtype: np.dtype, centred: bool, epsilon: float, epilogue: EpilogueOptions, vectors: int
) -> None:
    """`normalise_rows`, for rows that fit in `vectors` registers.

    The first mean is summed in `dtype`. The mean of the deviations from it supplies the digits that it lacks.
    """
    x = k.tensor("x", dtype, 2)
    means = k.tensor("mean", FLOAT64, 2)
    variances = k.tensor("variance", FLOAT64, 2)
    out = k.record("out", Output, dtype, epilogue)
    each = k.size("each")
    short = ShortRows(k, x, vectors)
    length = k.index(x.shape[1]).astype(dtype)
    ahead = _BLOCK_ELEMENTS // (vectors * k.target.lanes(dtype))
    start, stop = share(k, k.task, each, x.shape[0])

    def means_of(rows: list[list[Value]]) -> list[Value]:
        return [short.total("add", row) / length for row in rows]

    with short.groups(start, stop) as (first, rows):
        rounded = remainders = [k.constant(0, dtype)] * len(rows)
        if centred:
            rounded = means_of(rows)
            rows = [[value - mean for value in row] for row, mean in zip(rows, rounded)]
            remainders = means_of(rows)
        squares = means_of([[value * value for value in row] for row in rows])
        spreads = [k.maximum(square - remainder * remainder, 0) for square, remainder in zip(squares, remainders)]
        factors = [1.0 / k.intrinsic("sqrt", spread + epsilon) for spread in spreads]
        for step, row in enumerate(rows):
            with k.when(first + step < stop):
                means.store(first + step, 0, value=rounded[step].astype(FLOAT64) + remainders[step].astype(FLOAT64))
                variances.store(first + step, 0, value=spreads[step].astype(FLOAT64))
                for value, (at, count) in zip(row, short.strips):
                    x.prefetch(first + step + ahead, at)
                    out.values.prefetch(first + step + ahead, at)
                    out.write(first + step, at, (value - remainders[step]) * factors[step], count)


def _split(mean: Value, dtype: np.dtype) -> tuple[Value, Value]:
    """The mean rounded to `dtype`, and in float64 what the rounding left out."""
    rounded = mean.astype(dtype)
    return rounded, mean - rounded.astype(FLOAT64)


def _mean(k: Builder, line: View) -> Value:
    length = k.index(line.shape[0])
    sums = Reducer.exact(k, "add", line.dtype)
    total = sums.along(length, lambda at, count: line.vector(at, count=count).astype(FLOAT64))
    return total.lane(0) / length.astype(FLOAT64)


def _variance(k: Builder, line: View, mean: Value) -> Value:
    """The line's variance. Squares are taken about the rounded mean, so the remainder's square is subtracted."""
    length = k.index(line.shape[0])
    rounded, remainder = _split(mean, line.dtype)

    def squared_deviation(at: Value, count: Value | None) -> Value:
        deviation = line.vector(at, count=count) - rounded
        return deviation * deviation

    squares = Reducer(k, "add", line.dtype).along(length, squared_deviation).lane(0)
    return k.maximum(squares.astype(FLOAT64) * (1.0 / length.astype(FLOAT64)) - remainder * remainder, 0)


def column_moments(k: Builder, dtype: np.dtype, centred: bool, vectors: int) -> None:
    """The mean and variance of each x[a, :, b]. A task takes `each` strips of `vectors` vectors of float64.

    A column is too long for the cache, so it is read once. Its squares are summed in float64 and about its first
    element, which leaves enough digits to subtract the squared mean afterwards.
    """
    x = k.tensor("x", dtype, 3)
    means = k.tensor("mean", FLOAT64, 2)
    variances = k.tensor("variance", FLOAT64, 2)
    each = k.size("each")
    lanes = k.target.lanes(FLOAT64)
    length = k.index(x.shape[1])
    grid = (x.shape[0], pieces(x.shape[2], vectors * lanes))
    zeros = k.zeros(FLOAT64)
    with walk(k, *share(k, k.task, each, grid[0] * grid[1]), grid) as ((outer, strip), _):
        starts = [strip * (vectors * lanes) + j * lanes for j in range(vectors)]
        counts = [lanes_left(k.index(x.shape[2]), start) for start in starts]

        def read(i: Value | int, j: int) -> Value:
            return x.vector(outer, i, starts[j], count=counts[j], lanes=lanes).astype(FLOAT64)

        origins, sums, squares = ([k.variable(zeros) for _ in starts] for _ in range(3))
        if centred:
            with k.when(length > 0):
                for j, origin in enumerate(origins):
                    origin.value = read(0, j)
        with k.loop(length) as i:
            for j in range(vectors):
                x.prefetch(outer, i + _ROWS_AHEAD, starts[j])
                deviation = read(i, j) - origins[j].value
                sums[j].value += deviation
                squares[j].value = k.fma(deviation, deviation, squares[j].value)
        for j, (start, count) in enumerate(zip(starts, counts)):
            offset = sums[j].value / length.astype(FLOAT64) if centred else zeros
            variance = k.maximum(squares[j].value / length.astype(FLOAT64) - offset * offset, 0)
            means.store(outer, start, value=origins[j].value + offset, count=count)
            variances.store(outer, start, value=variance, count=count)
