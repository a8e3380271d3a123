"""Turns rows of the left operand into int16, in a task's scratch: bytes are widened, and floats are scaled.

A row of floats is scaled to a Euclidean length of `ROW_LENGTH`, and a filter to at most `FILTER_LENGTH`. By
Cauchy-Schwarz no sum of their products then passes 2**31, whatever the data. A row's scale is what one unit stands for.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.jit import FLOAT32, INT16, INT32, Builder, Index, Status, Value, View
from tilewright.jit.levels import rounder
from tilewright.kernels.loops import pieces, whole_and_ragged
from tilewright.kernels.products.sums import Sums

ROW_LENGTH = 32_700
FILTER_LENGTH = 65_400
MOST_SCALED_TERMS = 1 << 14
"""Rounding adds at most sqrt(terms) / 2 = 64 to each length, and 32,764 * 65,464 < 2**31."""
MOST_ROUNDING_ERROR = 1.6e-3
"""The largest `rounding_error` that is taken. The largest error in a layer then stays within the promised 2e-3."""

# A squared length outside this range has lost digits or overflowed.
_LEAST_SQUARE = 1e-30
_MOST_SQUARE = 1e36
# So many rows are measured together. Their sums hide each other's latency, and share the shuffles that add up lanes.
_GROUP = 4
# Rows are read twice, so they go in chunks of about 12 KiB, which stay in L1. A chunk fills a vector with its scales.
_CHUNK_TERMS = 3072
_LEAST_CHUNK = 16


def rounding_error(terms: int) -> float:
    """The root-mean-square error of a sum of random terms, as a share of its own size."""
    return math.sqrt(terms / 12) * math.hypot(1 / ROW_LENGTH, 1 / FILTER_LENGTH)


def rounded_product(k: Builder, values: Value, factor: Value | float) -> Value:
    """values * factor, rounded to the nearest integer. It is in the low 16 bits of each int32."""
    return k.fma(values, factor, rounder(FLOAT32)).reinterpret(INT32)


def scaled_sums(sums: Sums, row_scales: list[Value], column_scales: list[Value]) -> list[list[Value]]:
    """Each sum of a tile as a float, times its column's scale and its row's."""
    return [
        [total.value.astype(FLOAT32) * scale * row_scale for total, scale in zip(totals, column_scales)]
        for totals, row_scale in zip(sums.rows, row_scales)
    ]


def widen_rows(k: Builder, rows: View, count: Index, zero_point: Value, out: View) -> None:
    """out[row, :] = rows[row, :] - zero_point. The rows of `out` have room for whole vectors."""
    lanes = k.target.lanes(INT32)
    with k.loop(count) as row:
        for strip_loop in whole_and_ragged(k, k.index(rows.shape[1]), lanes):
            with strip_loop as (c, valid):
                levels = rows.vector(row, c, count=valid, lanes=lanes)
                out.store(row, c, value=levels.astype(INT16) - zero_point.astype(INT16))


def scale_rows(k: Builder, rows: View, count: Index, balance: View | None, out: View, scales: View) -> None:
    """out[row, c] * scales[row] = rows[row, c] * balance[c], to the nearest unit. `out` has room for whole vectors.

    A row that holds NaN or infinity, or whose length float32 cannot hold, stops the run. It is repeated in float32.
    """
    depth = k.index(rows.shape[1])
    chunk = pieces(_CHUNK_TERMS, k.maximum(depth, 1) * _LEAST_CHUNK) * _LEAST_CHUNK
    with k.subroutine(), k.loop(0, count, chunk) as first:
        own_count = k.minimum(count - first, chunk)
        scale_few_rows(k, rows.shifted(first), own_count, balance, out.shifted(first), scales.shifted(first))


def scale_few_rows(k: Builder, rows: View, count: Index, balance: View | None, out: View, scales: View) -> None:
    """`scale_rows`, for rows that stay in L1 together."""
    measure_rows(k, rows, count, balance, scales, unit=ROW_LENGTH)
    with _groups(k, count) as group:
        factors = 1.0 / group.load(scales)
        _round_group(k, group.of(rows), k.index(rows.shape[1]), balance, factors, group.of(out))


def measure_rows(k: Builder, rows: View, count: Index, balance: View | None, lengths: View, unit: float = 1) -> None:
    """Store each balanced row's Euclidean length over `unit`, which is never 0. It stops as `scale_rows` does."""
    depth = k.index(rows.shape[1])
    with _groups(k, count) as group:
        group.store(lengths, _squared_lengths(k, group.of(rows), depth, balance))
    # In a loop of their own, the square roots fill whole vectors, and nothing waits for them.
    lanes = k.target.lanes(FLOAT32)
    with k.loop(0, count, lanes) as first:
        left = count - first
        squares = k.select(k.first_lanes(left, lanes), lengths.vector(first, count=left), 1.0)
        with k.when(~k.all((squares >= _LEAST_SQUARE) & (squares <= _MOST_SQUARE))):
            k.fail_if(~k.all(squares <= _MOST_SQUARE), Status.NEEDS_DIRECT_SUMS)
            with k.loop(first, k.minimum(first + lanes, count)) as row, k.when(lengths.load(row) < _LEAST_SQUARE):
                k.fail_if(~_is_zero(k, rows[row], depth), Status.NEEDS_DIRECT_SUMS)
        lengths.store(first, value=k.intrinsic("sqrt", k.maximum(squares, _LEAST_SQUARE)) * (1 / unit), count=left)


