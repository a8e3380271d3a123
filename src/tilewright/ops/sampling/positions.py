"""Where each position of a resized axis reads its input, and with what weights."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.routines.resample import Taps, check_table


class Stretch(NamedTuple):
    """One axis going from `size` to `out_size`. Its scale is `over / under`, which keeps a ratio of sizes exact."""

    size: int
    out_size: int
    over: float
    under: float = 1
    crop: tuple[float, float] = (0, 1)
    """The part of the input that tf_crop_and_resize reads, as fractions."""

    @property
    def is_identity(self) -> bool:
        return self.size == self.out_size and self.over == self.under and self.crop == (0, 1)

    def shrunk(self, y: np.ndarray) -> np.ndarray:
        return y * self.under / self.over


class Filter(NamedTuple):
    """How an axis is sampled, in the terms of ONNX's Resize."""

    mode: str
    coordinates: str
    rounding: str
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coefficient: float = -0.75
    precision: type = np.float64
    """The type that coordinates are computed in."""

    @property
    def taps(self) -> int:
        """The inputs that one result reads along an axis, unless `antialias` widens the kernel."""
        return 1 if self.mode == "nearest" else 2 * _KERNELS[self.mode][0]


def _cropped(y: np.ndarray, s: Stretch) -> np.ndarray:
    start, end = s.crop
    last = s.size - 1
    if s.out_size == 1:
        return y + (start + end) * last / 2
    return start * last + y * (end - start) * last / (s.out_size - 1)


def _half_pixel(y: np.ndarray, s: Stretch) -> np.ndarray:
    return s.shrunk(y + 0.5) - 0.5


_COORDINATES: dict[str, Callable[[np.ndarray, Stretch], np.ndarray]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda y, s: (s.size - s.out_size * s.under / s.over) / 2 + _half_pixel(y, s),
    "pytorch_half_pixel": lambda y, s: _half_pixel(y, s) if s.out_size > 1 else y,
    "align_corners": lambda y, s: y * (s.size - 1) / max(s.out_size - 1, 1),
    "asymmetric": lambda y, s: s.shrunk(y),
    "tf_half_pixel_for_nn": lambda y, s: s.shrunk(y + 0.5),
    "tf_crop_and_resize": _cropped,
}
# A coordinate this close to a half counts as exactly a half. ONNX Runtime draws the line here too.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[np.ndarray, Stretch], np.ndarray]] = {
    "round_prefer_floor": lambda x, _: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x, _: np.floor(x + 0.5 + _TIE),
    "floor": lambda x, _: np.floor(x),
    "ceil": lambda x, _: np.ceil(x),
    "simple": lambda x, s: np.ceil(x) if s.over < s.under else np.floor(x),
}


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


# How far each kernel reaches, and its weight at a distance.
_KERNELS: dict[str, tuple[int, Callable[[np.ndarray, float], np.ndarray]]] = {
    "linear": (1, lambda distance, _: np.maximum(1 - distance, 0)),
    "cubic": (2, _cubic),
}


def coordinates(how: Filter, stretch: Stretch) -> np.ndarray:
    """Where in the input each output position lies."""
    return _COORDINATES[how.coordinates](np.arange(stretch.out_size, dtype=how.precision), stretch).astype(np.float64)


@lru_cache(maxsize=32)
def taps(how: Filter, stretch: Stretch) -> Taps:
    """The table of one axis. Past its ends, the input repeats its first and last elements."""
    check_table(stretch.size, stretch.out_size)
    x = coordinates(how, stretch)
    last = stretch.size - 1
    if how.mode == "nearest":
        return Taps(np.clip(_ROUNDINGS[how.rounding](x, stretch), 0, last).astype(np.int64)[None])
    radius, kernel = _KERNELS[how.mode]
    # Against aliasing, the kernel is widened by as much as the axis shrinks.
    narrowing = min(stretch.over / stretch.under, 1) if how.antialias else 1
    check_table(stretch.size, stretch.out_size, 2 * radius / narrowing)
    reach = math.ceil(radius / narrowing)
    positions = np.floor(x) + np.arange(1 - reach, 1 + reach)[:, None]
    weights = kernel(np.abs(positions - x) * narrowing, how.cubic_coefficient)
    if how.exclude_outside:
        weights *= (positions >= 0) & (positions <= last)
    total = weights.sum(0)
    return Taps(np.clip(positions, 0, last).astype(np.int64), weights / np.where(total, total, 1))
