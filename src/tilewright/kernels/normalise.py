"""Means and variances along an axis, and the normalisation of rows by them.

Unless it is `centred`, a kernel takes the mean to be 0, so that the variance is the mean square.
"""

import numpy as np

from tilewright.jit import FLOAT64, Builder, Value, View
from tilewright.kernels.epilogue import Epilogue, Output
from tilewright.kernels.loops import lanes_left, pieces, share, walk, whole_and_ragged
from tilewright.kernels.reduce import Reducer


def normalise_rows(k: Builder, dtype: np.dtype, centred: bool, epsilon: float, epilogue: Epilogue | None) -> None:
    """Find each row's mean and variance. With an epilogue, give it (x - mean) / sqrt(variance + epsilon) as well.

    A task takes `each` rows. A row is read three times, but only once from beyond the cache.
    """
    x, means, variances = k.tensor("x", dtype, 2), k.tensor("mean", dtype, 2), k.tensor("variance", dtype, 2)
    out, each = epilogue and k.record("out", Output, dtype, epilogue), k.size("each")
    length, lanes = k.index(x.shape[1]), k.target.lanes(dtype)
    with k.loop(*share(k, k.task, each, x.shape[0])) as row:
        mean, variance = _moments(k, x[row], centred)
        means.store(row, 0, value=mean)
        variances.store(row, 0, value=variance)
        if out:
            mean, factor = mean.splat(lanes), (1.0 / k.intrinsic("sqrt", variance + epsilon)).splat(lanes)
            for strip_loop in whole_and_ragged(k, length, lanes):
                with strip_loop as (at, count):
                    out.write(row, at, (x.vector(row, at, count=count) - mean) * factor, count)


def _moments(k: Builder, line: View, centred: bool) -> tuple[Value, Value]:
    sums, length = Reducer(k, "add", line.dtype), k.index(line.shape[0])
    size, mean = length.astype(line.dtype), k.constant(0, line.dtype)
    if centred:
        mean = sums.along(length, lambda at, count: line.vector(at, count=count)).lane(0) / size

    def squared_deviation(at: Value, count: Value | None) -> Value:
        deviation = line.vector(at, count=count) - mean
        return deviation * deviation

    return mean, sums.along(length, squared_deviation).lane(0) / size


def column_moments(k: Builder, dtype: np.dtype, centred: bool, vectors: int) -> None:
    """The mean and variance of each x[a, :, b]. A task takes `each` strips of `vectors` vectors of float64.

    A column is too long for the cache, so it is read once. Its squares are summed in float64 and about its first
    element, which leaves enough digits to subtract the squared mean afterwards.
    """
    x, means, variances = k.tensor("x", dtype, 3), k.tensor("mean", dtype, 2), k.tensor("variance", dtype, 2)
    each, lanes, length = k.size("each"), k.target.lanes(FLOAT64), k.index(x.shape[1])
    grid, zeros = (x.shape[0], pieces(x.shape[2], vectors * lanes)), k.zeros(FLOAT64)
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
                deviation = read(i, j) - origins[j].value
                sums[j].value += deviation
                squares[j].value = k.fma(deviation, deviation, squares[j].value)
        for j, (start, count) in enumerate(zip(starts, counts)):
            offset = sums[j].value / length.astype(FLOAT64) if centred else zeros
            variance = k.maximum(squares[j].value / length.astype(FLOAT64) - offset * offset, 0)
            means.store(outer, start, value=(origins[j].value + offset).astype(dtype), count=count)
            variances.store(outer, start, value=variance.astype(dtype), count=count)
