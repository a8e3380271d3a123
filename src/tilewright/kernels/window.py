"""The arguments that say how a window slides, which convolutions and pools share."""

from collections.abc import Sequence

import numpy as np

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.kernels.loops import dot, pieces, product


class Sliding:
    """A record: output o of an axis reads the inputs o * stride - padding + tap * dilation, for taps below `taps`."""

    def __init__(self, k: Builder, rank: int) -> None:
        self.taps = k.sizes("taps", rank)
        self.strides = k.sizes("strides", rank)
        self.dilations = k.sizes("dilations", rank)
        self.padding = k.sizes("padding", rank)
        self.out_size = k.sizes("out_size", rank)

    def corner(self, position: Sequence[Index]) -> list[Value]:
        """The input position of the first tap."""
        return [stride * place - padding for place, stride, padding in zip(position, self.strides, self.padding)]

    def far_corner(self, position: Sequence[Index]) -> list[Value]:
        """The input position of the last tap."""
        reach = self.reach([taps - 1 for taps in self.taps])
        return [first + further for first, further in zip(self.corner(position), reach)]

    def reach(self, tap: Sequence[Index]) -> list[Value]:
        """How far a tap is from the first."""
        return [dilation * place for place, dilation in zip(tap, self.dilations)]

    def taps_between(self, axis: int, corner: Value, low: Index, high: Index) -> tuple[Value, Value]:
        """The start and stop of the taps whose positions on an axis lie from `low` to `high`."""
        k = corner.k
        start = k.variable(k.maximum(low - corner, 0))
        stop = k.variable(k.maximum(high - corner, 0))
        # Division is slow, and dilation is rare.
        with k.when(self.dilations[axis] > 1):
            start.value = pieces(start.value, self.dilations[axis])
            stop.value = pieces(stop.value, self.dilations[axis])
        return start.value, k.minimum(stop.value, self.taps[axis])


class Windows:
    """A record: the windows of the channels-last `x`, for a kernel that goes through their taps in order.

    reaches[t] is how far tap t lies from the first, on each axis. `run` taps lie end to end in memory. With few
    channels, as in a network's first layer, taking them together is what keeps an inner loop long. `padding_pixel` is
    read in place of a pixel outside `x`.
    """

    def __init__(self, k: Builder, dtype: np.dtype, rank: int) -> None:
        self._x = k.tensor("x", dtype, rank + 2)
        self._padding_pixel = k.tensor("padding_pixel", dtype, 1)
        self._sliding = k.record("window", Sliding, rank)
        self._reaches = k.tensor("reaches", INT64, 2).restrided((0, rank), (rank, 1))
        self.run = k.size("run")
        self.channels = k.size("channels")

        self.taps = product(self._sliding.taps)
        self.spacing = self._sliding.strides[-1] * self._x.strides[-2]
        """How far apart in memory the windows of neighbouring pixels start."""
        self.grid = (self._x.shape[0], *self._sliding.out_size)

    def locate(self, pixel: Sequence[Value], group: Value) -> tuple[Value, Value, list[Value]]:
        """Where a window starts in memory, whether it is clear of the padding, and its first tap's position."""
        sliding = self._sliding
        size = self._x.shape[1:-1]
        corner = sliding.corner(pixel[1:])
        far = sliding.far_corner(pixel[1:])
        offset = group * self.channels + dot([pixel[0], *corner], self._x.strides)
        return offset, inside(corner, size) & inside(far, size), corner

    def interior(self, first_pixel: Sequence[Value], length: Value) -> tuple[Value, Value]:
        """Among `length` neighbouring pixels of a line, the range whose windows miss the padding."""
        k = length.k
        sliding = self._sliding
        *size, width = self._x.shape[1:-1]
        *corner, left = sliding.corner(first_pixel[1:])
        *far, right = sliding.far_corner(first_pixel[1:])
        start = k.minimum(pieces(k.maximum(-left, 0), sliding.strides[-1]), length)
        stop = k.maximum(k.minimum(pieces(k.maximum(width - right, 0), sliding.strides[-1]), length), start)
        if size:
            stop = k.select(inside(corner, size) & inside(far, size), stop, start)
        return start, stop

    def last_under(self, pixel: Sequence[Value]) -> View:
        """The input from a window's last tap on, which no earlier window has read."""
        return self._x[(pixel[0], *self._sliding.far_corner(pixel[1:]))]

    def under(self, offset: Value, tap: Value) -> View:
        """The channels under a tap of the window at `offset`."""
        first_window = self._x.shifted(0, *self._reach(tap))
        return first_window.moved(offset).restrided((self.channels,), (1,))

    def under_or_padding(self, offset: Value, corner: Sequence[Value], tap: Value) -> View:
        return self.under(offset, tap).where(self.is_inside(corner, tap), self._padding_pixel)

    def is_inside(self, corner: Sequence[Value], tap: Value) -> Value:
        """Whether a tap of the window at `corner` lies on the input, and not on its padding."""
        return inside([first + reach for first, reach in zip(corner, self._reach(tap))], self._x.shape[1:-1])

    def _reach(self, tap: Value) -> list[Value]:
        return [self._reaches.load(tap, axis) for axis in range(len(self._sliding.taps))]


class RowMap:
    """A record: which row of the output a pixel goes to. It lets a transposed convolution interleave its phases."""

    def __init__(self, k: Builder, rank: int) -> None:
        self.first = k.size("first")
        self.steps = k.sizes("steps", rank + 1)

    def row(self, pixel: Sequence[Index]) -> Value:
        """The row of (image, *position)."""
        return self.first + dot(pixel, self.steps)


def inside(position: Sequence[Value], size: Sequence[Index]) -> Value:
    """Whether a position is in the input, and not in its padding."""
    result = position[0].within(size[0])
    for place, limit in zip(position[1:], size[1:]):
        result &= place.within(limit)
    return result
