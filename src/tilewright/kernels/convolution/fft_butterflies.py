"""The complex Fourier transform of a tile, in place, with a channel in each lane.

A tile is `plane[point, part, lane]`: its points are in row-major order, and each has a real and an imaginary part.
Lanes never mix, so nothing is shuffled. The forward transform leaves the frequencies in digit-reversed order and the
inverse takes them so, which is all that a convolution needs. Lengths are powers of two, and are run-time arguments.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Index, Value, View

REAL, IMAGINARY = range(2)


class Complex(NamedTuple):
    real: Value
    imaginary: Value

    @classmethod
    def load(cls, plane: View, point: Index) -> "Complex":
        return cls(plane.vector(point, REAL, 0), plane.vector(point, IMAGINARY, 0))

    def store(self, plane: View, point: Index) -> None:
        plane.store(point, REAL, 0, value=self.real)
        plane.store(point, IMAGINARY, 0, value=self.imaginary)

    def sum_and_difference(self, other: "Complex") -> list["Complex"]:
        a, b = self
        c, d = other
        return [Complex(a + c, b + d), Complex(a - c, b - d)]

    def times(self, other: "Complex") -> "Complex":
        a, b = self
        c, d = other
        k = self.real.k
        return Complex(k.fma(a, c, -(b * d)), k.fma(a, d, b * c))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)

    def times_i(self) -> "Complex":
        return Complex(-self.imaginary, self.real)


class Tables(NamedTuple):
    """What the kernels look up about tiles of one shape."""

    passes: np.ndarray
    """[pass, (radix, distance between a butterfly's points, log2 of the axis's stride, first twiddle)]"""
    twiddles: np.ndarray
    """[butterfly, power - 1, part]"""
    mirrors: np.ndarray
    """[pair, 2]: where the frequencies f and -f lie. Each pair is listed once."""


def radices(length: int) -> list[int]:
    """The passes along one axis. A pass of radix 2 comes last, where it needs no twiddles."""
    fours, twos = divmod(length.bit_length() - 1, 2)
    return [4] * fours + [2] * twos


def frequencies(length: int) -> np.ndarray:
    """The frequency that each position of an axis holds after its forward passes."""
    held = np.zeros(1, INT64)
    for radix in radices(length):
        held = np.add.outer(held, np.arange(radix) * len(held)).ravel()
    return held


def mirror_count(lengths: Sequence[int]) -> int:
    """The rows of `Tables.mirrors`. On each axis, the frequencies 0 and length / 2 are their own negatives."""
    return (math.prod(lengths) + 2 ** sum(length > 1 for length in lengths)) // 2


@lru_cache(maxsize=64)
def tables(lengths: tuple[int, ...], dtype: np.dtype) -> Tables:
    passes = []
    angles: list[np.ndarray] = []
    # For each point of the axes so far, the point that holds the negative of its frequency.
    negated = np.zeros(1, INT64)
    distance = math.prod(lengths)
    for length in lengths:
        stride = distance // length
        for radix in radices(length):
            distance //= radix
            span = distance // stride
            passes.append((radix, distance, stride.bit_length() - 1, sum(map(len, angles))))
            angles.append(np.outer(np.arange(span), (1, 2, 3)) * (-2 * np.pi / (span * radix)))
        held = frequencies(length)
        negated = np.add.outer(negated * length, np.argsort(held)[-held % length]).ravel()
    angle = np.concatenate(angles)
    pairs = np.stack([np.arange(len(negated)), negated], axis=1)
    twiddles = np.stack([np.cos(angle), np.sin(angle)], axis=2).astype(dtype)
    return Tables(np.array(passes, INT64), twiddles, pairs[pairs[:, 0] <= pairs[:, 1]])


class Transform:
    """A record: the `lengths` of a tile, and the passes and twiddles of its `Tables`. It transforms such tiles."""

    def __init__(self, k: Builder, dtype: np.dtype, rank: int) -> None:
        self.k = k
        self.lengths = k.sizes("lengths", rank)
        self.points = k.size("points")
        self._passes = k.tensor("passes", INT64, 2)
        self._twiddles = k.tensor("twiddles", dtype, 3).restrided((0, 3, 2), (6, 2, 1))

    def forward(self, plane: View) -> None:
        """By decimation in frequency."""
        with self.k.loop(self._passes.shape[0]) as number:
            self._pass(plane, number, inverse=False)

    def inverse(self, plane: View) -> None:
        """Undo each pass of `forward`, last first. The result is `points` times too large."""
        with self.k.loop(self._passes.shape[0]) as number:
            self._pass(plane, self._passes.shape[0] - 1 - number, inverse=True)

    def _pass(self, plane: View, number: Value, inverse: bool) -> None:
        k = self.k
        given, distance, shift, first_twiddle = (self._passes.load(number, column) for column in range(4))
        is_last = (distance >> shift).equals(1)
        # An axis's last pass has no twiddles, and only that one can be of radix 2.
        for radix, has_twiddles, applies in ((4, True, ~is_last), (4, False, is_last), (2, False, is_last)):
            with k.when(applies & given.equals(radix)), k.loop(self.points // radix) as butterfly:
                within = butterfly & (distance - 1)
                start = plane.shifted((butterfly - within) * radix + within)
                values = [Complex.load(start, distance * step) for step in range(radix)]
                twiddles = self._twiddles[first_twiddle + (within >> shift)]
                if has_twiddles and inverse:
                    values = _times_twiddles(values, twiddles, inverse)
                values = even_butterfly(values, inverse)
                if has_twiddles and not inverse:
                    values = _times_twiddles(values, twiddles, inverse)
                for step, value in enumerate(values):
                    value.store(start, distance * step)


def as_tiles(rows: View) -> View:
    """A matrix with a tile in each row, as [tile, point, part, lane]."""
    lanes = rows.k.target.lanes(rows.dtype)
    return rows.restrided((rows.shape[0], 0, 2, lanes), (rows.strides[0], 2 * lanes, lanes, 1))


def _times_twiddles(values: list[Complex], twiddles: View, inverse: bool) -> list[Complex]:
    result = values[:1]
    for power, value in enumerate(values[1:]):
        twiddle = Complex(twiddles.broadcast(power, REAL), twiddles.broadcast(power, IMAGINARY))
        result.append(value.times(twiddle.conjugate() if inverse else twiddle))
    return result


def even_butterfly(values: list[Complex], inverse: bool) -> list[Complex]:
    """The transform of two or four points."""
    if len(values) == 2:
        return values[0].sum_and_difference(values[1])
    even_sum, even_difference = values[0].sum_and_difference(values[2])
    odd_sum, odd_difference = values[1].sum_and_difference(values[3])
    zeroth, second = even_sum.sum_and_difference(odd_sum)
    ahead, behind = even_difference.sum_and_difference(odd_difference.times_i())
    return [zeroth, ahead, second, behind] if inverse else [zeroth, behind, second, ahead]
