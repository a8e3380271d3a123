"""Sorts entries whose indices fit one 63-bit key, in one counting pass or in buckets that fit the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.jit import current_target
from tilewright.kernels.sparse import buckets as sparse_buckets
from tilewright.kernels.sparse import scatter as sparse_scatter
from tilewright.kernels.sparse.buckets import WORD, Records
from tilewright.kernels.sparse.entries import Source
from tilewright.sizes.rounding import ceil_div
from tilewright.sparse import schedule
from tilewright.sparse.native import Calls, chunks_for, empty


@dataclass(frozen=True)
class Problem:
    """The entries to sort, of which there is at least one. A field is the index on one of the result's axes."""

    source: Source
    sizes: tuple[int, ...]
    arrays: dict[int, np.ndarray]
    """The indices of each field that is not compressed."""
    pointers: np.ndarray | None
    """In CSR, where each row starts, counted through all the batches."""
    payload: np.ndarray
    """What moves with each entry, as an unsigned integer: its value or its position."""
    sort_fields: int
    """How many leading fields decide the order."""
    threads: int

    @property
    def widths(self) -> list[int]:
        return [schedule.field_width(size, self.source.dtype) for size in self.sizes]

    def arguments(self, source: Source, chunk: int) -> dict[str, Any]:
        """The kernel arguments that `Entries` declares. `source` is this problem's own, or its leading fields."""
        entries = len(self.payload)
        arguments: dict[str, Any] = {"entries": entries, "chunk": chunk, "sizes": self.sizes[: source.fields]}
        arguments |= {f"field{field}": array for field, array in self.arrays.items() if field < source.fields}
        if source.compressed and self.pointers is not None:
            first_rows = self.pointers.searchsorted(np.arange(0, entries, chunk, dtype=source.dtype), "right") - 1
            # The first chunk starts at row 0 even if that is empty, so that the kernel checks every pointer.
            first_rows[0] = 0
            arguments |= {"pointers": self.pointers, "first_rows": first_rows.astype(np.int64)}
            arguments["batch_rows"] = self.sizes[source.compressed[-1]]
        return arguments


@dataclass(frozen=True)
class Destination:
    """The arrays to fill: for COO every field, and for CSR the last field and the row pointers."""

    indices: Sequence[np.ndarray]
    pointers: np.ndarray | None
    payload: np.ndarray

    def arguments(self) -> dict[str, np.ndarray]:
        return {"out_values": self.payload} | {f"out{number}": array for number, array in enumerate(self.indices)}


def sort(problem: Problem, result: Destination) -> None:
    entries = len(problem.payload)
    buckets = problem.sizes[0]
    # One pass needs a counter for each value of the first field. `sparse.matrix` has the one pass for CSR.
    if problem.sort_fields == 1 and result.pointers is None and buckets <= entries:
        arrays = (*result.indices, result.payload)
        result_bytes = sum(array.nbytes for array in arrays)
        if schedule.suits_one_pass(problem.arrays[0], buckets, len(arrays), result_bytes):
            is_large = result_bytes > schedule.SMALL_BYTES
            prefetch = is_large and schedule.streams_fit(buckets, len(arrays), current_target())
            return _sort_in_one_pass(problem, result, prefetch)
    _sort_in_buckets(problem, result)


