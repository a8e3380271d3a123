"""Fourier transforms, and the mel scale. A signal's last axis holds its real part, and any imaginary part."""

import math

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.checks import FLOATS, INTEGERS, axis_of, common_type, inverse, scalar
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply, copy, fill
from tilewright.routines.fourier import LONGEST, inverse_transform, transform
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import typical

_MULTIPLY = Formula.of("multiply", 2)


class DFT(Operator, kind="DFT"):
    """The transform of a signal, cut or padded with zeros to the length. `onesided` omits the mirrored half."""

    inverse: bool = False
    onesided: bool = False

    value_inputs = (1, 2)

    def infer(self, x: Spec, length: Spec | None = None, axis: Spec | None = None) -> Spec:
        _check_signal(x)
        along, points = self._axis_and_length(x, length, axis)
        kept = points // 2 + 1 if self.onesided and not self.inverse else points
        parts = 1 if self.onesided and self.inverse else 2
        return Spec(x.dtype, (*x.shape[:along], kept, *x.shape[along + 1 : -1], parts))

    def lower(self, site: Site, x: Array, length: Array | None = None, axis: Array | None = None) -> Array:
        planner = site.planner
        shape = site.specs[0].shape
        values = (None if each is None else Spec.of(each.numpy()) for each in (length, axis))
        along, points = self._axis_and_length(Spec(x.dtype, x.shape), *values)
        order = (x.rank - 1, along, *(other for other in range(x.rank - 1) if other != along))
        signals = x.transposed(order)
        planes = planner.empty((2, points, *signals.shape[2:]), x.dtype)
        if self.inverse:
            self._load_spectrum(planner, signals, planes)
        else:
            _load(planner, signals, None, planes)
        result = _transformed(planner, planes, is_inverse=self.inverse, is_real=x.shape[-1] == 1)
        kept = result.sliced(0, 0, shape[-1]).sliced(1, 0, shape[along])
        return _parts_side_by_side(planner, kept).transposed(inverse(order))

    def _axis_and_length(self, x: Spec, length: Spec | None, axis: Spec | None) -> tuple[int, int]:
        along = axis_of(-2 if axis is None else _integer(axis, "axis"), x.rank)
        if along == x.rank - 1:
            raise InvalidArgumentError(f"axis {along} holds the real and imaginary parts, so it cannot be transformed.")
        whole = 2 * (x.shape[along] - 1) if self.inverse and self.onesided else x.shape[along]
        return along, _checked_length(whole if length is None else _integer(length, "dft_length"))

    def _load_spectrum(self, planner: Planner, spectrum: Array, planes: Array) -> None:
        """Load the spectrum divided by the length, with the half that a one-sided spectrum lacks."""
        points = planes.shape[1]
        conjugating = np.array([1 / points, -1 / points], planes.dtype).reshape(2, *[1] * (planes.rank - 1))
        scale = Array.of(conjugating[:1])
        given = points // 2 + 1 if self.onesided else points
        _load(planner, spectrum, scale, planes.sliced(1, 0, given))
        if given < points:
            mirrored = spectrum.sliced(1, min(1, spectrum.shape[1]), spectrum.shape[1])
            signs = Array.of(conjugating[: spectrum.shape[0]])
            _load(planner, mirrored, signs, planes.sliced(1, points - 1, given - 1, -1))


