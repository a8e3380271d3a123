"""Tensors while a plan is built: strided windows on buffers that have no address yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import eq, mul
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime.recoverable import RecoverableArray
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import always_equal, is_open, key_of, maximum, minimum, typical
from tilewright.support.internals import address_of

Shape = tuple[int, ...]

ABSOLUTE = 1
ARENA = 2
WORDS = 3
TABLES = 4
GENERATOR = 5
FIRST_PORT = 6
SCRATCH = -1
"""What a buffer's offset is relative to, as an index into a run's context. Each input and output is a port."""

# Enough for the usual forms of a 3x3 layer: winograd4, winograd2, and one for the smallest maps.
_MOST_FORMS = 3


class FormKey(NamedTuple):
    """Names one packed form of a constant."""

    view: Hashable
    """The type, shape, strides and offset with which a layer sees the constant."""
    form: Hashable
    is_permutation: bool
    """Whether the form holds the constant's own elements, so that it can be their only copy."""


class Buffer:
    """A block of bytes: a constant, a port, or a piece of the arena, of a thread's scratch or of a plan itself."""

    __slots__ = (
        "base", "facts", "first", "is_transient", "last", "numbers", "offset", "pending_fill", "prepared", "replaces",
        "size", "value",
    )  # fmt: skip

    def __init__(
        self, size: int, base: int = ARENA, offset: int = 0, value: np.ndarray | RecoverableArray | None = None
    ) -> None:
        self.size = size
        self.base = base
        self.offset = offset
        self.value = value
        """What a constant was made of."""
        self.first = self.last = -1
        """The first and last moments at which a plan uses a buffer of the arena."""
        self.replaces: Buffer | None = None
        """An input that this buffer may overwrite, if one call both reads it last and writes this one first."""
        self.prepared: dict[Hashable, Array] = {}
        """What has been derived from a constant, such as packed weights. It lives as long as the constant."""
        self.facts: dict[Hashable, Any] = {}
        """What has been found out about a constant, such as where its zeros are."""
        self.is_transient = False
        """Whether the buffer is a constant for some sizes only. Nothing is then packed from it in advance."""
        self.numbers: Sequence[int] = ()
        """The sizes in the buffer, if it lies among the plan's argument words."""
        self.pending_fill: Callable[[], object] | None = None
        """Writes `data`, for weights that are left unpacked because this CPU cannot run their target."""

    def has_room_for(self, key: FormKey) -> bool:
        """Whether a constant may keep this form. Each view keeps only a few that are not permutations."""
        if key.is_permutation or key in self.prepared:
            return True
        forms = [each for each in list(self.prepared) if isinstance(each, FormKey) and not each.is_permutation]
        return sum(each.view == key.view for each in forms) < _MOST_FORMS

    def complete(self) -> None:
        """Make sure that a constant's `data` has been written."""
        if self.pending_fill is not None:
            self.pending_fill()
            self.pending_fill = None

    @property
    def data(self) -> np.ndarray | None:
        """A constant's elements. Weights that have been dropped are unpacked for this."""
        return None if self.value is None else np.asarray(self.value)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless tensor whose axes lie in memory in `order`, outermost first."""
    strides = [0] * len(shape)
    step = 1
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
    def of(cls, data: np.ndarray | RecoverableArray) -> Array:
        """A constant that shares the memory of `data` if it can."""
        if isinstance(data, np.ndarray):
            data = addressable(data)
        strides = tuple([stride // data.dtype.itemsize for stride in data.strides])
        return cls(Buffer(data.nbytes, ABSOLUTE, value=data), data.dtype, data.shape, strides)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether the elements are known while planning. A slice of weights at an open size is not."""
        return self.buffer.value is not None and not is_open(self.offset, *self.shape, *self.strides)

    @property
    def key(self) -> Hashable:
        """A dict key for the array, valid during one lowering. The array's own hash would pin its sizes."""
        return self.buffer, self.dtype, key_of((self.offset, *self.shape, *self.strides))

    @property
    def order(self) -> Shape:
        """The axes from outermost in memory to innermost."""
        return memory_order(self.shape, self.strides)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = dense_strides(self.shape, order)
        matches = all(always_equal(a, b) or size == 1 for size, a, b in zip(self.shape, self.strides, wanted))
        return matches or 0 in self.shape

    def has_layout_of(self, other: Array) -> bool:
        """Whether the two are laid out alike, each in its own buffer. The stride of an axis of size 1 is never used."""

        def layout(x: Array) -> list[int]:
            return [x.offset, *x.shape, *(0 if is_always_one(size) else step for size, step in zip(x.shape, x.strides))]

        own = layout(self)
        others = layout(other)
        return self.dtype == other.dtype and len(own) == len(others) and all(map(always_equal, own, others))

    def is_same(self, other: Array) -> bool:
        return self.buffer is other.buffer and self.has_layout_of(other)

    def extent(self) -> tuple[int, int]:
        """The bytes that the elements span, relative to the first element."""
        if not self.size:
            return 0, 0
        reach = [(size - 1) * stride * self.dtype.itemsize for size, stride in zip(self.shape, self.strides)]
        return sum(minimum(step, 0) for step in reach), sum(maximum(step, 0) for step in reach) + self.dtype.itemsize

    def restrided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Array:
        return Array(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def transposed(self, order: Sequence[int]) -> Array:
        return self.restrided([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def sliced(self, axis: int, start: int, stop: int, step: int = 1) -> Array:
        """The positions `range(start, stop, step)` of an axis."""
        shape = list(self.shape)
        strides = list(self.strides)
        shape[axis] = maximum(ceil_div(stop - start, step), 0)
        strides[axis] *= step
        return self.restrided(shape, strides, start * self.strides[axis] if is_open(shape[axis]) or shape[axis] else 0)

    def broadcast(self, shape: Shape) -> Array:
        added = len(shape) - self.rank
        if not added and all(map(always_equal, shape, self.shape)):
            return self
        axes = zip(self.shape, self.strides, shape[added:])
        strides = [stride if (is_open(size) and size is whole) or size != 1 else 0 for size, stride, whole in axes]
        return self.restrided(shape, [0] * added + strides)

    def reshaped(self, shape: Sequence[int]) -> Array | None:
        """The same elements in row-major order with another shape, or None if that needs a copy."""
        # Where the typical sizes do not even agree on the total, they say nothing about what holds for all sizes.
        may_specialise = typical(self.size) != typical(math.prod(shape))
        strides = _reshaped(self.shape, self.strides, tuple(shape), may_specialise)
        return None if strides is None else self.restrided(shape, strides)

    def view(self, shape: Sequence[int]) -> Array:
        """`reshaped`, where the caller knows that no copy is needed."""
        strides = _reshaped(self.shape, self.strides, tuple(shape))
        if strides is None:
            strides = _reshaped(self.shape, self.strides, tuple(shape), may_specialise=True)
        assert strides is not None, f"{self.shape} with strides {self.strides} has no view of shape {shape}"
        return self.restrided(shape, strides)

    def tolist(self) -> list[Any]:
        """The elements of an array whose value is known while planning, flattened. Open sizes among them stay open."""
        if self.buffer.base != WORDS:
            return list(self.numpy().reshape(-1).tolist())
        places = [self.offset + sum(map(mul, index, self.strides)) for index in np.ndindex(*map(int, self.shape))]
        return [self.buffer.numbers[place * self.dtype.itemsize // 8] for place in places]

    def numpy(self, start: int = 0) -> np.ndarray:
        """The elements, as a NumPy array. Unless they are known while planning, `start` is the base's address."""
        if self.buffer.numbers:
            return np.array([int(size) for size in self.tolist()], self.dtype).reshape(self.shape)
        if not self.size:
            return np.empty(self.shape, self.dtype)
        self.buffer.complete()
        owner = self.buffer.data
        start = start + self.buffer.offset if owner is None else address_of(owner)
        return np.asarray(_Window(self, start + self.offset * self.dtype.itemsize, owner))


class _Window:
    """Shows memory to NumPy, and keeps a constant's owner alive meanwhile."""

    def __init__(self, array: Array, address: int, owner: np.ndarray | None) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (int(address), self._owner is not None),
            "typestr": array.dtype.str,
            "shape": tuple(map(int, array.shape)),
            "strides": tuple([int(stride) * array.dtype.itemsize for stride in array.strides]),
        }


def is_always_one(size: int) -> bool:
    """Whether the size is a fixed 1, so that its axis can be dropped. Keeping an open axis needs no guard."""
    return not is_open(size) and size == 1


def _reshaped(old: Shape, old_strides: Shape, shape: Shape, may_specialise: bool = False) -> Shape | None:
    """The strides of a view in `shape`, or None if there is no such view.

    The old axes fall into evenly strided runs. A view exists if no new axis straddles two runs.

    With `may_specialise`, the view may be valid for only some sizes of the class, and then records guards.
    """
    if 0 in old:
        return dense_strides(shape)
    equal = eq if may_specialise else always_equal

    def is_one(size: int) -> bool:
        return size == 1 if may_specialise else is_always_one(size)

    runs: list[list[int]] = []
    for size, stride in zip(old, old_strides):
        if runs and equal(runs[-1][1], size * stride):
            runs[-1] = [runs[-1][0] * size, stride]
        elif not is_one(size):
            runs.append([size, stride])
    strides = []
    left = 1
    step = 1
    for size in reversed(shape):
        is_rest_of_run = is_open(size) and size is left
        if runs and not is_one(size) and not is_rest_of_run and equal(left, 1):
            left, step = runs.pop()
        if not equal(left % size, 0):
            return None
        strides.append(step)
        left = left // size
        step = step * size
    return tuple(strides[::-1])


def memory_order(shape: Shape, strides: Shape) -> Shape:
    return tuple(sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), is_always_one(shape[axis]))))


def addressable(data: np.ndarray) -> np.ndarray:
    """`data` itself if a kernel can read it where it lies, and else a copy."""
    if data.flags.aligned and data.dtype.isnative:
        if data.flags.c_contiguous or all(stride % data.itemsize == 0 for stride in data.strides):
            return data
    return np.array(data, data.dtype.newbyteorder("="), order="C")
