"""Lowers a program for every size in some ranges, by finding the sizes that no template admits yet."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.runner import Runner
from tilewright.compiler.variables import Guards
from tilewright.errors import Error, InvalidArgumentError, OutOfMemoryError
from tilewright.sizes.classes import WIDE, Span, span_of

# Guards are checked on about ten million sizes in a second.
_MOST_POINTS = 1 << 28
_CHUNK_POINTS = 1 << 16
# An op that pins a size needs a template for each, and a network takes about 0.1 s to lower.
_MOST_TRIALS = 4096


class Range(NamedTuple):
    """The sizes from `low` to `high`, inclusive. Equal ranges that have a name take the same size."""

    low: int
    high: int
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.low}:{self.high}"


class RangedInput(NamedTuple):
    dtype: np.dtype
    shape: tuple[int | Range, ...]
    sample: np.ndarray | None = None
    """Elements that are repeated to fill the input, if the program has to be run. The default is ones."""


def cover(runner: Runner, inputs: Sequence[RangedInput]) -> bool:
    """Make the templates, and so the kernels, for all the sizes in the ranges that the program accepts.

    The result says whether that is certain. It is not if the data sets some shapes: those are only sampled.
    """
    search = _Search(runner, inputs)
    if (count := math.prod(each.high - each.low + 1 for each in search.ranges)) > _MOST_POINTS:
        raise InvalidArgumentError(f"The ranges hold {count:,} sets of sizes, but the most is {_MOST_POINTS:,}.")
    for cell in itertools.product(*map(_cut_at_classes, search.ranges)):
        search.cover_cell(cell)
    if search.refusal is not None and not search.accepted:
        raise search.refusal
    return search.is_certain


class _Search:
    """The state of `cover`. A point holds one size for each of `ranges`, and a cell is a box of points in one class."""

    def __init__(self, runner: Runner, inputs: Sequence[RangedInput]) -> None:
        self._runner = runner
        self._inputs = inputs
        self._trials = 0
        self.accepted = False
        self.is_certain = True
        self.refusal: Error | None = None
        self.ranges: list[Range] = []
        self._columns: dict[tuple[int, int], int] = {}
        """For an input and an axis, the place of its size in a point."""
        columns: dict[Hashable, int] = {}
        for number, x in enumerate(inputs):
            for axis, size in enumerate(x.shape):
                if isinstance(size, Range):
                    key = size if size.name else (number, axis)
                    if key not in columns:
                        columns[key] = len(self.ranges)
                        self.ranges.append(size)
                    self._columns[number, axis] = columns[key]

    def cover_cell(self, cell: Sequence[range]) -> None:
        regions: list[_Region] = []
        for points in _points_of(cell):
            for region in regions:
                points = points[~region.holds(points)]
            while len(points):
                regions.append(self._try(points[0].tolist()))
                points = points[1:][~regions[-1].holds(points[1:])]
        if not self.is_certain:
            self._try([sizes[-1] for sizes in cell])

    def _try(self, point: Sequence[int]) -> _Region:
        """Lower the program at a point. The region around it needs the same templates, or is refused as it is."""
        self._trials += 1
        if self._trials > _MOST_TRIALS:
            raise InvalidArgumentError(
                f"Over {_MOST_TRIALS:,} sizes in these ranges each need a plan of their own. Narrow the ranges."
            )
        arrays = [self._array(number, point) for number in range(len(self._inputs))]
        prepared = self._runner.prepare(arrays)
        self.refusal = prepared.refusal or self.refusal
        self.accepted |= prepared.refusal is None
        if prepared.refusal is None and not prepared.is_complete:
            self.is_certain = False
            self._run(arrays)
        return _Region([(each, self._sources(each, arrays, point)) for each in prepared.guards])

    def _run(self, arrays: Sequence[np.ndarray]) -> None:
        # NaN sends a run to a second plan. A model that turns its data into indices may refuse made-up data.
        for given in (arrays, [np.full_like(x, np.nan) if x.dtype.kind == "f" else x for x in arrays]):
            with contextlib.suppress(Error):
                self._runner.run(given)

    def _array(self, number: int, point: Sequence[int]) -> np.ndarray:
        dtype, sizes, sample = self._inputs[number]
        shape = [point[self._columns[number, axis]] if isinstance(n, Range) else n for axis, n in enumerate(sizes)]
        try:
            return np.ones(shape, dtype) if sample is None or not sample.size else np.resize(sample, shape)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"An input of shape {tuple(shape)} does not fit in memory.") from None

    def _sources(self, guards: Guards, arrays: Sequence[np.ndarray], point: Sequence[int]) -> list[_Source]:
        """The variables of the guards in their order, and then the sizes in ranges that the class holds exact."""
        size_class, values = guards.classifier.classify(guards.inputs)
        numbers = {id(x): number for number, x in enumerate(arrays)}
        columns: list[int | None] = []
        exact = []
        for x, port in zip(guards.inputs, size_class.inputs):
            for axis, size in enumerate(port.shape):
                column = self._columns.get((numbers[id(x)], axis))
                if isinstance(size, Span):
                    columns.append(column)
                elif column is not None:
                    exact.append(_Source(column, point[column], False))
            if isinstance(port.values, tuple):
                columns += [None for size in port.values if isinstance(size, Span)]
        return [_Source(column, value, True) for column, value in zip(columns, values, strict=True)] + exact


class _Source(NamedTuple):
    """A size that a template depends on: a column of the points, or else the constant `value`."""

    column: int | None
    value: int
    is_variable: bool
    """Whether the size is a variable of the guards. If not, the template's class holds it exact, at `value`."""


class _Region(NamedTuple):
    """The points that need the same templates as one that has been tried."""

    conditions: list[tuple[Guards, list[_Source]]]

    def holds(self, points: np.ndarray) -> np.ndarray:
        inside = np.ones(len(points), bool)
        for guards, sources in self.conditions:
            variables = [x.value if x.column is None else points[:, x.column] for x in sources if x.is_variable]
            inside &= guards.sizes.admits(variables)
            for source in sources:
                if not source.is_variable:
                    inside &= points[:, source.column] == source.value
        return inside


def _cut_at_classes(sizes: Range) -> Iterator[range]:
    low = sizes.low
    while low <= sizes.high:
        span = span_of(low, WIDE)
        high = min(span.high if isinstance(span, Span) else span, sizes.high)
        yield range(low, high + 1)
        low = high + 1


def _points_of(cell: Sequence[range]) -> Iterator[np.ndarray]:
    """All the points of a cell, as the rows of several matrices."""
    if not cell:
        yield np.empty((1, 0), np.int64)
        return
    lengths = [len(sizes) for sizes in cell]
    for start in range(0, math.prod(lengths), _CHUNK_POINTS):
        numbers = np.arange(start, min(start + _CHUNK_POINTS, math.prod(lengths)))
        yield np.column_stack(np.unravel_index(numbers, lengths)) + [sizes.start for sizes in cell]