class STFT(Operator, kind="STFT"):
    """The transforms of the windowed frames of signal[batch, time, part], as [batch, frame, frequency, part]."""

    onesided: bool = True

    value_inputs = (1, 3)

    def infer(self, signal: Spec, step: Spec, window: Spec | None = None, length: Spec | None = None) -> Spec:
        batch, time, _ = self._shape(signal)
        hop = _integer(step, "frame_step")
        common_type(FLOATS, signal, window)
        points = self._frame_length(signal, window, length)
        if window is not None and window.shape != (points,):
            raise InvalidArgumentError(f"the window has shape {window.shape}, but a frame has {points} samples.")
        if hop < 1 or points > time:
            raise InvalidArgumentError(f"a signal of {time} samples has no frames of {points} that are {hop} apart.")
        return Spec(signal.dtype, (batch, (time - points) // hop + 1, points // 2 + 1 if self.onesided else points, 2))

    def lower(
        self, site: Site, signal: Array, step: Array, window: Array | None = None, length: Array | None = None
    ) -> Array:
        planner = site.planner
        batch, frames, frequencies, _ = site.specs[0].shape
        points = self._frame_length(signal, window, None if length is None else Spec.of(length.numpy()))
        signal = signal.view(self._shape(Spec(signal.dtype, signal.shape)))
        by_batch, by_time, by_part = signal.strides
        hop = int(step.numpy().item()) if frames > 1 else 1
        framed = signal.restrided((signal.shape[2], points, batch, frames), (by_part, by_time, by_batch, by_time * hop))
        planes = planner.empty((2, points, batch, frames), signal.dtype)
        _load(planner, framed, None if window is None else window.view((points, 1, 1)), planes)
        spectrum = _transformed(planner, planes, is_inverse=False, is_real=signal.shape[2] == 1)
        kept = spectrum.sliced(1, 0, frequencies)
        return _parts_side_by_side(planner, kept).transposed((2, 3, 1, 0))

    def _shape(self, signal: Spec) -> tuple[int, ...]:
        """The signal's shape with three axes. PyTorch's exporter omits a real signal's last, as ONNX Runtime allows."""
        if signal.rank not in (2, 3):
            raise InvalidArgumentError(f"the signal has shape {signal.shape}, but needs (batch, time, 1 or 2).")
        shape = signal.shape if signal.rank == 3 else (*signal.shape, 1)
        _check_signal(Spec(signal.dtype, shape))
        return shape

    def _frame_length(self, signal: Spec | Array, window: Spec | Array | None, length: Spec | None) -> int:
        if length is not None:
            return _checked_length(_integer(length, "frame_length"))
        return _checked_length(signal.shape[1] if window is None else math.prod(window.shape))


class MelWeightMatrix(Operator, kind="MelWeightMatrix"):
    """A matrix [frequency, band] of triangles, with corners evenly spaced on the mel scale and rounded down to bins."""

    dtype: np.dtype

    value_inputs = (0, 1, 2, 3, 4)

    def infer(self, bands: Spec, length: Spec, rate: Spec, lowest: Spec, highest: Spec) -> Spec:
        count = _integer(bands, "num_mel_bins")
        points = _checked_length(_integer(length, "dft_length"))
        hertz = _integer(rate, "sample_rate")
        low = scalar(lowest, "lower_edge_hertz")
        high = scalar(highest, "upper_edge_hertz")
        if count < 0 or hertz <= 0 or not 0 <= low <= high < math.inf:
            raise InvalidArgumentError(f"there are no {count} bands from {low} to {high} Hz at a rate of {hertz} Hz.")
        return Spec(self.dtype, (points // 2 + 1, count))

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        bands, points, rate, low, high = (x.item() for x in inputs)
        mels = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, endpoint=False)
        corners = (points + 1) * 700 * np.expm1(mels) // rate
        left = corners[:-2]
        centre = corners[1:-1]
        right = corners[2:]
        frequency = np.arange(points // 2 + 1)[:, None]
        rising = (frequency - left) / np.maximum(centre - left, 1)
        falling = (right - frequency) / np.maximum(right - centre, 1)
        weights = np.where(frequency < centre, rising, np.where(frequency == centre, 1, falling))
        return np.asarray(np.maximum(weights, 0), self.dtype)


def _check_signal(x: Spec) -> None:
    common_type(FLOATS, x)
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise InvalidArgumentError(f"the signal has shape {x.shape}, but needs (..., time, 1 or 2 parts).")


def _integer(x: Spec, name: str) -> int:
    common_type(INTEGERS, x)
    return int(scalar(x, name))


def _checked_length(points: int) -> int:
    if points < 1:
        raise InvalidArgumentError(f"the transform's length is {points}, but must be positive.")
    if points > LONGEST:
        raise UnsupportedError(f"the transform's length is {points}, but the most is {LONGEST:,}.")
    return points


def _load(planner: Planner, signals: Array, weights: Array | None, planes: Array) -> None:
    """planes = signals * weights, as [part, point, ...]. Surplus points are dropped, and what is missing is 0."""
    parts = signals.shape[0]
    points = min(signals.shape[1], planes.shape[1])
    given = _parts_side_by_side(planner, signals.sliced(1, 0, points))
    out = planes.sliced(0, 0, parts)
    if weights is None:
        copy(planner, given, out.sliced(1, 0, points))
    else:
        apply(planner, _MULTIPLY, [given, weights], out.sliced(1, 0, points))
    fill(planner, out.sliced(1, points, planes.shape[1]))
    fill(planner, planes.sliced(0, parts, 2))


def _parts_side_by_side(planner: Planner, x: Array) -> Array:
    """x[part, point, ...] laid out as [point, part, ...], a form between planes and interleaved parts.

    A direct copy between those two would transpose two columns at a time. From here it is one wide transposition.
    """
    if x.shape[0] == 1 or typical(math.prod(x.shape[2:])) < planner.target.lanes(x.dtype):
        return x
    out = planner.empty(x.shape, x.dtype, (1, 0, *range(2, x.rank)))
    copy(planner, x, out)
    return out


def _transformed(planner: Planner, planes: Array, *, is_inverse: bool, is_real: bool) -> Array:
    points = planes.shape[1]
    flat = planes.view((2, points, math.prod(planes.shape[2:])))
    planner.step.algorithm = "fft"
    result = (inverse_transform if is_inverse else transform)(planner, flat)
    if is_real:
        # These frequencies of a real signal are real. Rounding noise in their place would pick a phase of pi or -pi.
        imaginary = result.sliced(0, 1, 2)
        fill(planner, imaginary.sliced(1, 0, points, points if points % 2 else points // 2))
    return result.view(planes.shape)