def _sort_in_one_pass(problem: Problem, result: Destination, prefetch: bool) -> None:
    source = problem.source
    entries = len(problem.payload)
    buckets = problem.sizes[0]
    # Each chunk has counters of its own, which together must not outgrow the entries.
    chunk = ceil_div(entries, min(chunks_for(entries, problem.threads), max(1, entries // max(1, buckets))))
    starts = empty((buckets + 1,), source.dtype)
    calls = Calls(problem.threads)
    counts = _count(calls, problem, chunk, fields=1, shift=0, starts=starts)
    arguments = problem.arguments(source, chunk) | result.arguments()
    options = (source, problem.payload.dtype, prefetch)
    calls.add(sparse_scatter.scatter_fields, options, len(counts), values=problem.payload, counts=counts, **arguments)
    calls.run()


def _sort_in_buckets(problem: Problem, result: Destination) -> None:
    source = problem.source
    widths = problem.widths
    entries = len(problem.payload)
    key_bits = sum(widths)
    sort_bits = sum(widths[: problem.sort_fields])
    # A row of CSR must lie in one bucket, so that one task writes its end.
    most_bucket_bits = sort_bits if result.pointers is None else min(sort_bits, sum(widths[:-1]))
    entry_bytes = 8 + problem.payload.itemsize
    passes = schedule.choose_passes(entries, entry_bytes, sort_bits, most_bucket_bits, current_target())
    shift = key_bits - passes.bucket_bits
    records = Records(source.dtype, problem.payload.dtype, key_words=1 if shift <= 32 else 2)
    # Between the passes, keys are held in the result's own arrays.
    # Fresh memory would cost its page faults, and be cold when written.
    spare = [empty((entries,), source.dtype) for _ in range(records.planes - len(result.indices))]
    planes = {f"plane{number}": plane for number, plane in enumerate([*result.indices, *spare][: records.planes])}
    starts = empty(((1 << passes.bucket_bits) + 1,), source.dtype)

    calls = Calls(problem.threads)
    chunk = ceil_div(entries, chunks_for(entries, problem.threads))
    fields = next(count for count in range(1, len(widths) + 1) if sum(widths[:count]) >= passes.bucket_bits)
    counts = _count(calls, problem, chunk, fields, sum(widths[:fields]) - passes.bucket_bits, starts)
    calls.add(
        sparse_scatter.scatter_keys,
        (source, records.payload, records.planes),
        len(counts),
        values=problem.payload,
        out_values=result.payload,
        counts=counts,
        widths=widths,
        shift=shift,
        **planes,
        **problem.arguments(source, chunk),
    )
    calls.run()

    # Every thread reserves room for the largest bucket, and few can be busy if that one holds most of the entries.
    largest = int(np.diff(starts).max())
    calls = Calls(min(problem.threads, 2 * entries // largest))
    rows: dict[str, Any] = {}
    if result.pointers is not None:
        result.pointers[:] = 0
        rows = {"ends": result.pointers[1:], "batch_rows": problem.sizes[-2]}
    calls.add(
        sparse_buckets.sort_buckets,
        (records, source.fields, bool(rows)),
        len(starts) - 1,
        starts=starts,
        widths=widths,
        shift=shift,
        sorted_bits=key_bits - sort_bits,
        digit_bits=passes.digit_bits,
        passes=passes.digits,
        counts=calls.scratch((1 << passes.digit_bits,), source.dtype),
        halves=calls.scratch((min(2, passes.digits), largest, records.words), WORD),
        **planes,
        **rows,
        **result.arguments(),
    )
    if rows:
        calls.add(sparse_buckets.fill_empty_rows, (source.dtype,), 1, ends=rows["ends"])
    calls.run()


def _count(calls: Calls, problem: Problem, chunk: int, fields: int, shift: int, starts: np.ndarray) -> np.ndarray:
    """Add the calls that fill `starts`, and give the place of each chunk's first entry in each bucket."""
    source = problem.source.first(fields)
    buckets = len(starts) - 1
    # Spare counters keep two threads off one cache line.
    counts = empty((ceil_div(len(problem.payload), chunk), buckets + 32), source.dtype)[:, :buckets]
    arguments = problem.arguments(source, chunk) | {"widths": problem.widths[:fields], "shift": shift}
    calls.add(sparse_scatter.count, (source,), len(counts), counts=counts, **arguments)
    calls.add(sparse_scatter.add_up, (source.dtype,), 1, counts=counts, starts=starts)
    return counts