class _Group(NamedTuple):
    """Four neighbouring rows if it `is_whole`, and else one row four times."""

    first: Value
    is_whole: Value

    def load(self, numbers: View) -> Value:
        """Each row's number, in a lane of its own."""
        k = self.first.k
        vector = k.variable(numbers.broadcast(self.first, lanes=_GROUP))
        with k.when(self.is_whole):
            vector.value = numbers.vector(self.first, lanes=_GROUP)
        return vector.value

    def store(self, numbers: View, vector: Value) -> None:
        k = self.first.k
        with k.when(self.is_whole):
            numbers.store(self.first, value=vector)
        with k.when(~self.is_whole):
            numbers.store(self.first, value=vector.lane(0))

    def of(self, rows: View) -> list[View]:
        step = self.first.k.select(self.is_whole, rows.strides[0], 0)
        line = rows[self.first]
        return [line.moved(step * number).in_register() for number in range(_GROUP)]


@contextmanager
def _groups(k: Builder, count: Index) -> Iterator[_Group]:
    """Cover the rows with groups. The last overlaps the one before it, so that every group has the same strides."""
    is_whole = k.index(count) >= _GROUP
    size = k.select(is_whole, _GROUP, 1)
    with k.loop(0, count, size) as first:
        yield _Group(k.minimum(first, count - size), is_whole)


def _squared_lengths(k: Builder, lines: list[View], depth: Value, balance: View | None) -> Value:
    """The squared lengths of a group's rows, one in each lane."""
    sums = [k.variable(k.zeros(FLOAT32)) for _ in lines]
    for strip_loop in whole_and_ragged(k, depth, k.target.lanes(FLOAT32)):
        with strip_loop as (c, valid):
            for total, vector in zip(sums, _balanced(lines, balance, c, valid)):
                total.value = k.fma(vector, vector, total.value)
    return _sum_of_each([total.value for total in sums])


def _round_group(
    k: Builder, lines: list[View], depth: Value, balance: View | None, factors: Value, outs: list[View]
) -> None:
    lanes = k.target.lanes(FLOAT32)
    row_factors = [factors.shuffle([number] * lanes) for number in range(_GROUP)]
    for strip_loop in whole_and_ragged(k, depth, lanes):
        with strip_loop as (c, valid):
            for out, vector, factor in zip(outs, _balanced(lines, balance, c, valid), row_factors):
                out.store(c, value=rounded_product(k, vector, factor).astype(INT16))


def _balanced(lines: list[View], balance: View | None, c: Value, valid: Value | None) -> list[Value]:
    """One vector of each line, times the balance."""

    def read(line: View) -> Value:
        lanes = c.k.target.lanes(FLOAT32)
        return line.vector(c) if valid is None else line.partial_vector(c, count=valid, lanes=lanes)

    if balance is None:
        return [read(line) for line in lines]
    factors = read(balance)
    return [read(line) * factors for line in lines]


def _sum_of_each(vectors: list[Value]) -> Value:
    """The sums of the lanes of four vectors, as one vector. Each sum is made in the same order."""
    lanes = vectors[0].lanes

    def folded(first: Value, second: Value, picks: list[int], distance: int) -> Value:
        # Shuffles that stay within 128 bits are the cheapest.
        order = [start + pick for start in range(0, lanes, _GROUP) for pick in picks]
        return first.shuffle(order, second) + first.shuffle([lane + distance for lane in order], second)

    pairs = [folded(vectors[start], vectors[start + 1], [0, lanes, 1, lanes + 1], 2) for start in (0, 2)]
    total = folded(pairs[0], pairs[1], [0, 1, lanes, lanes + 1], 2)
    while total.lanes > _GROUP:
        half = total.lanes // 2
        total = total.shuffle(list(range(half))) + total.shuffle(list(range(half, 2 * half)))
    return total


def _is_zero(k: Builder, line: View, depth: Value) -> Value:
    is_zero = k.variable(k.zeros(FLOAT32).equals(0))
    with k.loop(0, depth, k.target.lanes(FLOAT32)) as c:
        is_zero.value &= line.vector(c, count=depth - c).equals(0)
    return k.all(is_zero.value)
