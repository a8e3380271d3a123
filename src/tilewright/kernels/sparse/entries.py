"""Reads the entries of a COO or CSR tensor inside a kernel, trusting none of their indices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.jit import BOOL, INT64, Builder, Status, Value
from tilewright.kernels.loops import share


class Source(NamedTuple):
    """Where an entry's indices are found. The indices are called fields, in the order of the result's axes."""

    dtype: np.dtype
    fields: int
    compressed: tuple[int, ...] = ()
    """In CSR, the fields that hold the batch, if there is one, and the row. Each other field is an array."""

    def first(self, fields: int) -> "Source":
        """The same tensor, for a kernel that needs only the leading fields."""
        needs_rows = any(field < fields for field in self.compressed)
        return Source(self.dtype, fields, self.compressed if needs_rows else ())


class Entries:
    """Declares the arguments of a `Source`. Each task takes one chunk of its entries."""

    def __init__(self, k: Builder, source: Source) -> None:
        self.k = k
        self.source = source
        self.total = k.size("entries")
        self._chunk = k.size("chunk")
        self.sizes = k.sizes("sizes", source.fields)
        stored = [field for field in range(source.fields) if field not in source.compressed]
        self._arrays = {field: k.tensor(f"field{field}", source.dtype, 1) for field in stored}
        if source.compressed:
            self._pointers = k.tensor("pointers", source.dtype, 1)
            self._first_rows = k.tensor("first_rows", INT64, 1)
            self._batch_rows = k.size("batch_rows")

    @contextmanager
    def each(self) -> Iterator[tuple[Value, list[Value]]]:
        """Visit the task's entries in order, giving each one's position and its fields, which are in range."""
        k = self.k
        start, stop = share(k, k.task, self._chunk, self.total)
        with self._rows(start, stop) as (first, last, fields), k.loop(first, last) as position:
            for field, array in self._arrays.items():
                fields[field] = array.load(position).astype(INT64)
                check_index(k, fields[field], self.sizes[field])
            yield position, [fields[field] for field in range(self.source.fields)]

    @contextmanager
    def _rows(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value, dict[int, Value]]]:
        k = self.k
        compressed = self.source.compressed
        if not compressed:
            yield start, stop, {}
            return
        row = k.variable(self._first_rows.load(k.task))
        position = k.variable(start)
        with k.repeat() as leave_if:
            first = position.value
            leave_if(first >= stop)
            k.fail_if(~row.value.within(self._pointers.shape[0] - 1), Status.BAD_INDEX)
            end = self._pointers.load(row.value + 1).astype(INT64)
            k.fail_if((end < first) | (end > self.total), Status.BAD_INDEX)
            position.value = last = k.minimum(end, stop)
            yield first, last, dict(zip(compressed, k.unravel(row.value, [self._batch_rows] * len(compressed))))
            row.value += 1


def check_index(k: Builder, index: Value, size: Value) -> None:
    """Fail unless the index is in range. Without the hint, LLVM treats the code that follows as cold, and spills."""
    k.fail_if(k.call("llvm.expect.i1", [~index.within(size), "i1 false"], BOOL), Status.BAD_INDEX)


def pack(fields: Sequence[Value], widths: Sequence[Value]) -> Value:
    """The key whose bits are the fields side by side, the first being the most significant."""
    key = fields[0]
    for field, width in zip(fields[1:], widths[1:]):
        key = (key << width) | field
    return key


def unpack(key: Value, widths: Sequence[Value]) -> list[Value]:
    fields = []
    for width in reversed(widths[1:]):
        fields.append(key & low_bits(width))
        key = key >> width
    return [key, *reversed(fields)]


def low_bits(count: Value) -> Value:
    return (count.like(1) << count) - 1
