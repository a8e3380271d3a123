"""Sorts the runs of one unit into regions, each of which a class of sizes and some guards describe."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.compiler.coverage.states import Column, Tensor
from tilewright.errors import Error, OutOfMemoryError
from tilewright.sizes.classes import Around, Classifier, PortClass, SizeClass, Span
from tilewright.sizes.program import SizeProgram

# So many regions, found at random, show well enough how many more there are.
_REGIONS_TO_JUDGE_BY = 8


class Slot(NamedTuple):
    """A number that a `SizeProgram` computes."""

    number: int


class Outcome(NamedTuple):
    """What a unit does for all the sizes of a class that the guards of `sizes` admit."""

    sizes: SizeProgram
    outputs: Sequence[Tensor | None] = ()
    """Each of their columns is an int or a `Slot`."""
    refusal: Error | None = None

    def output(self, number: int, variables: Sequence[Column]) -> Tensor | None:
        x = self.outputs[number]
        if x is None:
            return None
        slots = self.sizes.computed(variables, [each.number for each in x.columns() if isinstance(each, Slot)])
        return x.mapped(lambda column: slots[column.number] if isinstance(column, Slot) else column)


class Part(NamedTuple):
    """The runs that lie in one region, by their numbers, with the variables of its class."""

    rows: np.ndarray
    variables: Sequence[Column]
    outcome: Outcome


class TooManyRegions(Exception):
    """Nearly every size has an outcome of its own."""


class Regions:
    """The regions that have been found so far. `work_out` gives the outcome for a class and its variables."""

    def __init__(self, classifier: Classifier, work_out: Callable[[SizeClass, Sequence[int]], Outcome]) -> None:
        self._classifier = classifier
        self._work_out = work_out
        self._regions: list[tuple[SizeClass, Outcome]] = []
        self._random = np.random.default_rng(0)

    def parts(self, operands: Sequence[Tensor], rows: int, most_regions: int) -> Iterator[Part]:
        """Sort the runs, and work out a new region as long as one of them lies in none."""
        left = np.arange(rows)
        for region in self._regions:
            part, left = _split(*region, operands, left)
            if len(part.rows):
                yield part
            if not len(left):
                return
        uncovered = len(left)
        found = 0
        while len(left):
            # Large regions are the likeliest to be found first, so this estimate is low.
            to_come = len(left) * found // (uncovered - len(left)) if found >= _REGIONS_TO_JUDGE_BY else 1
            if len(self._regions) + to_come > most_regions:
                raise TooManyRegions
            row = self._random.choice(left)
            size_class, variables = self._classify([x.taken(row) for x in operands])
            self._regions.append((size_class, self._work_out(size_class, variables)))
            found += 1
            part, left = _split(*self._regions[-1], operands, left)
            if row not in part.rows:
                raise OutOfMemoryError(f"Inputs of the class {size_class} are larger than any memory.")
            yield part

    def _classify(self, operands: Sequence[Tensor]) -> tuple[SizeClass, list[int]]:
        pinned = self._classifier.pinned
        return self._classifier.classify([_stand_in(x, number in pinned) for number, x in enumerate(operands)])


def _stand_in(x: Tensor, has_values: bool) -> np.ndarray:
    """An array for a tensor of one run. Unless it `has_values`, it has no memory, and must not be read."""
    if has_values:
        return np.array(x.values, f"i{x.dtype.itemsize}").view(x.dtype).reshape(x.shape)
    try:
        return as_strided(np.empty(1, x.dtype), x.shape, [int(stride) * x.dtype.itemsize for stride in x.strides])
    except (ValueError, OverflowError):
        raise OutOfMemoryError(f"A tensor of shape {tuple(map(int, x.shape))} does not fit in memory.") from None


def _split(
    size_class: SizeClass, outcome: Outcome, operands: Sequence[Tensor], rows: np.ndarray
) -> tuple[Part, np.ndarray]:
    """The `rows` that lie in a region, and the others."""
    variables: list[Column] = []
    inside = np.ones(len(rows), bool)
    for port, x in zip(size_class.inputs, operands):
        for found, wanted in _facts(port, x.taken(rows)):
            if isinstance(wanted, Span):
                inside &= (wanted.low <= found) & (found <= wanted.high)
                variables.append(found)
            else:
                inside &= found == wanted
        if not inside.any():
            return Part(rows[inside], (), outcome), rows
    inside[inside] = outcome.sizes.admits(_selected(variables, inside))
    return Part(rows[inside], _selected(variables, inside), outcome), rows[~inside]


def _selected(columns: Sequence[Column], mask: np.ndarray) -> list[Column]:
    return [column[mask] if np.ndim(column) else column for column in columns]


def _facts(port: PortClass, x: Tensor) -> Iterator[tuple[Column, int | Span]]:
    """Each number of a tensor that a class speaks of, and what it must be. Spans come in the order of the variables."""
    if (port.dtype, len(port.shape)) != (x.dtype, len(x.shape)):
        yield False, True
        return
    yield from zip(x.shape, port.shape)
    if isinstance(port.values, bytes):
        yield from zip(x.values or (), np.frombuffer(port.values, f"i{port.dtype.itemsize}").tolist())
    elif port.values is not None:
        yield from zip(x.values or (), port.values)
    else:
        yield x.is_row_major(), port.strides is None
        for stride, wanted in zip(x.strides, port.strides or ()):
            if isinstance(wanted, Around):
                yield stride - x.shape[wanted.axis] * x.strides[wanted.axis], 0
            else:
                yield stride, wanted
