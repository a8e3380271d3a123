"""A stable counting sort of sparse entries into buckets, on many threads: count, add up, scatter."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.jit import INT64, Builder, Value, View
from tilewright.kernels.sparse.entries import Entries, Source, check_index, pack


def count(k: Builder, source: Source) -> None:
    """counts[task, b] = how many of the task's entries have b = key >> shift."""
    entries = Entries(k, source)
    widths = k.sizes("widths", source.fields)
    shift = k.size("shift")
    counts = k.tensor("counts", source.dtype, 2)[k.task]
    clear(k, counts, counts.shape[0])
    with entries.each() as (_, fields):
        post_increment(counts, pack(fields, widths) >> shift)


def add_up(k: Builder, dtype: np.dtype) -> None:
    """Turn each count into the place of its first entry, and note where each bucket starts and the last one ends."""
    counts = k.tensor("counts", dtype, 2)
    starts = k.tensor("starts", dtype, 1)
    chunks, buckets = counts.shape
    total = k.variable(k.constant(0, dtype))
    with k.loop(buckets) as bucket:
        starts.store(bucket, value=total.value)
        with k.loop(chunks) as chunk:
            size = counts.load(chunk, bucket)
            counts.store(chunk, bucket, value=total.value)
            total.value += size
    starts.store(buckets, value=total.value)


def scatter_fields(k: Builder, source: Source, payload: np.dtype, prefetch: bool) -> None:
    """Move each COO entry to its final place, when the first field alone decides it."""
    entries = Entries(k, source)
    outputs = [k.tensor(f"out{number}", source.dtype, 1) for number in range(source.fields)]
    _scatter(k, entries, outputs, payload, prefetch, lambda fields: (fields[0], fields))


def scatter_keys(k: Builder, source: Source, payload: np.dtype, planes: int) -> None:
    """Move each entry to the bucket key >> shift, with its key's low words in one or two planes."""
    entries = Entries(k, source)
    widths = k.sizes("widths", source.fields)
    shift = k.size("shift")
    outputs = [k.tensor(f"plane{number}", source.dtype, 1) for number in range(planes)]

    def route(fields: list[Value]) -> tuple[Value, list[Value]]:
        key = pack(fields, widths)
        return key >> shift, [key, key >> 32][:planes]

    _scatter(k, entries, outputs, payload, True, route)


def clear(k: Builder, counts: View, length: Value | int) -> None:
    lanes = k.target.lanes(counts.dtype)
    with k.loop(0, length, lanes) as start:
        counts.store(start, value=k.zeros(counts.dtype), count=length - start)


def running_sum(k: Builder, counts: View, length: Value) -> None:
    """Turn each count into the sum of those before it."""
    total = k.variable(k.constant(0, counts.dtype))
    with k.loop(length) as number:
        size = counts.load(number)
        counts.store(number, value=total.value)
        total.value += size


def post_increment(counters: View, number: Value) -> Value:
    """Add one to a counter, and give what it held."""
    held = counters.load(number)
    counters.store(number, value=held + 1)
    return held.astype(INT64)


def _scatter(
    k: Builder,
    entries: Entries,
    indices: Sequence[View],
    payload: np.dtype,
    prefetch: bool,
    route: Callable[[list[Value]], tuple[Value, list[Value]]],
) -> None:
    """`route(fields)` gives an entry's bucket, and what to store for it in each of `indices`."""
    values = k.tensor("values", payload, 1)
    outputs = [*indices, k.tensor("out_values", payload, 1)]
    cursors = k.tensor("counts", entries.source.dtype, 2)[k.task]
    with entries.each() as (position, fields):
        bucket, items = route(fields)
        place = post_increment(cursors, bucket)
        # Another thread may have changed the indices since they were counted.
        check_index(k, place, entries.total)
        for output, item in zip(outputs, [*items, values.load(position)]):
            # The hardware follows a few dozen streams, and here each bucket is one.
            if prefetch:
                output.prefetch(place + k.target.line_bytes // output.dtype.itemsize, write=True)
            output.store(place, value=item.astype(output.dtype))
