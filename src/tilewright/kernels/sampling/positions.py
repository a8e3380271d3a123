"""Where each position of a resized or padded axis reads its input, and with what weights.

A resize's formulas take the primitives `m` of `vector_math`. So NumPy, which makes the tables of fixed sizes, and the
kernel, which makes those of open sizes, round alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, FLOAT64, INT64, Builder, Value
from tilewright.kernels.elementwise.functions import floor
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import share

KEPT_SIZE = -1
BAD_SCALE = -2
"""What `scaled_sizes` gives in place of a size: for an axis that stays as it is, and for a scale that gives no size."""
MOST_SCALED_SIZE = 2**62
# A coordinate this close to a half counts as exactly a half. ONNX Runtime draws the line here too.
_TIE = 1e-6


class Filter(NamedTuple):
    """How an axis is sampled, in the terms of ONNX's Resize."""

    mode: str
    coordinates: str
    rounding: str
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coefficient: float = -0.75
    precision: np.dtype = FLOAT64
    """The type that coordinates are computed in."""
    ratio: Literal["exact", "scale", "step"] = "exact"
    """Whether a ratio of sizes is applied as two factors, or is first rounded: to a scale, or to its reciprocal."""

    @property
    def radius(self) -> int:
        """How far a blend reaches on each side, unless `antialias` widens it."""
        return 2 if self.mode == "cubic" else 1


class Sampler:
    """The formulas of one axis, which goes from `size` to `out_size` by the scale `over / under`.

    Those four `numbers` are float64 scalars of `m`. `crop` is the part that tf_crop_and_resize reads, as fractions.
    """

    def __init__(self, m: Any, how: Filter, numbers: Sequence[Any], crop: tuple[float, float] = (0, 1)) -> None:
        size, out_size, over, under = numbers
        self._m = m
        self._how = how
        self._size = size
        self._last = size - 1
        self._out_size = out_size
        self._crop = crop
        self.over = over
        self.under = under
        if how.ratio == "scale":
            self.over = over / under
            self.under = m.full_like(under, 1)
        elif how.ratio == "step":
            self.over = m.full_like(over, 1)
            self.under = (under / over).astype(FLOAT32).astype(FLOAT64)

    def coordinates(self, y: Any) -> Any:
        """Where in the input the output positions `y` lie. Both are float64."""
        formulas: dict[str, Callable[[Any], Any]] = {
            "half_pixel": self._half_pixel,
            "half_pixel_symmetric": self._centred,
            "pytorch_half_pixel": lambda y: self._m.where(self._out_size > 1, self._half_pixel(y), y),
            "align_corners": lambda y: y * self._narrow(self._last) / self._narrow(self._out_steps()),
            "asymmetric": self._shrunk,
            "tf_half_pixel_for_nn": lambda y: self._shrunk(y + 0.5),
            "tf_crop_and_resize": self._cropped,
        }
        return formulas[self._how.coordinates](self._narrow(y)).astype(FLOAT64)

    def nearest(self, x: Any) -> Any:
        """The position that the coordinate `x` rounds to."""
        m = self._m
        roundings: dict[str, Callable[[], Any]] = {
            "round_prefer_floor": lambda: -floor(m, -(x - 0.5 - _TIE)),
            "round_prefer_ceil": lambda: floor(m, x + 0.5 + _TIE),
            "floor": lambda: floor(m, x),
            "ceil": lambda: -floor(m, -x),
            "simple": lambda: m.where(self.over < self.under, -floor(m, -x), floor(m, x)),
        }
        return self._clipped(roundings[self._how.rounding]())

    def tap(self, x: Any, offset: Any) -> tuple[Any, Any]:
        """The position that is `offset` past the floor of `x`, and its weight before the weights are normalised."""
        m = self._m
        how = self._how
        position = floor(m, x) + offset
        distance = m.abs(position - x)
        if how.antialias:
            # Against aliasing, the filter is widened by as much as the axis shrinks.
            distance = distance * m.at_most(self.over / self.under, 1)
        weight = _cubic(m, distance, how.cubic_coefficient) if how.mode == "cubic" else m.at_least(1 - distance, 0)
        if how.exclude_outside:
            weight = m.where((position >= 0) & (position <= self._last), weight, 0)
        return self._clipped(position), weight

    def normalised(self, weight: Any, total: Any) -> Any:
        return weight / self._m.where(self._m.equal(total, 0), 1, total)

    def _clipped(self, position: Any) -> Any:
        """Past its ends, the input repeats its first and last elements."""
        return self._m.at_most(self._m.where(position > 0, position, 0), self._last).astype(INT64)

    def _narrow(self, number: Any) -> Any:
        return number.astype(self._how.precision)

    def _out_steps(self) -> Any:
        return self._m.at_least(self._out_size - 1, 1)

    def _shrunk(self, y: Any) -> Any:
        return y * self._narrow(self.under) / self._narrow(self.over)

    def _half_pixel(self, y: Any) -> Any:
        return self._shrunk(y + 0.5) - 0.5

    def _centred(self, y: Any) -> Any:
        return self._half_pixel(y) + self._narrow((self._size - self._out_size * self.under / self.over) / 2)

    def _cropped(self, y: Any) -> Any:
        start, end = self._crop
        offset = y * (end - start) * self._narrow(self._last) / self._narrow(self._out_steps())
        middle = y + self._narrow(self._last * (start + end) / 2)
        return self._m.where(self._out_size > 1, offset + self._narrow(self._last * start), middle)


