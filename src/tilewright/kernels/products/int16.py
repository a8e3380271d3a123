"""Turns rows of the left operand into int16, in a task's scratch: bytes are widened, and floats are scaled.

A row of floats is scaled to a Euclidean length of `ROW_LENGTH`, and a filter to at most `FILTER_LENGTH`. By
Cauchy-Schwarz no sum of their products then passes 2**31, whatever the data. A row's scale is what one unit stands for.
"""

import math

from tilewright.jit import FLOAT32, INT16, INT32, Builder, Index, Status, Value, View
from tilewright.kernels.loops import whole_and_ragged

ROW_LENGTH = 32_700
FILTER_LENGTH = 65_400
MOST_SCALED_TERMS = 1 << 14
"""Rounding adds at most sqrt(terms) / 2 = 64 to each length, and 32,764 * 65,464 < 2**31."""
MOST_ROUNDING_ERROR = 1.6e-3
"""The largest `rounding_error` that is taken. The largest error in a layer then stays within the promised 2e-3."""

# A squared length outside this range has lost digits or overflowed.
_LEAST_SQUARE = 1e-30
_MOST_SQUARE = 1e36
# Adding this leaves a float32 with no fraction, and with its integer in the low bits.
_ROUNDER = 1.5 * 2**23


def rounding_error(terms: int) -> float:
    """The root-mean-square error of a sum of random terms, as a share of its own size."""
    return math.sqrt(terms / 12) * math.hypot(1 / ROW_LENGTH, 1 / FILTER_LENGTH)


def rounded_product(k: Builder, values: Value, factor: Value | float) -> Value:
    """values * factor, rounded to the nearest integer. It is in the low 16 bits of each int32."""
    return k.fma(values, factor, _ROUNDER).reinterpret(INT32)


def widen_rows(k: Builder, rows: View, count: Index, zero_point: Value, out: View) -> None:
    """out[row, :] = rows[row, :] - zero_point. The rows of `out` have room for whole vectors."""
    lanes = k.target.lanes(INT32)
    with k.loop(count) as row:
        for strip_loop in whole_and_ragged(k, k.index(rows.shape[1]), lanes):
            with strip_loop as (c, valid):
                levels = rows.vector(row, c, count=valid, lanes=lanes)
                out.store(row, c, value=levels.astype(INT16) - zero_point.astype(INT16))


def scale_rows(k: Builder, rows: View, count: Index, balance: View, out: View, scales: View) -> None:
    """out[row, c] * scales[row] = rows[row, c] * balance[c], to the nearest unit.

    A row that holds NaN or infinity, or whose length float32 cannot hold, stops the run. It is repeated in float32.
    """
    depth = k.index(rows.shape[1])
    lanes = k.target.lanes(FLOAT32)
    with k.loop(count) as row:
        square = _squared_length(k, rows[row], balance, depth)
        k.fail_if(~(square <= _MOST_SQUARE), Status.NEEDS_DIRECT_SUMS)
        with k.when(square < _LEAST_SQUARE):
            k.fail_if(~_is_zero(k, rows[row], depth), Status.NEEDS_DIRECT_SUMS)
        scales.store(row, value=k.intrinsic("sqrt", k.maximum(square, _LEAST_SQUARE)) * (1 / ROW_LENGTH))
    # In a loop of their own, the roundings do not wait for each row's square root.
    with k.loop(count) as row:
        factor = (1.0 / scales.load(row)).splat(lanes)
        for strip_loop in whole_and_ragged(k, depth, lanes):
            with strip_loop as (c, valid):
                balanced = rows.vector(row, c, count=valid) * balance.vector(c, count=valid)
                out.store(row, c, value=rounded_product(k, balanced, factor).astype(INT16))


def _squared_length(k: Builder, line: View, balance: View, depth: Value) -> Value:
    lanes = k.target.lanes(FLOAT32)
    squares = k.variable(k.zeros(FLOAT32))
    for strip_loop in whole_and_ragged(k, depth, lanes):
        with strip_loop as (c, valid):
            balanced = line.vector(c, count=valid) * balance.vector(c, count=valid)
            squares.value = k.fma(balanced, balanced, squares.value)
    return k.sum_of_lanes(squares.value)


def _is_zero(k: Builder, line: View, depth: Value) -> Value:
    is_zero = k.variable(k.zeros(FLOAT32).equals(0))
    with k.loop(0, depth, k.target.lanes(FLOAT32)) as c:
        is_zero.value &= line.vector(c, count=depth - c).equals(0)
    return k.all(is_zero.value)
