"""Tensors while a plan is built: strided windows on buffers that have no address yet."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime.memory import address_of

Shape = tuple[int, ...]

ABSOLUTE, ARENA, FIRST_PORT, SCRATCH = 1, 2, 3, -1
"""What a buffer's offset is relative to, as an index into a run's context. Each input and output is a port."""


# Each new input size is planned in Python, and most of the views that a plan takes were also taken a few layers ago.
_remembered = lru_cache(maxsize=4096)
_new = tuple.__new__


class Buffer:
    """A block of bytes: a constant, a piece of the arena or of a thread's scratch, or an input or output."""

    __slots__ = ("base", "data", "facts", "first", "is_transient", "last", "offset", "prepared", "replaces", "size")

    def __init__(self, size: int, base: int = ARENA, offset: int = 0, data: np.ndarray | None = None) -> None:
        self.size, self.base, self.offset, self.data = size, base, offset, data
        self.first = self.last = -1
        """The first and last moments at which a plan uses a buffer of the arena."""
        self.replaces: Buffer | None = None
        """A buffer whose place this one may take, if its first writer is that one's last reader."""
        self.prepared: dict[Hashable, Array] = {}
        """What has been derived from a constant, such as packed weights. It lives as long as the constant."""
        self.facts: dict[Hashable, Any] = {}
        """What has been found out about a constant, such as where its zeros are."""
        self.is_transient = False
        """Whether it is a constant of one plan only, which is then not worth studying."""


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless tensor whose axes lie in memory in `order`, outermost first."""
    return _dense_strides(tuple(shape), None if order is None else tuple(order))


@_remembered
def _dense_strides(shape: Shape, order: Shape | None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@lru_cache(maxsize=64)
def channels_last(rank: int) -> Shape:
    """The order that puts axis 1 innermost."""
    return (0, *range(2, rank), 1) if rank > 1 else tuple(range(rank))


class Array(NamedTuple):
    """A tensor in a plan. Its layout is nothing but its strides; they and the offset count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, data: np.ndarray) -> Array:
        """A constant that shares the memory of `data` if it can."""
        data = addressable(data)
        strides = tuple([stride // data.itemsize for stride in data.strides])
        return cls(Buffer(data.nbytes, ABSOLUTE, address_of(data), data), data.dtype, data.shape, strides)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer.data is not None

    @property
    def order(self) -> Shape:
        """The axes from outermost in memory to innermost."""
        return memory_order(self.shape, self.strides)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = dense_strides(self.shape, order)
        return (
            wanted == self.strides
            or all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted))
            or not self.size
        )

    def extent(self) -> tuple[int, int]:
        """The bytes that the elements span, relative to the first element."""
        if not self.size:
            return 0, 0
        reach = [(size - 1) * stride * self.dtype.itemsize for size, stride in zip(self.shape, self.strides)]
        return sum(min(step, 0) for step in reach), sum(max(step, 0) for step in reach) + self.dtype.itemsize

    def restrided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Array:
        return _new(Array, (self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift))

    def transposed(self, order: Sequence[int]) -> Array:
        buffer, dtype, shape, strides, offset = self
        return _new(Array, (buffer, dtype, *_transposed(shape, strides, tuple(order)), offset))

    def sliced(self, axis: int, start: int, stop: int, step: int = 1) -> Array:
        """The positions `range(start, stop, step)` of an axis."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = len(range(start, stop, step))
        strides[axis] *= step
        return self.restrided(shape, strides, start * self.strides[axis] if shape[axis] else 0)

    def broadcast(self, shape: Shape) -> Array:
        return self if shape == self.shape else self.restrided(shape, _broadcast(self.shape, self.strides, len(shape)))

    def reshaped(self, shape: Sequence[int]) -> Array | None:
        """The same elements in row-major order with another shape, or None if that needs a copy."""
        buffer, dtype, old, strides, offset = self
        new = _reshaped(old, strides, shape := tuple(shape))
        return None if new is None else _new(Array, (buffer, dtype, shape, new, offset))

    def view(self, shape: Sequence[int]) -> Array:
        """`reshaped`, where the caller knows that no copy is needed."""
        result = self.reshaped(shape)
        assert result is not None, f"{self.shape} with strides {self.strides} has no view of shape {shape}"
        return result

    def numpy(self, start: int = 0) -> np.ndarray:
        """The elements of a constant; or those of any array, whose buffer is at the address `start` in a run."""
        data = self.buffer.data
        # Shapes and axes are read for every new size, and a window on memory takes longer than the op that wants it.
        if (
            data is not None
            and self[2:] == (data.shape, (1,), 0)
            and data.flags.c_contiguous
            and data.dtype == self.dtype
        ):
            return data
        if not self.size:
            return np.empty(self.shape, self.dtype)
        return np.asarray(_Window(self, start + self.buffer.offset + self.offset * self.dtype.itemsize))


class _Window:
    """Shows memory to NumPy, and keeps a constant's owner alive meanwhile."""

    def __init__(self, array: Array, address: int) -> None:
        self._owner = array.buffer.data
        self.__array_interface__ = {
            "version": 3,
            "data": (address, array.is_constant),
            "typestr": array.dtype.str,
            "shape": array.shape,
            "strides": tuple(stride * array.dtype.itemsize for stride in array.strides),
        }


@_remembered
def _transposed(shape: Shape, strides: Shape, order: Shape) -> tuple[Shape, Shape]:
    return tuple([shape[axis] for axis in order]), tuple([strides[axis] for axis in order])


@_remembered
def _broadcast(shape: Shape, strides: Shape, rank: int) -> Shape:
    return (0,) * (rank - len(shape)) + tuple([stride if size != 1 else 0 for size, stride in zip(shape, strides)])


@_remembered
def _reshaped(old: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    if 0 in old:
        return dense_strides(shape)
    runs: list[list[int]] = []
    for size, stride in zip(old, old_strides):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size != 1:
            runs.append([size, stride])
    strides, left, step = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, step = runs.pop()
        if left % size:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return tuple(strides[::-1])


@_remembered
def memory_order(shape: Shape, strides: Shape) -> Shape:
    return tuple(sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), shape[axis] == 1)))


def addressable(data: np.ndarray) -> np.ndarray:
    """`data` itself if a kernel can read it where it lies, and else a copy."""
    if data.flags.aligned and data.dtype.isnative:
        if data.flags.c_contiguous or all(stride % data.itemsize == 0 for stride in data.strides):
            return data
    return np.array(data, data.dtype.newbyteorder("="), order="C")
