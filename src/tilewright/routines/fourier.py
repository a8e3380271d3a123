"""Fourier transforms of any length, on complex arrays that are held as planes: [part, point, signal]."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.kernels.dft import dft_pass
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.routines.elementwise import apply, fill
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up

LONGEST = 1 << 24
"""The longest transform. Its tables then take a few GiB."""
# A pass of radix r costs r / 2 products for each point. For larger primes, Bluestein's algorithm costs less.
# Odd radices come first, so that a real signal's Nyquist frequency meets only exact roots, and stays real.
_RADICES = (13, 11, 7, 5, 3, 4, 2)
# The sum starts from +0, so that silence never comes out as -0, whose phase is pi.
_SUM_OF_PRODUCTS = Formula(4, (Term("zero", (0,)), Term("multiply_add", (2, 3, 4)), Term("multiply_add", (0, 1, 5))))


def transform(planner: Planner, planes: Array) -> Array:
    """The transform along axis 1. The signals must be contiguous, and the points next to them."""
    radices = _radices(int(planes.shape[1]))
    return _by_chirps(planner, planes) if radices is None else _by_passes(planner, planes, radices)


def inverse_transform(planner: Planner, planes: Array) -> Array:
    """The inverse, not divided by the length: the transform, with real and imaginary parts swapped around it."""
    return _swapped(transform(planner, _swapped(planes)))


def _swapped(planes: Array) -> Array:
    return planes.sliced(0, 1, -1, -1)


def _radices(length: int) -> list[int] | None:
    """The radix of each pass of a transform, or None if the length has a large prime factor."""
    radices = []
    for radix in _RADICES:
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if length == 1 else None


def _by_passes(planner: Planner, planes: Array, radices: list[int]) -> Array:
    _, length, signals = planes.shape
    roots = Array.of(_roots(int(length), planes.dtype))
    done = 1
    for radix in radices:
        out = planner.empty(planes.shape, planes.dtype)
        rest = length // (done * radix)
        butterflies = rest * done * signals
        each = round_up(planner.share(butterflies, radix * (4 + radix) / planner.target.lanes(planes.dtype)), 64)
        planner.call(
            planner.kernel(dft_pass, planes.dtype, radix),
            ceil_div(butterflies, each),
            x=planes.view((2, radix, rest, done * signals)),
            out=out.view((2, rest, radix, done * signals)),
            roots=roots.sliced(0, 0, length, done),
            each=each,
        )
        planes = out
        done = done * radix
    return planes


@lru_cache(maxsize=8)
def _roots(length: int, dtype: np.dtype) -> np.ndarray:
    """The powers of exp(-2 pi i / length), as [power, part]. Quarter turns are exact."""
    powers = np.arange(length)
    roots = np.exp(-2j * np.pi / length * powers)
    roots = np.where(4 * powers % length == 0, roots.round(), roots)
    return np.stack([roots.real, roots.imag], axis=1).astype(dtype)


class _Chirps(NamedTuple):
    """The factors of Bluestein's algorithm, in the form that `_multiply` takes."""

    chirp: np.ndarray
    spectrum: np.ndarray


def _by_chirps(planner: Planner, planes: Array) -> Array:
    """Bluestein's algorithm: the transform is c times the convolution of c x and 1 / c, for c = exp(-pi i n² / N)."""
    _, length, signals = planes.shape
    chirp, spectrum = _chirps(int(length), planes.dtype)
    padded_length = spectrum.shape[2]
    padded, product = (planner.empty((2, padded_length, signals), planes.dtype) for _ in range(2))
    fill(planner, padded.sliced(1, length, padded_length))
    _multiply(planner, planes, chirp, padded.sliced(1, 0, length))
    _multiply(planner, transform(planner, padded), spectrum, product)
    out = planner.empty(planes.shape, planes.dtype)
    _multiply(planner, inverse_transform(planner, product).sliced(1, 0, length), chirp, out)
    return out


@lru_cache(maxsize=4)
def _chirps(length: int, dtype: np.dtype) -> _Chirps:
    padded_length = 1 << (2 * length - 2).bit_length()
    points = np.arange(length)
    chirp = np.exp(-1j * np.pi / length * (points * points % (2 * length)))
    taps = np.zeros(padded_length, complex)
    taps[points] = taps[-points] = chirp.conj()
    spectrum = np.fft.fft(taps) / padded_length
    return _Chirps(*(np.array([[z.real, z.imag], [-z.imag, z.real]], dtype)[..., None] for z in (chirp, spectrum)))


def _multiply(planner: Planner, planes: Array, factors: np.ndarray, out: Array) -> None:
    """Multiply each point by a complex number, given as the real matrix factors[input's part, result's part]."""
    real, imaginary = planes.sliced(0, 0, 1), planes.sliced(0, 1, 2)
    apply(planner, _SUM_OF_PRODUCTS, [real, Array.of(factors[0]), imaginary, Array.of(factors[1])], out)