def _cubic(m: Any, distance: Any, a: float) -> Any:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * (distance * distance) + 1
    far = a * (distance - 1) * ((distance - 2) * (distance - 2))
    return m.where(distance <= 1, near, m.where(distance < 2, far, 0))


def resized_positions(k: Builder, how: Filter, scale_type: np.dtype, weight_type: np.dtype | None) -> None:
    """Fill positions[tap, i], and weights[tap, i] if they have a type. A task takes `each` output positions i."""
    positions = k.tensor("positions", INT64, 2)
    weights = None if weight_type is None else k.tensor("weights", weight_type, 2)
    size = k.size("size")
    over = k.tensor("over", scale_type, 0).load()
    under = k.size("under")
    each = k.size("each")
    taps, out_size = map(k.index, positions.shape)
    sampler = Sampler(VectorMath(k), how, [number.astype(FLOAT64) for number in (size, out_size, over, under)])
    lanes = k.target.lanes(FLOAT64)
    first, stop = share(k, k.task, each, out_size)

    def tap_of(x: Value, tap: Value) -> tuple[Value, Value]:
        return sampler.tap(x, (tap + 1 - taps // 2).astype(FLOAT64))

    with k.loop(first, stop, lanes) as start:
        x = sampler.coordinates(k.lane_numbers(lanes).astype(FLOAT64) + start.astype(FLOAT64))
        count = stop - start
        if weights is None:
            positions.store(0, start, value=sampler.nearest(x), count=count)
        else:
            total = k.variable(k.zeros(FLOAT64))
            with k.loop(taps) as tap:
                total.value += tap_of(x, tap)[1]
            with k.loop(taps) as tap:
                position, weight = tap_of(x, tap)
                positions.store(tap, start, value=position, count=count)
                weights.store(
                    tap, start, value=sampler.normalised(weight, total.value).astype(weights.dtype), count=count
                )


def scaled_sizes(k: Builder, scale_type: np.dtype, axes: int) -> None:
    """out[axis] = floor(sizes[axis] * scales[axis]), with the product rounded to float32 as ONNX Runtime does.

    An axis is kept if its scale is 1, and all are kept if no size changes.
    """
    scales = k.tensor("scales", scale_type, 1, contiguous=False)
    sizes = k.sizes("sizes", axes)
    out = k.tensor("out", INT64, 1)
    changes = k.variable(0)
    for axis, size in enumerate(sizes):
        scale = scales.load(axis).astype(FLOAT64)
        product = size.astype(FLOAT64) * scale.astype(FLOAT32).astype(FLOAT64)
        is_valid = (scale > 0) & (scale * k.maximum(size, 1).astype(FLOAT64) < MOST_SCALED_SIZE)
        scaled = k.select(is_valid, product.astype(FLOAT32).astype(INT64), BAD_SCALE)
        out.store(axis, value=k.select(scale.equals(1), KEPT_SIZE, scaled))
        changes.value += (~scale.equals(1) & ~scaled.equals(size)).astype(INT64)
    with k.when(changes.value.equals(0)), k.loop(axes) as kept:
        out.store(kept, value=KEPT_SIZE)


def padded_positions(k: Builder, mode: Literal["reflect", "edge", "wrap"]) -> None:
    """positions[0, i] = what position i reads, where `before` are added in front of `size`. A task takes `each`."""
    positions = k.tensor("positions", INT64, 2)
    size = k.size("size")
    before = k.size("before")
    each = k.size("each")
    period = k.maximum(2 * (size - 1), 1) if mode == "reflect" else size
    with k.loop(*share(k, k.task, each, positions.shape[1])) as i:
        position = k.variable(i - before)
        with k.when(~position.value.within(size)):
            if mode == "edge":
                position.value = k.select(position.value < 0, 0, size - 1)
            else:
                phase = (position.value % period + period) % period
                position.value = k.select(phase < size, phase, period - phase)
        positions.store(0, i, value=position.value)
