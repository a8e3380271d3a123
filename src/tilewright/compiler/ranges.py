"""Makes the templates of a program for every size in some ranges."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.coverage.states import MOST_VALUES, Column, Tensor, values_of
from tilewright.compiler.coverage.walk import Doubt, Walk
from tilewright.compiler.runner import Runner
from tilewright.errors import Error, InvalidArgumentError, OutOfMemoryError
from tilewright.runtime.machine import Machine
from tilewright.sizes.classes import WIDE, Span, span_of
from tilewright.sizes.rounding import ceil_div

# Guards are checked on several million sizes in a second.
_MOST_POINTS = 1 << 28
_CHUNK_POINTS = 1 << 15
_MOST_ELEMENTS = 1 << 44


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
    """Elements that are repeated to fill the input, where its values matter. The default is ones."""
    guess: str | None = None
    """If nobody has given its sizes, the input's name."""


def cover(runner: Runner, inputs: Sequence[RangedInput], machine: Machine | None = None) -> set[Doubt]:
    """Make the templates, and so the kernels, for all the sizes in the ranges that the program accepts.

    They go to `machine`, if another than the runner serves its schedule.
    Returns the reasons, if any, why some shapes were only sampled. Only then does it run the program.
    """
    ranges = {
        _key(number, axis, size): size
        for number, x in enumerate(inputs)
        for axis, size in enumerate(x.shape)
        if isinstance(size, Range)
    }
    _check_size(inputs, ranges)
    machine = machine or runner
    walk = Walk(runner.units, machine.templates)
    for rows, point in _points(ranges):
        walk.follow([_tensor(x, shape) for x, shape in zip(inputs, _shapes(inputs, point))], rows)
    if walk.refusal is not None and not walk.is_accepted:
        raise walk.refusal
    if walk.doubts - {Doubt.INPUT_VALUES}:
        for corner in _corners(ranges):
            _run(machine, [_array(x, shape) for x, shape in zip(inputs, _shapes(inputs, corner))])
    return walk.doubts


def _key(number: int, axis: int, size: Range) -> Hashable:
    """The axes of one key take the same size."""
    return size if size.name else (number, axis)


def _check_size(inputs: Sequence[RangedInput], ranges: Mapping[Hashable, Range]) -> None:
    if (count := math.prod(each.high - each.low + 1 for each in ranges.values())) > _MOST_POINTS:
        raise InvalidArgumentError(f"The ranges hold {count:,} sets of sizes, but the most is {_MOST_POINTS:,}.")
    for shape in _shapes(inputs, {key: each.high for key, each in ranges.items()}):
        if math.prod(size or 1 for size in shape) > _MOST_ELEMENTS:
            raise OutOfMemoryError(f"An input of shape {shape} does not fit in memory.")


def _shapes(inputs: Sequence[RangedInput], point: Mapping[Hashable, Column]) -> Iterator[tuple[Column, ...]]:
    """The inputs' shapes at a point, which has a size for each range."""
    for number, x in enumerate(inputs):
        yield tuple(point[_key(number, axis, n)] if isinstance(n, Range) else n for axis, n in enumerate(x.shape))


def _points(ranges: Mapping[Hashable, Range]) -> Iterator[tuple[int, dict[Hashable, Column]]]:
    """All the points, in chunks: how many, and a column for each range. Every chunk is spread over the whole."""
    lengths = [each.high - each.low + 1 for each in ranges.values()]
    count = math.prod(lengths)
    chunks = ceil_div(count, _CHUNK_POINTS)
    for first in range(chunks):
        numbers = np.arange(first, count, chunks)
        steps = np.unravel_index(numbers, lengths) if lengths else ()
        yield len(numbers), {key: each.low + step for (key, each), step in zip(ranges.items(), steps)}


def _corners(ranges: Mapping[Hashable, Range]) -> Iterator[dict[Hashable, int]]:
    """The smallest and the largest point of each class."""
    for cell in itertools.product(*map(_cut_at_classes, ranges.values())):
        for corner in dict.fromkeys(zip(*cell)) if cell else [()]:
            yield dict(zip(ranges, corner))


def _cut_at_classes(sizes: Range) -> Iterator[tuple[int, int]]:
    low = sizes.low
    while low <= sizes.high:
        span = span_of(low, WIDE)
        high = min(span.high if isinstance(span, Span) else span, sizes.high)
        yield low, high
        low = high + 1


def _tensor(x: RangedInput, shape: tuple[Column, ...]) -> Tensor:
    has_values = not any(map(np.ndim, shape)) and math.prod(shape) <= MOST_VALUES
    return Tensor.row_major(x.dtype, shape, values_of(_array(x, shape)) if has_values else None)


def _array(x: RangedInput, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.ones(shape, x.dtype) if x.sample is None or not x.sample.size else np.resize(x.sample, shape)
    except MemoryError:
        raise OutOfMemoryError(f"An input of shape {shape} does not fit in memory.") from None


def _run(machine: Machine, arrays: Sequence[np.ndarray]) -> None:
    # NaN sends a run to a second plan. A model that turns its data into indices may refuse made-up data.
    for given in (arrays, [np.full_like(x, np.nan) if x.dtype.kind == "f" else x for x in arrays]):
        with contextlib.suppress(Error):
            machine.run(given)
