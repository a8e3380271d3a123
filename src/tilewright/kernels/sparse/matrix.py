"""The transpose of a CSR matrix as one counting sort by column: count, add up, scatter.

The rows are cut into chunks, and each chunk has a counter for each column, which later becomes its cursor. The last
chunk's counter for column c is `out_crows[c + 1]`, so that cursor stops where row c of the result ends.

No index is trusted, even on its second reading: another thread may have changed it since the first.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tilewright.jit import INT64, Builder, Status, Value, View
from tilewright.kernels.loops import whole_and_ragged
from tilewright.kernels.sparse.entries import check_index
from tilewright.kernels.sparse.scatter import post_increment

# Nearly all the work is scalar, and it ran 15% slower after a few AVX-512 instructions had lowered the clock.
_MOST_VECTOR_BYTES = 32
_COUNTED_AT_ONCE = 16
# A stretch of entries is scattered in the way that suits a sample of its first ones.
_STRETCH = 1 << 14
_SAMPLE = 256
# How many entries ahead to prefetch: the columns while counting, and the result while it is filled roughly in order.
_INPUT_LEAD = 1024
_OUTPUT_LEAD = 2048
# Scattered writes are each fetched this many entries ahead, which halved the time of a uniform matrix.
_LOOKAHEAD = 16
# The result of this many entries stays in L2 or L3. On Zen 5, fetching it ahead took a fifth longer.
_CACHED_ENTRIES = 1 << 18


class _Transpose:
    """Declares the arrays of a matrix and of its transpose, and emits the stages."""

    def __init__(self, k: Builder, index: np.dtype, payload: np.dtype) -> None:
        self._crows = k.tensor("crows", index, 1)
        self._cols = k.tensor("cols", index, 1)
        self._values = k.tensor("values", payload, 1)
        self._out_crows = k.tensor("out_crows", index, 1)
        self._out_cols = k.tensor("out_cols", index, 1)
        self._out_values = k.tensor("out_values", payload, 1)

        self._k = k
        self._index = index
        self._lanes = min(k.target.vector_bytes, _MOST_VECTOR_BYTES) // index.itemsize
        self.entries = k.index(self._cols.shape[0])
        self.rows = k.index(self._crows.shape[0] - 1)
        self.columns = k.index(self._out_crows.shape[0] - 1)
        self.last_counters = self._out_crows.moved(1)

    def check_crows(self) -> None:
        """Fail unless the row pointers rise from 0 to the number of entries."""
        k = self._k
        crows = self._crows
        spans_entries = crows.load(0).equals(0) & crows.load(self.rows).astype(INT64).equals(self.entries)
        k.fail_if(~spans_entries, Status.BAD_INDEX)
        for strip_loop in whole_and_ragged(k, self.rows, self._lanes):
            with strip_loop as (row, count):
                rises = self._vector(crows, row, count) <= self._vector(crows, row + 1, count)
                k.fail_if(~k.all(rises), Status.BAD_INDEX)
        self._out_crows.store(0, value=0)

    def count(self, start_row: Value, stop_row: Value, counters: View) -> None:
        k = self._k
        start = self._start_of(start_row)
        stop = self._start_of(stop_row)
        self._fill(counters, self.columns, 0)
        whole = stop - (stop - start) % _COUNTED_AT_ONCE
        with k.loop(start, whole, _COUNTED_AT_ONCE) as first:
            self._cols.prefetch(first + _INPUT_LEAD, level=1)
            for step in range(_COUNTED_AT_ONCE):
                post_increment(counters, self._column(first + step))
        with k.loop(whole, stop) as position:
            post_increment(counters, self._column(position))

    def add_up(self, others: View) -> None:
        """Turn each count into the place of its first entry. `others` are the counters of all but the last chunk."""
        k = self._k
        last = self.last_counters
        chunks = others.shape[0]
        before = k.variable(k.constant(0, self._index, self._lanes))
        for strip_loop in whole_and_ragged(k, self.columns, self._lanes):
            with strip_loop as (column, count):
                sizes = k.variable(self._vector(last, column, count))
                with k.loop(chunks) as chunk:
                    sizes.value += self._vector(others[chunk], column, count)
                ends = _running_sum(sizes.value)
                places = k.variable(before.value + ends - sizes.value)
                with k.loop(chunks) as chunk:
                    own = self._vector(others[chunk], column, count)
                    others.store(chunk, column, value=places.value, count=count)
                    places.value += own
                last.store(column, value=places.value, count=count)
                before.value += ends.shuffle([self._lanes - 1] * self._lanes)

    def scatter(self, start_row: Value, stop_row: Value, cursors: View) -> None:
        """Move the entries. Each loop is a subroutine: inline, it would spill registers, and be a tenth slower."""
        k = self._k
        is_small = self.entries <= _CACHED_ENTRIES
        with k.when(is_small), k.subroutine():
            self._scatter_locally((start_row, stop_row), cursors, prefetches=False)
        stretch_rows = k.maximum(_STRETCH * self.rows // k.maximum(self.entries, 1), 1)
        with k.when(~is_small), k.loop(start_row, stop_row, stretch_rows) as row:
            rows = (row, k.minimum(row + stretch_rows, stop_row))
            is_scattered = self._is_scattered(self._start_of(row), self._start_of(rows[1]), cursors)
            with k.when(is_scattered), k.subroutine():
                self._scatter_with_lookahead(rows, cursors)
            with k.when(~is_scattered), k.subroutine():
                self._scatter_locally(rows, cursors, prefetches=True)

    def _is_scattered(self, start: Value, stop: Value, cursors: View) -> Value:
        """Whether few of the first entries go to a line that an earlier one went to, by a model of a small cache."""
        k = self._k
        slots = 2 * _SAMPLE
        lines = k.local(self._index, slots)
        misses = k.variable(0)
        self._fill(lines, k.index(slots), -1)
        with k.loop(start, k.minimum(start + _SAMPLE, stop)) as position:
            line = cursors.load(self._column(position)) // (k.target.line_bytes // self._index.itemsize)
            slot = line.astype(INT64) & (slots - 1)
            misses.value += (~lines.load(slot).equals(line)).astype(INT64)
            lines.store(slot, value=line)
        return misses.value > 2 * _SAMPLE // 3

    def _scatter_with_lookahead(self, rows: tuple[Value, Value], cursors: View) -> None:
        k = self._k
        with self._each_row(*rows) as (row, first, end), k.loop(first, end) as position:
            later = k.minimum(position + _LOOKAHEAD, self.entries - 1)
            later_place = cursors.load(self._column(later)).astype(INT64)
            for output in (self._out_cols, self._out_values):
                output.prefetch(later_place, level=1, write=True)
            self._move(position, row, cursors)

    def _scatter_locally(self, rows: tuple[Value, Value], cursors: View, prefetches: bool) -> None:
        k = self._k
        with self._each_row(*rows) as (row, first, end):
            for output in (self._out_cols, self._out_values) if prefetches else ():
                output.prefetch(first + _OUTPUT_LEAD, level=1, write=True)
            with k.loop(first, end) as position:
                self._move(position, row, cursors)

    def _move(self, position: Value, row: Value, cursors: View) -> None:
        column = self._column(position)
        cursor = cursors.load(column)
        cursors.store(column, value=cursor + 1)
        place = cursor.astype(np.dtype(f"u{self._index.itemsize}")).astype(INT64)
        check_index(self._k, place, self.entries)
        self._out_cols.store(place, value=row.astype(self._index))
        self._out_values.store(place, value=self._values.load(position))

    @contextmanager
    def _each_row(self, start_row: Value, stop_row: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop that gives each row, its first entry and its end."""
        first = self._k.variable(self._start_of(start_row))
        with self._k.loop(start_row, stop_row) as row:
            end = self._start_of(row + 1)
            yield row, first.value, end
            first.value = end

    def _start_of(self, row: Value) -> Value:
        position = self._crows.load(row).astype(INT64)
        check_index(self._k, position, self.entries + 1)
        return position

    def _column(self, position: Value) -> Value:
        column = self._cols.load(position).astype(INT64)
        check_index(self._k, column, self.columns)
        return column

    def _vector(self, indices: View, start: Value, count: Value | None) -> Value:
        return indices.vector(start, count=count, lanes=self._lanes)

    def _fill(self, indices: View, length: Value, number: int) -> None:
        for strip_loop in whole_and_ragged(self._k, length, self._lanes):
            with strip_loop as (start, count):
                indices.store(start, value=self._k.constant(number, self._index, self._lanes), count=count)


