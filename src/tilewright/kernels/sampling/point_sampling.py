"""Reads an image at points that come with the data, for GridSample and DeformConv.

The taps of a whole vector of points are located at once. Each point is then a blend of its corners, with the channels
along the vector. Every position is clamped to the image, so no coordinate can lead a load outside it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT32, Builder, Index, Value, View
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import product, runs, share, whole_and_ragged

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
"""The pixels that a point reads along each axis."""
LONGEST_AXIS = 1 << 29
"""The longest axis of an image. A coordinate is clamped to twice this, so that its taps' positions fit int32."""
_OUTSIDE = -1
_CUBIC_COEFFICIENT = -0.75


class Sampling(NamedTuple):
    """How an image is read between and beyond its pixels, in the terms of GridSample."""

    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False


class Corner(NamedTuple):
    """One of the pixels that a point is a blend of. `positions` is the bitwise or of its positions on all axes."""

    offset: Index
    weight: Value
    positions: Value


class Points:
    """A vector of points in `image[*position, channel]`, as the positions and weights of their taps on each axis."""

    def __init__(self, k: Builder, image: View, sampling: Sampling) -> None:
        self._k = k
        self._image = image
        self._sampling = sampling
        self._rank = len(image.shape) - 1
        self._taps = TAPS[sampling.mode]
        self._lanes = k.target.lanes(image.dtype)
        self._positions = k.local(INT32, self._rank, self._taps, self._lanes)
        self._weights = k.local(image.dtype, self._rank, self._taps, self._lanes)

    def locate(self, coordinates: Sequence[Value], scale: Value | None = None) -> None:
        """Take a vector of coordinates for each axis, in pixels. `scale` multiplies what the points read."""
        for axis, coordinate in enumerate(coordinates):
            first, weights = self._first_tap_and_weights(coordinate)
            size = self._k.index(self._image.shape[axis]).astype(INT32)
            for tap, weight in enumerate(weights):
                self._positions.store(axis, tap, 0, value=self._padded(first + tap, size))
                self._weights.store(axis, tap, 0, value=weight * scale if scale is not None and axis == 0 else weight)

    def blend(self, lane: Value, first_channel: Index, channels: Value, out: View) -> None:
        """out[c] = the image at the point in `lane`, in channel `first_channel + c`."""
        k = self._k
        corners = self._corners(lane)
        line = self._image.restrided(self._image.shape[-1:], (1,)).shifted(first_channel)
        for strip_loop in whole_and_ragged(k, channels, self._lanes):
            with strip_loop as (channel, count):
                total = None
                for corner in corners:
                    pixel = line.moved(corner.offset).vector(channel, count=count)
                    if self._sampling.padding == "zeros":
                        # A weight of 0 would not do: the pixel that stands in for the padding may be NaN.
                        pixel = k.select(corner.positions < 0, 0, pixel)
                    total = pixel * corner.weight if total is None else k.fma(pixel, corner.weight, total)
                assert total is not None
                out.store(channel, value=total, count=count)

    def _first_tap_and_weights(self, coordinate: Value) -> tuple[Value, list[Value]]:
        k = self._k
        limit = 2 * LONGEST_AXIS
        x = k.select(coordinate > -limit, k.minimum(coordinate, limit), -limit)  # NaN goes to the low end.
        if self._sampling.mode == "nearest":
            return VectorMath(k).rint(x).astype(INT32), [x.like(1)]
        below = _floor(x)
        t = x - below.astype(x.dtype)
        if self._sampling.mode == "linear":
            return below, [1 - t, t]
        return below - 1, [_cubic_far(1 + t), _cubic_near(t), _cubic_near(1 - t), _cubic_far(2 - t)]

    def _padded(self, position: Value, size: Value) -> Value:
        """The position in the image that the padding takes its value from, or `_OUTSIDE`."""
        k = self._k
        if self._sampling.padding == "zeros":
            return k.select(position.within(size), position, _OUTSIDE)
        if self._sampling.padding == "reflection":
            # The mirror is the centre of the last pixel if the corners are aligned, and else that pixel's outer edge.
            aligned = self._sampling.align_corners
            dtype = self._image.dtype
            period = k.maximum(2 * (size - 1), 1) if aligned else 2 * size
            position -= _floor(position.astype(dtype) / period.astype(dtype)) * period
            position = k.select(position < size, position, (period if aligned else period - 1) - position)
        return k.minimum(k.maximum(position, 0), size - 1)

    def _corners(self, lane: Value) -> list[Corner]:
        k = self._k
        corners = [Corner(0, k.constant(1, self._image.dtype), k.index(0))]
        for axis, stride in enumerate(self._image.strides[:-1]):
            spread = []
            for tap in range(self._taps):
                position = self._positions.load(axis, tap, lane).astype(lane.dtype)
                step = k.maximum(position, 0) * stride
                own = self._weights.load(axis, tap, lane)
                spread += [Corner(step + offset, own * weight, position | others) for offset, weight, others in corners]
            corners = spread
        return corners


