"""One pass of a Stockham FFT of many signals, which lie along the vector. Its passes need no final reordering."""

import math

import numpy as np

from tilewright.jit import Builder
from tilewright.kernels.convolution.fft_butterflies import IMAGINARY, REAL, Complex, even_butterfly
from tilewright.kernels.loops import product, runs, share


def dft_pass(k: Builder, dtype: np.dtype, radix: int) -> None:
    """out[:, p, j, q] = roots[p * j] * the sum over i of x[:, i, p, q] * exp(-2 pi sqrt(-1) i j / radix).

    The first axis holds the real and the imaginary part. The last holds the signals, times the radices of all earlier
    passes. `radix` is 2, 4 or odd. A task takes `each` butterflies.
    """
    x = k.tensor("x", dtype, 4)
    out = k.tensor("out", dtype, 4)
    roots = k.tensor("roots", dtype, 2)
    each = k.size("each")
    grid = x.shape[2:]
    lanes = k.target.lanes(dtype)

    with runs(k, *share(k, k.task, each, product(grid)), grid) as ((p, first), _, length):
        twiddles = [Complex(roots.broadcast(p * j, REAL), roots.broadcast(p * j, IMAGINARY)) for j in range(1, radix)]
        with k.loop(first, first + length, lanes) as q:
            count = first + length - q
            points = [
                Complex(x.vector(REAL, i, p, q, count=count), x.vector(IMAGINARY, i, p, q, count=count))
                for i in range(radix)
            ]
            constant, *others = _odd_butterfly(k, points) if radix % 2 else even_butterfly(points, inverse=False)
            for j, value in enumerate([constant, *map(Complex.times, others, twiddles)]):
                out.store(REAL, p, j, q, value=value.real, count=count)
                out.store(IMAGINARY, p, j, q, value=value.imaginary, count=count)


def _odd_butterfly(k: Builder, points: list[Complex]) -> list[Complex]:
    """Points i and -i share a cosine and have opposite sines, as do results j and -j. That saves 3 of 4 products."""
    radix = len(points)
    results = list(points)
    half = range(1, radix // 2 + 1)
    sums, differences = zip(*(points[i].sum_and_difference(points[-i]) for i in half))

    def weighted(start: Complex, values: tuple[Complex, ...], weights: list[float]) -> Complex:
        for value, weight in zip(values, weights):
            start = Complex(k.fma(value.real, weight, start.real), k.fma(value.imaginary, weight, start.imaginary))
        return start

    zero = k.zeros(points[0].real.dtype)
    results[0] = weighted(points[0], sums, [1.0] * len(half))
    for j in half:
        angles = [2 * math.pi * i * j / radix for i in half]
        even = weighted(points[0], sums, [math.cos(angle) for angle in angles])
        odd = weighted(Complex(zero, zero), differences, [math.sin(angle) for angle in angles])
        results[-j], results[j] = even.sum_and_difference(odd.times_i())
    return results