def _running_sum(vector: Value) -> Value:
    """Each lane plus all those before it."""
    lanes = vector.lanes
    distance = 1
    while distance < lanes:
        earlier = [lane - distance if lane >= distance else lanes + lane for lane in range(lanes)]
        vector = vector + vector.shuffle(earlier, vector.like(0))
        distance *= 2
    return vector


def transpose_matrix(k: Builder, index: np.dtype, payload: np.dtype) -> None:
    """All the stages in one task, on one chunk."""
    matrix = _Transpose(k, index, payload)
    start = k.index(0)
    matrix.check_crows()
    matrix.count(start, matrix.rows, matrix.last_counters)
    matrix.add_up(others=matrix.last_counters.restrided((0, 0), (0, 1)))
    matrix.scatter(start, matrix.rows, matrix.last_counters)


class _Chunks:
    """Declares the further arguments of the kernels that run one stage each. Chunk i begins at first_rows[i]."""

    def __init__(self, k: Builder, matrix: _Transpose, index: np.dtype) -> None:
        first_rows = k.tensor("first_rows", INT64, 1)
        counters = k.tensor("counters", index, 1)
        others = first_rows.shape[0] - 2
        self.other_counters = counters.restrided((others, matrix.columns), (counters.shape[0] // others, 1))
        self.own_counters = self.other_counters[k.task].where(k.task < others, matrix.last_counters)
        self.own_rows = first_rows.load(k.task), first_rows.load(k.task + 1)


def count_columns(k: Builder, index: np.dtype, payload: np.dtype) -> None:
    """The first stage, with one task for each chunk."""
    matrix = _Transpose(k, index, payload)
    chunks = _Chunks(k, matrix, index)
    with k.when(k.task.equals(0)):
        matrix.check_crows()
    matrix.count(*chunks.own_rows, chunks.own_counters)


def add_up_columns(k: Builder, index: np.dtype, payload: np.dtype) -> None:
    """The second stage, in one task."""
    matrix = _Transpose(k, index, payload)
    matrix.add_up(_Chunks(k, matrix, index).other_counters)


def scatter_rows(k: Builder, index: np.dtype, payload: np.dtype) -> None:
    """The last stage, with one task for each chunk."""
    matrix = _Transpose(k, index, payload)
    chunks = _Chunks(k, matrix, index)
    matrix.scatter(*chunks.own_rows, chunks.own_counters)