def _floor(x: Value) -> Value:
    """floor(x) as an int32, which it must fit."""
    truncated = x.astype(INT32)
    return truncated - (truncated.astype(x.dtype) > x).astype(INT32)


def _cubic_near(distance: Value) -> Value:
    """Keys' cubic convolution kernel, up to a distance of 1."""
    return (distance * (_CUBIC_COEFFICIENT + 2) - (_CUBIC_COEFFICIENT + 3)) * distance * distance + 1


def _cubic_far(distance: Value) -> Value:
    """Keys' kernel from a distance of 1 to 2."""
    return (distance - 1) * (distance - 2) * (distance - 2) * _CUBIC_COEFFICIENT


def grid_sample(k: Builder, dtype: np.dtype, rank: int, sampling: Sampling) -> None:
    """out[image, point, :] = x[image, *grid[image, point, ::-1], :], with the grid's -1 and 1 at the image's edges.

    A task takes `each` points.
    """
    x = k.tensor("x", dtype, rank + 2)
    out = k.tensor("out", dtype, 3)
    grid = k.tensor("grid", dtype, 3, contiguous=False)
    each = k.size("each")
    lanes = k.target.lanes(dtype)
    channels = k.index(x.shape[-1])

    def in_pixels(normalised: Value, size: Index) -> Value:
        length = k.index(size).astype(dtype)
        return (
            (normalised + 1) * 0.5 * (length - 1) if sampling.align_corners else ((normalised + 1) * length - 1) * 0.5
        )

    with runs(k, *share(k, k.task, each, product(out.shape[:2])), out.shape[:2]) as ((image, first), _, length):
        points = Points(k, x[image], sampling)
        by_axis = grid[image].restrided(grid.shape[:0:-1], grid.strides[:0:-1])
        with k.loop(first, first + length, lanes) as start:
            count = k.minimum(first + length - start, lanes)
            normalised = [by_axis.gather(rank - 1 - axis, start, count=count) for axis in range(rank)]
            points.locate([in_pixels(*pair) for pair in zip(normalised, x.shape[1:])])
            with k.loop(count) as lane:
                points.blend(lane, 0, channels, out[image, start + lane])


def deformed_patches(k: Builder, dtype: np.dtype, rank: int, is_masked: bool) -> None:
    """patches[pixel, group, tap, :] = mask * x at the tap's usual place plus its offset, from the pixel `first` on.

    The offsets are [image, offset group, tap, axis, *pixel], and the mask is the same without the axis. A piece is a
    run of channels that lies within one group and one offset group. A task takes `each` pixels.
    """
    x = k.tensor("x", dtype, rank + 2)
    patches = k.tensor("patches", dtype, 4)
    offsets = k.tensor("offsets", dtype, rank + 4, contiguous=False)
    mask = k.tensor("mask", dtype, rank + 3, contiguous=False) if is_masked else None
    taps, strides, dilations, pads = (k.sizes(name, rank) for name in ("taps", "strides", "dilations", "pads"))
    first = k.size("first")
    each = k.size("each")
    piece = k.size("piece")
    lanes = k.target.lanes(dtype)
    grid = (offsets.shape[0], *offsets.shape[4:])
    group_channels = patches.shape[3]
    offset_channels = k.index(x.shape[-1]) // offsets.shape[1]

    def locate(points: Points, source: tuple[Value, ...], pixel: Sequence[Value], count: Value) -> None:
        """Locate `count` points from `pixel` on. `source` is the image, the offset group and the tap."""
        coordinates = []
        for axis, step in enumerate(k.unravel(source[-1], taps)):
            usual = (pixel[axis] * strides[axis] + step * dilations[axis] - pads[axis]).astype(dtype).splat(lanes)
            if axis == rank - 1:
                usual += k.lane_numbers(lanes).astype(dtype) * strides[axis].astype(dtype)
            coordinates.append(usual + offsets.gather(*source, axis, *pixel, count=count))
        points.locate(coordinates, None if mask is None else mask.gather(*source, *pixel, count=count))

    start, stop = share(k, k.task, each, patches.shape[0])
    with runs(k, first + start, first + stop, grid) as ((image, *outer, column), position, length):
        points = Points(k, x[image], Sampling())
        with k.loop(0, length, lanes) as done, k.loop(offsets.shape[1]) as offset_group, k.loop(product(taps)) as tap:
            count = k.minimum(length - done, lanes)
            rows = patches.shifted(position - first + done)
            locate(points, (image, offset_group, tap), [*outer, column + done], count)
            with k.loop(offset_group * offset_channels, (offset_group + 1) * offset_channels, piece) as channel:
                group = channel // group_channels
                within = channel % group_channels
                with k.loop(count) as lane:
                    points.blend(lane, channel, piece, rows[lane, group, tap].shifted(within))
