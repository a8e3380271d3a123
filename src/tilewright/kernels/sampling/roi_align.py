"""RoiAlign: pools bilinear samples over the bins of regions, with the channels along the vector."""

import math
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Index, Status, Value, View
from tilewright.kernels.loops import product, share, walk, whole_and_ragged

# Keeps a count of samples inside an int64 and a float32, whatever size the data gives a region.
_MOST_SAMPLES = 2.0**40


class Tap(NamedTuple):
    position: Value
    weight: Value


class BinAxis:
    """The samples of one bin along an axis of `size` pixels. A `ratio` of 0 gives one sample a pixel."""

    def __init__(self, k: Builder, start: Value, length: Value, size: Index, ratio: Value) -> None:
        self._k = k
        self._start = start
        self._length = length
        self._size = k.index(size)
        adaptive = _bounded(k, length)
        whole = adaptive.astype(INT64)
        self.samples = k.select(ratio > 0, ratio, whole + (whole.astype(length.dtype) < adaptive).astype(INT64))
        # Adaptive samples are over half a pixel apart. Only those near the image are visited, however large the bin is.
        before_image = _bounded(k, (-1 - start) * self.samples.astype(length.dtype) / length - 2).astype(INT64)
        self.first = k.select(ratio > 0, 0, before_image)
        self.stop = k.select(ratio > 0, ratio, k.minimum(self.samples, self.first + 2 * self._size + 8))

    def taps(self, sample: Value) -> tuple[Value, list[Tap]]:
        """Whether the sample lies within a pixel of the image, and the two pixels that it blends."""
        k = self._k
        dtype = self._start.dtype
        last = self._size - 1
        x = self._start + (sample.astype(dtype) + 0.5) * self._length / self.samples.astype(dtype)
        is_inside = (x >= -1) & (x <= self._size.astype(dtype))
        x = k.minimum(_bounded(k, x), last.astype(dtype))
        low = k.minimum(x.astype(INT64), last)
        fraction = x - low.astype(dtype)
        return is_inside, [Tap(low, 1 - fraction), Tap(k.minimum(low + 1, last), fraction)]


def _bounded(k: Builder, x: Value) -> Value:
    """`x`, clamped from 0 to `_MOST_SAMPLES`. NaN gives 0."""
    return k.select(x > 0, k.minimum(x, _MOST_SAMPLES), 0)


def roi_align(k: Builder, dtype: np.dtype, index_type: np.dtype, half_pixel: bool, takes_maximum: bool) -> None:
    """out[region, row, column, :] pools a bin of x[images[region]]. A region is (left, top, right, bottom).

    A sample outside the image counts as 0. A task takes `each` bins.
    """
    x = k.tensor("x", dtype, 4)
    out = k.tensor("out", dtype, 4)
    regions = k.tensor("regions", dtype, 2, contiguous=False)
    images = k.tensor("images", index_type, 1, contiguous=False)
    scale = k.tensor("scale", dtype, 0).load()
    ratio = k.size("ratio")
    each = k.size("each")
    channels = k.index(x.shape[3])
    lanes = k.target.lanes(dtype)

    def bin_axis(region: Value, number: Value, axis: int) -> BinAxis:
        low, high = (
            regions.load(region, column) * scale - (0.5 if half_pixel else 0) for column in (1 - axis, 3 - axis)
        )
        extent = high - low if half_pixel else k.maximum(high - low, 1)
        length = extent / k.index(out.shape[1 + axis]).astype(dtype)
        return BinAxis(k, low + number.astype(dtype) * length, length, x.shape[1 + axis], ratio)

    def add_sample(image: View, rows: list[Tap], columns: list[Tap], pooled: View) -> None:
        corners = [
            (image[row.position, column.position], row.weight * column.weight) for row in rows for column in columns
        ]
        for strip_loop in whole_and_ragged(k, channels, lanes):
            with strip_loop as (channel, count):
                total = pooled.vector(channel, count=count)
                for pixels, weight in corners:
                    pixel = pixels.vector(channel, count=count)
                    # ONNX defines the maximum over the weighted corners, and not over the samples that they add up to.
                    total = _larger(k, pixel * weight, total) if takes_maximum else k.fma(pixel, weight, total)
                pooled.store(channel, value=total, count=count)

    with walk(k, *share(k, k.task, each, product(out.shape[:3])), out.shape[:3]) as ((region, row, column), _):
        image = images.load(region).astype(INT64)
        k.fail_if(~image.within(x.shape[0]), Status.BAD_INDEX)
        rows = bin_axis(region, row, 0)
        columns = bin_axis(region, column, 1)
        pooled = out[region, row, column]
        with k.loop(0, channels, lanes) as channel:
            pooled.store(
                channel, value=k.constant(-math.inf if takes_maximum else 0, dtype, lanes), count=channels - channel
            )

        inside = k.variable(0)
        with k.loop(rows.first, rows.stop) as y:
            is_row_inside, row_taps = rows.taps(y)
            with k.when(is_row_inside), k.loop(columns.first, columns.stop) as x_sample:
                is_inside, column_taps = columns.taps(x_sample)
                with k.when(is_inside):
                    add_sample(x[image], row_taps, column_taps, pooled)
                    inside.value += 1

        samples = k.maximum(rows.samples.astype(dtype) * columns.samples.astype(dtype), 1)
        least = k.select(inside.value.astype(dtype) < samples, k.constant(0, dtype), -math.inf)
        with k.loop(0, channels, lanes) as channel:
            total = pooled.vector(channel, count=channels - channel)
            pooled.store(
                channel, value=k.maximum(total, least) if takes_maximum else total / samples, count=channels - channel
            )


def _larger(k: Builder, a: Value, b: Value) -> Value:
    """The maximum of `a` and `b`, or NaN if either is NaN."""
    return k.select(b.equals(b), k.maximum(a, b), b)
