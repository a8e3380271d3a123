"""What is known about a schedule's registers in many runs at once. Each run is a row, and each number a column."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Column = Any
"""An int64 array with a number for each row, or one int that holds in all rows."""

# A tensor of more elements is no shape.
MOST_VALUES = 64


class Tensor(NamedTuple):
    """A register's tensor. Its strides count elements."""

    dtype: np.dtype
    shape: tuple[Column, ...]
    strides: tuple[Column, ...]
    values: tuple[Column, ...] | None = None
    """The bits of each element as a signed integer, in row-major order, if they are known."""
    most: Column | None = None
    """If this is set, the tensor's one element may be any number from `values[0]` up to it."""

    @classmethod
    def row_major(cls, dtype: np.dtype, shape: Sequence[Column], values: tuple[Column, ...] | None = None) -> Tensor:
        strides: list[Column] = []
        spanned = 1
        for size in reversed(shape):
            strides.insert(0, spanned)
            spanned = spanned * size
        return cls(dtype, tuple(shape), tuple(strides), values)

    @property
    def is_known(self) -> bool:
        return self.values is not None and self.most is None

    def is_row_major(self) -> Column:
        """As in NumPy, an empty tensor is, and the stride of an axis of size 1 does not count."""
        fits = True
        is_empty = False
        for size, stride, dense in zip(self.shape, self.strides, Tensor.row_major(self.dtype, self.shape).strides):
            fits = fits & ((size == 1) | (stride == dense))
            is_empty = is_empty | (size == 0)
        return fits | is_empty

    def without_values(self) -> Tensor:
        return Tensor(self.dtype, self.shape, self.strides)

    def columns(self) -> list[Column]:
        return [*self.shape, *self.strides, *(self.values or ()), *([] if self.most is None else [self.most])]

    def mapped(self, function: Callable[[Column], Column]) -> Tensor:
        """The tensor with `function` applied to its `columns`, in their order."""
        shape = tuple(map(function, self.shape))
        strides = tuple(map(function, self.strides))
        values = self.values and tuple(map(function, self.values))
        return Tensor(self.dtype, shape, strides, values, None if self.most is None else function(self.most))

    def taken(self, rows: Any) -> Tensor:
        """The tensor in the rows with these numbers."""
        return self.mapped(lambda column: column[rows] if np.ndim(column) else column)


def values_of(x: np.ndarray) -> tuple[int, ...] | None:
    """The elements as `Tensor.values`, or None if they are too many."""
    return tuple(np.frombuffer(x.tobytes(), f"i{x.itemsize}").tolist()) if x.size <= MOST_VALUES else None


class States(NamedTuple):
    """The registers of some runs. Nothing is known about a register that is not listed."""

    rows: int
    registers: Mapping[int, Tensor]

    def taken(self, rows: np.ndarray) -> States:
        """The runs with these numbers."""
        return States(len(rows), {register: x.taken(rows) for register, x in self.registers.items()})

    def where(self, condition: Column) -> States:
        return self if np.all(condition) else self.taken(np.flatnonzero(np.broadcast_to(condition, self.rows)))

    def updated(self, changes: Mapping[int, Tensor | None]) -> States:
        """None stands for a tensor that is not known."""
        registers = {**self.registers, **changes}
        return States(self.rows, {register: x for register, x in registers.items() if x is not None})

    def columns(self) -> list[Column]:
        return [column for _, x in sorted(self.registers.items()) for column in x.columns()]

    def structure(self) -> Hashable:
        """States of one structure have the same columns, so that their rows can be joined."""
        return tuple(
            (register, x.dtype, len(x.shape), x.values and len(x.values), x.most is None)
            for register, x in sorted(self.registers.items())
        )


def merged(all_states: Iterable[States]) -> list[States]:
    """The same runs, joined as far as their structures allow, and with no row twice."""
    groups = defaultdict[Hashable, list[States]](list)
    for states in all_states:
        groups[states.structure()].append(states)
    return [_distinct(_joined(group)) for group in groups.values()]


def _joined(group: Sequence[States]) -> States:
    def joined_column(parts: Sequence[Column]) -> Column:
        if not any(map(np.ndim, parts)) and len(set(parts)) == 1:
            return parts[0]
        return np.concatenate([np.broadcast_to(part, states.rows) for part, states in zip(parts, group)])

    if len(group) == 1:
        return group[0]
    columns = map(joined_column, zip(*(states.columns() for states in group)))
    registers = {register: x.mapped(lambda _: next(columns)) for register, x in sorted(group[0].registers.items())}
    return States(sum(states.rows for states in group), registers)


def _distinct(states: States) -> States:
    varying = [column for column in states.columns() if np.ndim(column)]
    if not varying:
        return states._replace(rows=1)
    order = np.lexsort(varying)
    differs = np.any([np.diff(column[order]) for column in varying], axis=0)
    return states if differs.all() else states.taken(order[np.append(True, differs)])
