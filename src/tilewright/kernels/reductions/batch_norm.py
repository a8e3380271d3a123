"""A batch norm in training: sums over all pixels for each channel, and the coefficients that follow from them.

The pixels are summed in parts of a fixed length, and the parts are added in order, so no sum depends on the threads.
Sums are float64 and taken about an origin: data with a large mean and a small spread needs those digits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT64, Builder, Value, View
from tilewright.kernels.loops import lanes_left, share, whole_and_ragged

PART_PIXELS = 128
"""A part's two sums take 3% of the bytes of its pixels, and a batch of 7x7 maps still makes several tasks."""
# Each vector has two sums and an origin: 12 of the 16 registers that every target has.
_VECTORS = 4
# All the channels of this many pixels are read before the next pixels, so that memory is read nearly in order.
_BLOCK_PIXELS = 16


def channel_sums(k: Builder, dtype: np.dtype, is_backward: bool) -> None:
    """sums[part] = the sums of w and of w * (x - origin) over the part's pixels. A task takes `each` parts.

    w is `dy` in the backward pass, and x - origin in the forward one. The rows of `sums` are padded to whole vectors.
    """
    x = k.tensor("x", dtype, 2)
    dy = k.tensor("dy", dtype, 2) if is_backward else None
    origin = k.tensor("origin", dtype, 1)
    sums = k.tensor("sums", FLOAT64, 3)
    each = k.size("each")
    lanes = k.target.lanes(FLOAT64)
    channels = k.index(x.shape[1])

    def read(line: View, column: Value, count: Value | None) -> Value:
        return line.vector(column, count=count, lanes=lanes).astype(FLOAT64)

    def add_block(totals: View, pixels: tuple[Value, Value], strip: list[tuple[Value, Value | None]]) -> None:
        origins = [read(origin, column, count) for column, count in strip]
        plain = [k.variable(totals.vector(0, column)) for column, _ in strip]
        weighted = [k.variable(totals.vector(1, column)) for column, _ in strip]
        with k.loop(*pixels) as pixel:
            for j, (column, count) in enumerate(strip):
                if j * lanes * dtype.itemsize % k.target.line_bytes == 0:
                    for source in filter(None, (x, dy)):
                        source.prefetch(pixel + _BLOCK_PIXELS, column, level=1)
                deviation = read(x[pixel], column, count) - origins[j]
                weight = deviation if dy is None else read(dy[pixel], column, count)
                plain[j].value += weight
                weighted[j].value = k.fma(weight, deviation, weighted[j].value)
        for j, (column, _) in enumerate(strip):
            totals.store(0, column, value=plain[j].value)
            totals.store(1, column, value=weighted[j].value)

    with k.loop(*share(k, k.task, each, sums.shape[0])) as part:
        with k.loop(2) as row, k.loop(0, channels, lanes) as column:
            sums.store(part, row, column, value=k.zeros(FLOAT64))
        first, stop = share(k, part, k.index(PART_PIXELS), x.shape[0])
        with k.loop(first, stop, _BLOCK_PIXELS) as block:
            pixels = block, k.minimum(block + _BLOCK_PIXELS, stop)
            whole_strips, ragged_strip = whole_and_ragged(k, channels, _VECTORS * lanes)
            with whole_strips as (start, _):
                add_block(sums[part], pixels, [(start + j * lanes, None) for j in range(_VECTORS)])
            with ragged_strip as (start, _), k.loop(start, channels, lanes) as column:
                add_block(sums[part], pixels, [(column, lanes_left(channels, column))])


class _Channels(NamedTuple):
    """One vector of channels, with its two sums over all pixels."""

    first: Value
    length: Value
    plain: Value
    weighted: Value

    def read(self, vector: View) -> Value:
        return vector.gather(self.first, count=self.length, lanes=self.plain.lanes).astype(FLOAT64)

    def write(self, vector: View, value: Value) -> None:
        vector.store(self.first, value=value.astype(vector.dtype), count=self.length)


