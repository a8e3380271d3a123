"""Finishes a sparse sort: orders each bucket by radix passes in the cache, and unpacks its keys in place."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Status, Value, View
from tilewright.kernels.sparse.entries import low_bits, unpack
from tilewright.kernels.sparse.scatter import clear, post_increment, running_sum

WORD = np.dtype(np.uint32)
_DOUBLE_WORD = np.dtype(np.uint64)

Record = tuple[Value, Value]
"""An entry's key and payload."""


class Records(NamedTuple):
    """How entries are held while they are sorted. In scratch, each is a row of 32-bit words."""

    index_type: np.dtype
    payload: np.dtype
    key_words: int

    @property
    def planes(self) -> int:
        """How many arrays of the index type hold the keys outside scratch."""
        return self.key_words if self.index_type.itemsize == 4 else 1

    @property
    def words(self) -> int:
        return self.key_words + max(1, self.payload.itemsize // 4)

    def load(self, row: View) -> Record:
        key = _load_words(row, 0, self.key_words)
        payload = _load_words(row, self.key_words, self.words - self.key_words)
        return key.astype(INT64), payload.astype(self.payload)

    def store(self, row: View, record: Record) -> None:
        key, payload = record
        _store_words(row, 0, self.key_words, key)
        _store_words(row, self.key_words, self.words - self.key_words, payload)


def sort_buckets(k: Builder, records: Records, rank: int, compressed: bool) -> None:
    """Sort bucket `task` by `passes` digits of `digit_bits`, the lowest of which starts at the bit `sorted_bits`.

    The planes may be the outputs' own memory. CSR stores only the last field, and notes in `ends` where each row
    that has entries ends. The passes alternate between the two `halves` of the scratch.
    """
    starts = k.tensor("starts", records.index_type, 1)
    values = k.tensor("out_values", records.payload, 1)
    planes = [k.tensor(f"plane{number}", records.index_type, 1) for number in range(records.planes)]
    outputs = [k.tensor(f"out{number}", records.index_type, 1) for number in range(1 if compressed else rank)]
    widths = k.sizes("widths", rank)
    shift = k.size("shift")
    sorted_bits = k.size("sorted_bits")
    digit_bits = k.size("digit_bits")
    passes = k.size("passes")
    if compressed:
        ends = k.tensor("ends", records.index_type, 1)
        batch_rows = k.size("batch_rows")
    counts = k.scratch("counts", records.index_type, 1)
    halves = k.scratch("halves", WORD, 3)
    halves = halves.restrided(halves.shape, (halves.strides[0], records.words, 1))
    first = starts.load(k.task).astype(INT64)
    size = starts.load(k.task + 1).astype(INT64) - first

    def from_planes(position: Value) -> Record:
        key = planes[0].load(first + position).astype(INT64)
        if len(planes) == 2:
            key = (key & 0xFFFFFFFF) | (planes[1].load(first + position).astype(INT64) << 32)
        return key, values.load(first + position)

    def radix_pass(number: Value, read: Callable[[Value], Record]) -> None:
        lowest = sorted_bits + number * digit_bits
        mask = low_bits(k.minimum(digit_bits, shift - lowest))
        clear(k, counts, mask + 1)
        with k.loop(size) as position:
            post_increment(counts, (read(position)[0] >> lowest) & mask)
        running_sum(k, counts, mask + 1)
        destination = halves[number & 1]
        with k.loop(size) as position:
            record = read(position)
            records.store(destination[post_increment(counts, (record[0] >> lowest) & mask)], record)

    with k.when(size > 0):
        radix_pass(k.index(0), from_planes)
        with k.loop(1, passes) as number:
            radix_pass(number, lambda position: records.load(halves[(number - 1) & 1, position]))

        ordered = halves[(passes - 1) & 1]
        with k.loop(size) as position:
            key, payload = records.load(ordered[position])
            # The key's top bits are the bucket's number, and a record may be too narrow to hold them.
            fields = unpack((key & low_bits(shift)) | (k.task << shift), widths)
            for output, field in zip(outputs, fields[-len(outputs) :]):
                output.store(first + position, value=field.astype(records.index_type))
            values.store(first + position, value=payload)
            if compressed:
                row = fields[0] if rank == 2 else fields[0] * batch_rows + fields[1]
                k.fail_if(~row.within(ends.shape[0]), Status.BAD_INDEX)
                ends.store(row, value=(first + position + 1).astype(records.index_type))


def fill_empty_rows(k: Builder, dtype: np.dtype) -> None:
    """Give each empty row, whose end is still 0, the end of the row before it."""
    ends = k.tensor("ends", dtype, 1)
    end = k.variable(k.constant(0, dtype))
    with k.loop(ends.shape[0]) as row:
        end.value = k.maximum(end.value, ends.load(row))
        ends.store(row, value=end.value)


def _store_words(row: View, start: int, words: int, value: Value) -> None:
    row.store(start, value=value.astype(WORD if words == 1 else _DOUBLE_WORD).reinterpret(WORD))


def _load_words(row: View, start: int, words: int) -> Value:
    return row.vector(start, lanes=words).reinterpret(WORD if words == 1 else _DOUBLE_WORD)
