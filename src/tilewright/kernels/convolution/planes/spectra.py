"""The Fourier transform of a pair of blocks on planes, whose vectors hold neighbouring points of the last axis.

That axis has lanes × m points. `Transform` does the steps between its m vectors, and the whole of the other axes.
Twiddles follow, and then the steps between the lanes of each vector, which are shuffles. As in `Transform`, the
frequencies end up in an order that only the inverse needs to know.
"""

from functools import lru_cache

import numpy as np

from tilewright.jit import Builder, Value, View
from tilewright.kernels.convolution.fft_butterflies import Complex, Transform, frequencies
from tilewright.kernels.convolution.planes.copying import RANK
from tilewright.kernels.loops import nest

POINTS_AT_ONCE = 4
"""The steps between lanes are one long chain, so this many vectors take them together."""


@lru_cache(maxsize=64)
def lane_twiddles(vectors: int, lanes: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The twiddles before the steps between lanes, as [vector, part, lane], and after each, as [step, part, lane]."""
    lane = np.arange(lanes)
    before = np.outer(frequencies(vectors), lane) / (vectors * lanes)
    after = np.array([np.where(lane & distance, lane % distance, 0) / (2 * distance) for distance in _distances(lanes)])
    before, after = (np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], 1) for turns in (before, after))
    return before.astype(dtype), after.astype(dtype)


def _distances(lanes: int) -> list[int]:
    """How far apart the two lanes of a butterfly lie, in each step of the forward transform."""
    return [lanes >> step for step in range(1, lanes.bit_length())]


class BlockTransform:
    """A record: the transform of blocks whose `lengths` count the last axis in vectors, and their `lane_twiddles`."""

    def __init__(self, k: Builder, dtype: np.dtype) -> None:
        self._between_vectors = k.record("between_vectors", Transform, dtype, RANK)
        before = k.tensor("before", dtype, 3)
        after = k.tensor("after", dtype, 3)

        self._k = k
        self._lanes = lanes = k.target.lanes(dtype)
        self._before = before.restrided(before.shape, (2 * lanes, lanes, 1))
        self._after = after.restrided(after.shape, (2 * lanes, lanes, 1))
        self.lengths = self._between_vectors.lengths
        self.points = self._between_vectors.points

    def point(self, depth: Value, row: Value, vector: Value) -> Value:
        return (depth * self.lengths[1] + row) * self.lengths[2] + vector

    def forward(self, real: View, imaginary: View, spectrum: View) -> Value:
        """Transform two planes of `padded` into `spectrum[point, part, lane]`, and give the sum of their squares."""
        k = self._k
        squares = [k.variable(k.zeros(spectrum.dtype)) for _ in range(2)]
        with nest(k, self.lengths) as (depth, row, vector):
            value = Complex(*(part.vector(depth, row, vector * self._lanes) for part in (real, imaginary)))
            value.store(spectrum, self.point(depth, row, vector))
            for total, part in zip(squares, value):
                total.value = k.fma(part, part, total.value)
        with k.subroutine():
            self._between_vectors.forward(spectrum)
            with k.loop(0, self.points, POINTS_AT_ONCE) as first:
                points = [first + step for step in range(POINTS_AT_ONCE)]
                values = [Complex.load(spectrum, point).times(self._twiddle(point)) for point in points]
                for step, distance in enumerate(_distances(self._lanes)):
                    values = [self._butterflies(value, distance) for value in values]
                    if distance > 1:
                        values = [value.times(Complex.load(self._after, step)) for value in values]
                for point, value in zip(points, values):
                    value.store(spectrum, point)
        return k.sum_of_lanes(squares[0].value + squares[1].value)

    def inverse_of_products(self, spectra: View, weights: View, out: View) -> None:
        """out = the inverse of the sum over planes of spectra[plane] * weights[plane]. It may be `spectra[0]`."""
        k = self._k
        with k.subroutine():
            with k.loop(0, self.points, POINTS_AT_ONCE) as first:
                points = [first + step for step in range(POINTS_AT_ONCE)]
                values = self._products(spectra, weights, points)
                for step, distance in reversed(list(enumerate(_distances(self._lanes)))):
                    if distance > 1:
                        values = [value.times(Complex.load(self._after, step).conjugate()) for value in values]
                    values = [self._butterflies(value, distance) for value in values]
                for point, value in zip(points, values):
                    value.times(self._twiddle(point).conjugate()).store(out, point)
            self._between_vectors.inverse(out)

    def _products(self, spectra: View, weights: View, points: list[Value]) -> list[Complex]:
        k = self._k
        sums = [[k.variable(k.zeros(spectra.dtype)) for _ in range(2)] for _ in points]
        with k.loop(weights.shape[0]) as plane:
            for point, (real, imaginary) in zip(points, sums):
                a, b = Complex.load(spectra[plane], point)
                c, d = Complex.load(weights[plane], point)
                real.value = k.fma(a, c, k.fma(-b, d, real.value))
                imaginary.value = k.fma(a, d, k.fma(b, c, imaginary.value))
        return [Complex(real.value, imaginary.value) for real, imaginary in sums]

    def _twiddle(self, point: Value) -> Complex:
        return Complex.load(self._before, point & (self.lengths[-1] - 1))

    def _butterflies(self, value: Complex, distance: int) -> Complex:
        """Of each two lanes that lie `distance` apart, the first gets their sum and the second their difference."""
        k = self._k
        lanes = range(self._lanes)
        ones = value.real.like(1.0)
        signs = ones.shuffle([self._lanes if lane & distance else 0 for lane in lanes], ones.like(-1.0))
        return Complex(*(k.fma(part, signs, part.shuffle([lane ^ distance for lane in lanes])) for part in value))