@contextmanager
def _each_vector(k: Builder, sums: View, channels: Value, each: Value) -> Iterator[_Channels]:
    """A loop over the task's `each` channels, which adds up their parts."""
    start, stop = share(k, k.task, each, channels)
    with k.loop(start, stop, k.target.lanes(FLOAT64)) as first:
        totals = [k.variable(k.zeros(FLOAT64)) for _ in range(2)]
        with k.loop(sums.shape[0]) as part:
            for row, total in enumerate(totals):
                total.value += sums.vector(part, row, first)
        yield _Channels(first, stop - first, totals[0].value, totals[1].value)


def batch_statistics(k: Builder, dtype: np.dtype, like_torch: bool) -> None:
    """The forward pass's statistics, and the numbers with which its result is (x - mean) * factor + offset.

    `like_torch` makes the running variance unbiased, and gives 1 / sqrt(variance + epsilon) as the `spread`.
    """
    sums = k.tensor("sums", FLOAT64, 3)
    given = ("origin", "old_mean", "old_variance", "scale", "shift")
    origin, old_mean, old_variance, scale, shift = (k.tensor(name, dtype, 1, contiguous=False) for name in given)
    names = ("factor", "offset", "new_mean", "new_variance", "mean", "spread")
    factors, offsets, new_mean, new_variance, means, spreads = (k.tensor(name, dtype, 1) for name in names)
    epsilon = k.tensor("epsilon", FLOAT64, 0).load()
    momentum = k.tensor("momentum", FLOAT64, 0).load()
    pixels = k.size("pixels").astype(FLOAT64)
    each = k.size("each")

    with _each_vector(k, sums, k.index(means.shape[0]), each) as channels:
        mean_deviation = channels.plain / pixels
        mean = channels.read(origin) + mean_deviation
        variance = k.maximum(channels.weighted / pixels - mean_deviation * mean_deviation, 0)
        inverse_deviation = 1.0 / k.intrinsic("sqrt", variance + epsilon)
        channels.write(means, mean)
        channels.write(spreads, inverse_deviation if like_torch else variance)

        # The offset makes up for the rounding of the mean.
        factor = channels.read(scale) * inverse_deviation
        channels.write(factors, factor)
        channels.write(offsets, channels.read(shift) + (mean.astype(dtype).astype(FLOAT64) - mean) * factor)

        estimate = variance * (pixels / (pixels - 1.0)) if like_torch else variance
        channels.write(new_mean, channels.read(old_mean) * momentum + mean * (1.0 - momentum))
        channels.write(new_variance, channels.read(old_variance) * momentum + estimate * (1.0 - momentum))


def gradient_coefficients(k: Builder, dtype: np.dtype, like_torch: bool) -> None:
    """The parameters' gradients, and the numbers with which dx is dy * factor + (x - mean) * slope + offset.

    The `spread` is the variance, or with `like_torch` 1 / sqrt(variance + epsilon).
    """
    sums = k.tensor("sums", FLOAT64, 3)
    spreads, scale = (k.tensor(name, dtype, 1, contiguous=False) for name in ("spread", "scale"))
    names = ("factor", "slope", "offset", "dscale", "dshift")
    factors, slopes, offsets, dscales, dshifts = (k.tensor(name, dtype, 1) for name in names)
    epsilon = k.tensor("epsilon", FLOAT64, 0).load()
    pixels = k.size("pixels").astype(FLOAT64)
    each = k.size("each")

    with _each_vector(k, sums, k.index(factors.shape[0]), each) as channels:
        spread = channels.read(spreads)
        inverse_deviation = spread if like_torch else 1.0 / k.intrinsic("sqrt", spread + epsilon)
        dscale = channels.weighted * inverse_deviation
        factor = channels.read(scale) * inverse_deviation
        channels.write(dscales, dscale)
        channels.write(dshifts, channels.plain)
        channels.write(factors, factor)
        channels.write(slopes, -factor * inverse_deviation * dscale / pixels)
        channels.write(offsets, -factor * channels.plain / pixels)
