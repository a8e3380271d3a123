"""Sorts a run's arrays into a class of sizes. Earlier runs affect neither the class nor the bits of a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tilewright.sizes.rounding import ceil_div

WIDE = 4
NARROW = 2
"""A bound on the ratio of a class's largest size to its smallest. Networks lower slowly, so they get wide classes."""
EXACT = 1
# Narrow classes that end at this size or above are cut in two. Smaller ones hold only a few sizes anyway.
_LEAST_HALVED = 16
# An integer input of more elements than this is no shape.
_MOST_SIZES = 64
_LARGEST = 1 << 40
REPRESENTATIVES = 3


class Span(NamedTuple):
    """The class of one open size. `typical` is the size that choices of speed are made for."""

    low: int
    high: int
    typical: int

    def representative(self, attempt: int) -> int:
        """The size to try at each attempt: the typical one, a power of two for its divisors, and the largest."""
        if self.high < 0:
            return -self.negated().representative(attempt)
        return (self.typical, 1 << (self.typical - 1).bit_length(), self.high)[attempt]

    def negated(self) -> Span:
        """The span of negative values, such as the start of x[-n:]."""
        return Span(-self.high, -self.low, -self.typical)

    def __repr__(self) -> str:
        return f"{self.low}:{self.high}"


_SMALLEST_WIDE = Span(2, 7, 4)
_SMALL_WIDE = Span(8, 32, 14)
# Choices of speed do not look at strides, so all strides share one class.
_ANY_STRIDE = Span(2, _LARGEST, 1 << 12)

Spans = tuple[int | Span, ...]
"""A class for each axis. An int is an exact size."""


@dataclass(frozen=True)
class Around:
    """A stride that spans all of another axis, with no gap: that axis's size times its stride."""

    axis: int


Strides = tuple[int | Span | Around, ...] | None
"""A class for each stride, in elements. None stands for row-major."""


def span_of(size: int, ratio: int) -> int | Span:
    """The class of a size. 0 and 1 stay exact: an empty axis and an axis that broadcasts each need other calls.

    The typical sizes are 14, 56, 224 and so on, which a network can halve often, and which many are trained on.
    """
    if size < 0:
        span = span_of(-size, ratio)
        return span.negated() if isinstance(span, Span) else size
    if ratio == EXACT or not 2 <= size <= _LARGEST:
        return size
    if ratio == WIDE and size <= 32:
        return _SMALLEST_WIDE if size <= _SMALLEST_WIDE.high else _SMALL_WIDE
    high = 32 if ratio == WIDE else 2
    while high < size:
        high *= ratio
    span = Span(high // ratio + 1, high, ceil_div(7 * high, 4 * ratio))
    return _half_of(span, size) if ratio == NARROW and high >= _LEAST_HALVED else span


def _half_of(span: Span, size: int) -> Span:
    """The lower or the upper part of a narrow class, such as 33 to 44 or 45 to 64.

    The border lies near the geometric mean of the ends, and the lower part's typical size is 10, 20, 40 and so on.
    Uncut, a map of 35 pixels got the tiles that suit 56, and such maps took up to 1.6 times as long.
    """
    border = span.high * 11 // 16
    return Span(span.low, border, span.high * 5 // 8) if size <= border else span._replace(low=border + 1)


class PortClass(NamedTuple):
    """What a template assumes of one input."""

    dtype: np.dtype
    shape: Spans
    strides: Strides
    values: Spans | bytes | None = None
    """The content of an input that sets shapes."""

    def __str__(self) -> str:
        strides = "" if self.strides is None else f" with strides {list(self.strides)}"
        return f"{self.dtype}{list(self.shape)}{strides}" + (f" = {self.values}" if type(self.values) is tuple else "")


class SizeClass(NamedTuple):
    """The key of a template. Each `Span` in it is a variable, and they are numbered in the order of these fields."""

    inputs: tuple[PortClass, ...]
    output_strides: tuple[Strides, ...] | None
    """The strides of the outputs, if the caller provides them."""
    written_last: tuple[int, ...]
    optimistic: bool
    """Whether algorithms may assume that the data is finite."""

    def __str__(self) -> str:
        return ", ".join(map(str, self.inputs)) + ("" if self.optimistic else ", by direct sums")


class Into(NamedTuple):
    """The caller's memory for a run's outputs: addressable arrays of the right shapes and types, with any strides."""

    arrays: list[np.ndarray]
    last: tuple[int, ...] = ()
    """The numbers of the outputs that share an input's memory. They are written after everything else."""


StatedShape = tuple[int | None, ...] | Literal["fixed"]
"""A shape with None for each open size, or "fixed" for one that is not known yet but is the same in every run."""


def is_fixed(shape: StatedShape | None) -> bool:
    return shape is not None and (shape == "fixed" or None not in shape)


class Classifier(NamedTuple):
    """Says which sizes of a program's inputs are open."""

    stated_shapes: tuple[StatedShape | None, ...]
    """A stated shape for each input. Where that is None, all the input's sizes are open."""
    pinned: tuple[int, ...] = ()
    """The numbers of the inputs whose values set shapes."""
    ratio: int = WIDE
    """The ratio of a class's largest size to its smallest."""

    @property
    def has_open_sizes(self) -> bool:
        return bool(self.pinned) or not all(map(is_fixed, self.stated_shapes))

    def classify(
        self, inputs: Sequence[np.ndarray], into: Into | None = None, optimistic: bool = True
    ) -> tuple[SizeClass, list[int]]:
        """The class, and the values of its variables."""
        variables: list[int] = []
        ports = [self._port(number, x, variables) for number, x in enumerate(inputs)]
        if into is None:
            return SizeClass(tuple(ports), None, (), optimistic), variables
        is_open = bool(variables)
        strides = tuple([_strides(out, is_open, variables) for out in into.arrays])
        return SizeClass(tuple(ports), strides, into.last, optimistic), variables

    def _port(self, number: int, x: np.ndarray, variables: list[int]) -> PortClass:
        if number in self.pinned:
            holds_sizes = x.dtype.kind == "i" and x.size <= _MOST_SIZES and self.stated_shapes[number] != "fixed"
            values = self._spans(x.reshape(-1).tolist(), None, variables) if holds_sizes else x.tobytes()
            return PortClass(x.dtype, x.shape, None, values)
        count = len(variables)
        shape = self._spans(x.shape, self.stated_shapes[number], variables)
        return PortClass(x.dtype, shape, _strides(x, len(variables) > count, variables))

    def _spans(self, sizes: Sequence[int], stated: StatedShape | None, variables: list[int]) -> Spans:
        if stated == "fixed":
            return tuple(sizes)
        if stated is None or len(stated) != len(sizes):
            stated = (None,) * len(sizes)
        spans = tuple([size if size == own else span_of(size, self.ratio) for size, own in zip(sizes, stated)])
        variables += [size for size, span in zip(sizes, spans) if type(span) is Span]
        return spans


def _strides(x: np.ndarray, is_open: bool, variables: list[int]) -> Strides:
    if x.flags.c_contiguous:
        return None
    strides = [stride // x.itemsize for stride in x.strides]
    if not is_open:
        return tuple(strides)
    axes = enumerate(zip(x.shape, strides))
    extents = {size * stride: Around(axis) for axis, (size, stride) in axes if size > 1 and stride > 0}
    result = tuple([extents.get(n, _ANY_STRIDE) if 2 <= n <= _LARGEST else n for n in strides])
    variables += [stride for stride, own in zip(strides, result) if own is _ANY_STRIDE]
    return result
