"""Sums, products, extremes and softmaxes along an axis."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, FLOAT64, INT64, Builder, Value, View
from tilewright.kernels.elementwise.functions import FUNCTIONS, highest, lowest
from tilewright.kernels.elementwise.vector_math import SOFTMAX_LIFT, VectorMath
from tilewright.kernels.loops import lanes_left, pieces, share, walk, whole_and_ragged

FLOAT32_TERMS = 256
"""The most terms that are summed in float32. Equal terms all round the same way, and this many lose up to 4e-6."""
# The vectors in a group of short rows. Half of the 16 registers that every target has are left for the arithmetic.
_SHORT_ROW_VECTORS = 8
# Columns of a large map are read in pieces with gaps. Fetching them ahead made a mean over its pixels twice as fast.
_ROWS_AHEAD = 32
_STARTS: dict[str, Callable[[np.dtype], float]] = {
    "add": lambda dtype: 0,
    "multiply": lambda dtype: 1,
    "maximum": lowest,
    "at_least": lowest,
    "minimum": highest,
}


def sum_type(dtype: np.dtype) -> np.dtype:
    """The type in which a sum or product of any length keeps all the digits of `dtype`."""
    return FLOAT64 if dtype == FLOAT32 else dtype


class Reducer(NamedTuple):
    """One of the functions of `_STARTS`, and how to fold vectors with it."""

    k: Builder
    function: str
    dtype: np.dtype
    lanes: int = 0
    """The lanes of each vector. 0 stands for the lanes of one register."""

    @classmethod
    def exact(cls, k: Builder, function: str, dtype: np.dtype, lanes: int = 0) -> "Reducer":
        """A reducer that keeps all the digits of `dtype`. The caller converts terms to the reducer's `dtype`."""
        total_type = sum_type(dtype) if function in ("add", "multiply") else dtype
        return cls(k, function, total_type, lanes or k.target.lanes(dtype))

    def start(self) -> Value:
        return self.k.constant(
            _STARTS[self.function](self.dtype), self.dtype, self.lanes or self.k.target.lanes(self.dtype)
        )

    def combine(self, left: Value, right: Value) -> Value:
        return FUNCTIONS[self.function](VectorMath(self.k), left, right)

    def over(self, length: Value, vectors: int, read: Callable[[Value, int], Value]) -> list[Value]:
        """For each j below `vectors`, the total of read(i, j) over all i below `length`."""
        k = self.k
        runs = Reducer.exact(self.k, self.function, self.dtype, self.lanes)
        totals = [k.variable(runs.start()) for _ in range(vectors)]
        with k.loop(0, length, FLOAT32_TERMS) as first:
            partial = [k.variable(self.start()) for _ in range(vectors)]
            with k.loop(first, k.minimum(first + FLOAT32_TERMS, length)) as i:
                for j, part in enumerate(partial):
                    part.value = self.combine(part.value, read(i, j))
            for total, part in zip(totals, partial):
                total.value = self.combine(total.value, part.value.astype(runs.dtype))
        return [total.value.astype(self.dtype) for total in totals]

    def over_narrower(
        self, length: Value, vectors: int, read: Callable[[Value, int], Value], read_type: np.dtype
    ) -> list[Value]:
        """`over`, for terms of `read_type`. Widening is slow, so a sum adds them in fours first."""
        if self.function != "add" or read_type == self.dtype:
            return self.over(length, vectors, lambda i, j: read(i, j).astype(self.dtype))

        def read_four(i: Value, j: int) -> Value:
            a, b, c, d = (read(i * 4 + step, j) for step in range(4))
            # In this order, equal terms add up with no rounding.
            return ((a + b) + (c + d)).astype(self.dtype)

        fours = self.over(length // 4, vectors, read_four)
        rest = self.over(length % 4, vectors, lambda i, j: read(length - 1 - i, j).astype(self.dtype))
        return [four + other for four, other in zip(fours, rest)]

    def along(self, length: Value, read: Callable[[Value, Value | None], Value]) -> Value:
        """The total of a contiguous line, in every lane. `read(start, count)` gives a vector of it."""
        k = self.k
        lanes = self.start().lanes
        whole = length // lanes
        total = k.variable(self.over(whole, 1, lambda i, _: read(i * lanes, None))[0])
        with k.when(whole * lanes < length):
            count = length - whole * lanes
            last = k.select(k.first_lanes(count, lanes), read(whole * lanes, count), self.start())
            total.value = self.combine(total.value, last)
        return self.across(total.value)

    def across(self, vector: Value) -> Value:
        """The total of a vector's lanes, in every lane."""
        for level in range(vector.lanes.bit_length() - 1):
            vector = self.combine(vector, vector.shuffle([lane ^ (1 << level) for lane in range(vector.lanes)]))
        return vector


class ShortRows:
    """The rows of a matrix, each held in `vectors` registers, of which the last may be ragged.

    One row's work is a long chain of dependent steps, so a kernel takes each step for a group of rows at once.
    """

    def __init__(self, k: Builder, x: View, vectors: int) -> None:
        self._k = k
        self._x = x
        self._lanes = k.target.lanes(x.dtype)
        self._group = min(4, max(1, _SHORT_ROW_VECTORS // vectors))
        self._last_count = k.index(x.shape[1]) - (vectors - 1) * self._lanes
        counts = [*[None] * (vectors - 1), self._last_count]
        self.strips = [(j * self._lanes, count) for j, count in enumerate(counts)]
        """The start and the count of each vector."""

    @contextmanager
    def groups(self, start: Value, stop: Value) -> Iterator[tuple[Value, list[list[Value]]]]:
        """A loop that gives each group's first row, and its rows' vectors. Rows past `stop` repeat the last."""
        with self._k.loop(start, stop, self._group) as first:
            lines = [self._x[self._k.minimum(first + step, stop - 1)] for step in range(self._group)]
            yield first, [[line.vector(at, count=count) for at, count in self.strips] for line in lines]

    def total(self, function: str, row: Sequence[Value]) -> Value:
        """The total of one row, as a scalar."""
        reducer = Reducer(self._k, function, self._x.dtype)
        last = self._k.select(self._k.first_lanes(self._last_count, self._lanes), row[-1], reducer.start())
        return reducer.across(reduce(reducer.combine, row[:-1], last)).lane(0)


def _finish(total: Value, x: View, out: View, mean: bool) -> Value:
    if mean:
        total = total / total.k.index(x.shape[1]).astype(total.dtype)
    return total.astype(out.dtype)


def reduce_columns(
    k: Builder, input_type: np.dtype, dtype: np.dtype, function: str, term: str, mean: bool, vectors: int
) -> None:
    """out[a, b] = the total of term(x[a, :, b]). A task takes `each` strips of `vectors` vectors."""
    x = k.tensor("x", input_type, 3)
    out = k.tensor("out", dtype, 2)
    each = k.size("each")
    lanes = k.target.lanes(dtype)
    reducer = Reducer.exact(k, function, dtype)
    grid = (x.shape[0], pieces(x.shape[2], vectors * lanes))
    # In a short column, most of the rows that are fetched ahead would lie past the end.
    lead = k.select(k.index(x.shape[1]) >= 2 * _ROWS_AHEAD, k.index(_ROWS_AHEAD), 0)
    with walk(k, *share(k, k.task, each, grid[0] * grid[1]), grid) as ((outer, strip), _):
        first = strip * (vectors * lanes)
        count = x.shape[2] - first

        def read(i: Value, j: int) -> Value:
            x.prefetch(outer, i + lead, first + j * lanes)
            value = x.vector(outer, i, first + j * lanes, count=lanes_left(count, j * lanes), lanes=lanes)
            return FUNCTIONS[term](VectorMath(k), value.astype(dtype))

        for j, total in enumerate(reducer.over_narrower(k.index(x.shape[1]), vectors, read, dtype)):
            out.store(outer, first + j * lanes, value=_finish(total, x, out, mean), count=lanes_left(count, j * lanes))


def reduce_rows(k: Builder, input_type: np.dtype, dtype: np.dtype, function: str, term: str, mean: bool) -> None:
    """out[a, 0] = the total of term(x[a, :]). A task takes `each` rows."""
    x = k.tensor("x", input_type, 2)
    out = k.tensor("out", dtype, 2)
    each = k.size("each")
    reducer = Reducer.exact(k, function, dtype)
    with k.loop(*share(k, k.task, each, x.shape[0])) as row:

        def read(at: Value, count: Value | None) -> Value:
            value = x.vector(row, at, count=count, lanes=reducer.lanes)
            return FUNCTIONS[term](VectorMath(k), value.astype(reducer.dtype))

        total = reducer.along(k.index(x.shape[1]), read)
        out.store(row, 0, value=_finish(total.lane(0), x, out, mean))


def _locator(values: Reducer, last: bool) -> tuple[Reducer, Callable[[Value, Value, Value], Value]]:
    """A reducer of positions, and a function that masks out each position whose value is not the extreme or NaN."""
    positions = Reducer(values.k, "maximum" if last else "minimum", INT64, values.lanes)

    def candidate(position: Value, value: Value, extreme: Value) -> Value:
        return values.k.select(value.equals(extreme) | ~value.equals(value), position, positions.start())

    return positions, candidate


def locate_lanes(vector_bytes: int, dtype: np.dtype) -> int:
    """The lanes of the `locate` kernels. Each carries a 64-bit position too, so narrow types fill no register."""
    return vector_bytes // max(4, dtype.itemsize)


def locate_in_columns(k: Builder, dtype: np.dtype, function: str, last: bool) -> None:
    """out[a, b] = where x[a, :, b] first, or last, has its maximum or minimum. A task takes `each` vectors."""
    x = k.tensor("x", dtype, 3)
    out = k.tensor("out", INT64, 2)
    each = k.size("each")
    lanes = locate_lanes(k.target.vector_bytes, dtype)
    length = k.index(x.shape[1])
    values = Reducer(k, function, dtype, lanes)
    grid = (x.shape[0], pieces(x.shape[2], lanes))
    positions, candidate = _locator(values, last)
    with walk(k, *share(k, k.task, each, grid[0] * grid[1]), grid) as ((outer, strip), _):
        count = x.shape[2] - strip * lanes

        def read(i: Value, _: int = 0) -> Value:
            return x.vector(outer, i, strip * lanes, count=count, lanes=lanes)

        [extreme] = values.over(length, 1, read)
        [found] = positions.over(length, 1, lambda i, _: candidate(i, read(i), extreme))
        out.store(outer, strip * lanes, value=found, count=count)


def locate_in_rows(k: Builder, dtype: np.dtype, function: str, last: bool) -> None:
    """out[a, 0] = where x[a, :] first, or last, has its maximum or minimum. A task takes `each` rows."""
    x = k.tensor("x", dtype, 2)
    out = k.tensor("out", INT64, 2)
    each = k.size("each")
    lanes = locate_lanes(k.target.vector_bytes, dtype)
    length = k.index(x.shape[1])
    values = Reducer(k, function, dtype, lanes)
    numbers = k.lane_numbers(lanes).astype(INT64)
    positions, candidate = _locator(values, last)
    with k.loop(*share(k, k.task, each, x.shape[0])) as row:

        def read(at: Value, count: Value | None) -> Value:
            return x.vector(row, at, count=count, lanes=lanes)

        extreme = values.along(length, read)
        found = positions.along(length, lambda at, count: candidate(numbers + at, read(at, count), extreme))
        out.store(row, 0, value=found.lane(0))


def scan(k: Builder, dtype: np.dtype, function: str, exclusive: bool, lanes: int) -> None:
    """out[a, i, b] = the total of x[a, :i + 1, b], or of x[a, :i, b] if `exclusive`. A task takes `each` vectors."""
    x = k.tensor("x", dtype, 3)
    out = k.tensor("out", dtype, 3)
    each = k.size("each")
    reducer = Reducer.exact(k, function, dtype, lanes)
    grid = (x.shape[0], pieces(x.shape[2], lanes))
    with walk(k, *share(k, k.task, each, grid[0] * grid[1]), grid) as ((outer, strip), _):
        total = k.variable(reducer.start())
        first = strip * lanes
        count = x.shape[2] - first if lanes > 1 else None
        with k.loop(x.shape[1]) as i:
            before = total.value
            term = x.vector(outer, i, first, count=count, lanes=lanes)
            total.value = reducer.combine(before, term.astype(reducer.dtype))
            result = before if exclusive else total.value
            out.store(outer, i, first, value=result.astype(dtype), count=count)


def _largest(k: Builder, line: View) -> Value:
    """The line's maximum. Skipping NaN takes one instruction, not four, and NaN still spoils the softmax's sum."""
    reducer = Reducer(k, "at_least", line.dtype)
    return reducer.along(k.index(line.shape[0]), lambda at, count: line.vector(at, count=count))


def softmax(k: Builder, dtype: np.dtype, may_be_masked: bool) -> None:
    """The softmax of each row. A task takes `each` rows.

    With `may_be_masked`, a row that is all minus infinity gives zeros, and not NaN. The exponentials are lifted by a
    factor that the total cancels, so a subnormal arises only where the result is one.
    """
    x = k.tensor("x", dtype, 2)
    out = k.tensor("out", dtype, 2)
    each = k.size("each")
    m = VectorMath(k)
    length = k.index(x.shape[1])
    with k.loop(*share(k, k.task, each, x.shape[0])) as row:
        largest = _largest(k, x[row])
        if may_be_masked:
            largest = k.select(largest.equals(lowest(dtype)), 0, largest)

        def exponential(at: Value, count: Value | None) -> Value:
            # This pass has the most arithmetic, so the next row arrives behind it.
            x.prefetch(row + 1, at)
            out.prefetch(row + 1, at)
            value = m.decay(x.vector(row, at, count=count) - largest, SOFTMAX_LIFT)
            out.store(row, at, value=value, count=count)
            return value

        total = Reducer(k, "add", dtype).along(length, exponential)
        factor = k.select(total.equals(0), 0, 1.0 / total) if may_be_masked else 1.0 / total
        for strip_loop in whole_and_ragged(k, length, k.target.lanes(dtype)):
            with strip_loop as (at, count):
                out.store(row, at, value=out.vector(row, at, count=count) * factor, count=count)


def short_softmax(k: Builder, dtype: np.dtype, may_be_masked: bool, vectors: int) -> None:
    """`softmax`, for rows that fit in `vectors` registers."""
    x = k.tensor("x", dtype, 2)
    out = k.tensor("out", dtype, 2)
    each = k.size("each")
    m = VectorMath(k)
    short = ShortRows(k, x, vectors)
    start, stop = share(k, k.task, each, x.shape[0])
    with short.groups(start, stop) as (first, rows):
        shifts = [short.total("at_least", row) for row in rows]
        if may_be_masked:
            shifts = [k.select(shift.equals(lowest(dtype)), 0, shift) for shift in shifts]
        rows = [[m.decay(value - shift, SOFTMAX_LIFT) for value in row] for row, shift in zip(rows, shifts)]
        totals = [short.total("add", row) for row in rows]
        factors = [k.select(total.equals(0), 0, 1.0 / total) if may_be_masked else 1.0 / total for total in totals]
        for step, (row, factor) in enumerate(zip(rows, factors)):
            with k.when(first + step < stop):
                for value, (at, count) in zip(row, short.strips):
                    out.store(first + step, at, value=value * factor, count=count)


def log_softmax(k: Builder, dtype: np.dtype) -> None:
    """The logarithm of each row's softmax. A task takes `each` rows.

    The largest terms of the sum are exactly 1. They are counted apart, or they would swamp the others, which are all
    that a confident class's result is made of.
    """
    x = k.tensor("x", dtype, 2)
    out = k.tensor("out", dtype, 2)
    each = k.size("each")
    m = VectorMath(k)
    length = k.index(x.shape[1])
    sums = Reducer(k, "add", dtype)
    with k.loop(*share(k, k.task, each, x.shape[0])) as row:
        largest = _largest(k, x[row])

        def shifted(at: Value, count: Value | None) -> Value:
            return x.vector(row, at, count=count) - largest

        def lesser_term(at: Value, count: Value | None) -> Value:
            value = shifted(at, count)
            return k.select(value.equals(0), 0, m.decay(value, SOFTMAX_LIFT))

        ones = sums.along(length, lambda at, count: shifted(at, count).equals(0).astype(dtype))
        logarithm = m.log1p(ones - 1.0 + sums.along(length, lesser_term) * 2.0**-SOFTMAX_LIFT)
        for strip_loop in whole_and_ragged(k, length, k.target.lanes(dtype)):
            with strip_loop as (at, count):
                out.store(row, at, value=shifted(at, count) - logarithm, count=count)
