"""Ends Winograd's gradient: puts the sums in place, and redoes by direct sums the channels that rounding would harm.

A weight's gradient is never larger than its own terms. So a channel passes if, at each tap, the gradient of some filter
is far above the channel's estimated error. NaN, an outlier, and a tap that reads only zeros all fail that test.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.jit import Builder, Index, Status, Value, View
from tilewright.kernels.convolution.gradients.blocks import pixel_blocks
from tilewright.kernels.convolution.transform_check import LAYER_TOLERANCE, WINDOW_TOLERANCE, least_square, magnitude
from tilewright.kernels.convolution.winograd_scheme import INPUT, OUTPUT, WEIGHTS, Scheme
from tilewright.kernels.elementwise.reorder import transpose_registers
from tilewright.kernels.loops import walk
from tilewright.kernels.window import Windows

# The largest error that was seen, as a multiple of sqrt(noise) x the scheme's gain x sqrt(a block's length). The two
# cases are noise from one pixel, and noise that is spread evenly. The transforms round as much as 8 more terms would.
_ERROR_BESIDE_AN_OUTLIER = 5.6e-7
_ERROR_ON_EVEN_DATA = 1.8e-7
_TERMS_OF_THE_TRANSFORMS = 8
# A channel of zeros has only the noise that `least_square` puts in, and its sums are exact.
_MOST_NOISE_OF_ZEROS = 1e-20
# The pixels whose products are summed in a register, when a channel is redone.
_REDONE_PIXELS = 256
# Four sums hide half of the latency of two FMA units, and leave few lanes idle.
_REDONE_VECTORS = 4


def finish_gradient(k: Builder, dtype: np.dtype, scheme: Scheme, taps_are_innermost: bool) -> None:
    """Write out[group, depth tap, filter, tap, channel] from sums[(group, depth tap), panel, filter, plane, channel].

    A task takes one panel. The sums went over `patches` patches, up to `block` at a time. If more than `most_redone`
    of a panel's channels fail, the run stops.
    """
    sums = k.tensor("sums", dtype, 5)
    out = k.tensor("out", dtype, 5, contiguous=False)
    windows = k.record("windows", Windows, dtype, 3)
    dy = k.tensor("dy", dtype, 2)
    patches = k.size("patches")
    block = k.size("block")
    most_redone = k.size("most_redone")
    largest = k.scratch("largest", dtype, 2)
    redone = k.scratch("redone", dtype, 2)

    _, depth_taps, filters, taps, channels = out.shape
    width = sums.shape[-1]
    group, depth_tap, panel = k.unravel(k.task, (0, depth_taps, sums.shape[1]))
    count = k.minimum(channels - panel * width, width)
    own = out[group, depth_tap].shifted(0, 0, panel * width)
    own_sums = sums[group * depth_taps + depth_tap, panel]
    _place_and_measure(k, math.prod(scheme.taps), taps_are_innermost, own_sums, own, count, largest)

    failures = _mark_failures(k, scheme, largest, count, patches, block)
    k.fail_if(failures > most_redone, Status.NEEDS_DIRECT_SUMS)
    with k.loop(count) as channel, k.when(largest.load(0, channel) > 0), k.subroutine():
        own_dy = dy.shifted(0, group * filters).restrided((dy.shape[0], filters), dy.strides)
        _sum_directly(k, windows, own_dy, (group, depth_tap * taps, panel * width + channel), redone)
        with k.loop(filters) as filter, k.loop(taps) as tap:
            own.store(filter, tap, channel, value=redone.load(tap, filter))


def _place_and_measure(
    k: Builder, taps: int, taps_are_innermost: bool, sums: View, out: View, channels: Value, largest: View
) -> None:
    """Copy sums[filter, plane, channel] to `out`, and fill largest[plane, channel] over the filters. NaN is largest."""
    lanes = k.target.lanes(sums.dtype)
    with k.loop(taps + 1) as row, k.loop(0, channels, lanes) as c:
        largest.store(row, c, value=k.zeros(sums.dtype))
    # Magnitudes compare as their bits do, and there NaN lies above infinity.
    bits = np.dtype(f"i{sums.dtype.itemsize}")
    with k.loop(sums.shape[0]) as filter, k.loop(0, channels, lanes) as c:
        planes = [sums.vector(filter, plane, c) for plane in range(taps + 1)]
        for plane, values in enumerate(planes):
            larger = k.maximum(magnitude(values).reinterpret(bits), largest.vector(plane, c).reinterpret(bits))
            largest.store(plane, c, value=larger.reinterpret(sums.dtype))
        corner = out[filter].shifted(0, c)
        if taps_are_innermost:
            _store_transposed(k, planes[:taps], corner.restrided((0, 0), (corner.strides[1], 1)), channels - c)
        else:
            rows = corner.restrided(corner.shape, (corner.strides[0], 1))
            for plane, values in enumerate(planes[:taps]):
                rows.store(plane, 0, value=values, count=channels - c)


def _store_transposed(k: Builder, taps: Sequence[Value], out: View, channels: Value) -> None:
    """Store a vector of channels for each tap as out[channel, tap]."""
    lanes = taps[0].lanes
    for first in range(0, len(taps), lanes):
        rows = list(taps[first : first + lanes])
        square = transpose_registers(rows + [rows[0].like(0)] * (lanes - len(rows)))
        for channel, line in enumerate(square):
            with k.when(channels > channel):
                out.store(channel, first, value=line, count=k.index(len(rows)))


def _mark_failures(k: Builder, scheme: Scheme, largest: View, channels: Value, patches: Value, block: Value) -> Value:
    """Count the channels that fail. The first row of `largest` becomes 1 for those, and 0 for the others."""
    dtype = largest.dtype
    taps = math.prod(scheme.taps)
    largest_in_panel = k.variable(k.constant(0, dtype))
    with k.loop(taps) as tap, k.loop(channels) as channel:
        size = largest.load(tap, channel)
        largest_in_panel.value = k.select(
            (size > largest_in_panel.value) & (size < np.inf), size, largest_in_panel.value
        )

    terms = (k.minimum(block, patches) + _TERMS_OF_THE_TRANSFORMS).astype(dtype)
    gain = k.intrinsic("sqrt", terms) * _noise_gain(scheme)
    failures = k.variable(0)
    with k.loop(channels) as channel:
        noise = largest.load(taps, channel)
        amplified_size = k.intrinsic("sqrt", noise + patches.astype(dtype) * least_square(dtype)) * gain
        passes = k.variable(amplified_size * (_ERROR_ON_EVEN_DATA / LAYER_TOLERANCE) < largest_in_panel.value)
        is_zero = k.variable(noise < _MOST_NOISE_OF_ZEROS)
        with k.loop(taps) as tap:
            size = largest.load(tap, channel)
            passes.value &= (size > amplified_size * (_ERROR_BESIDE_AN_OUTLIER / WINDOW_TOLERANCE)) & (size < np.inf)
            is_zero.value &= size.equals(0)
        fails = k.select(passes.value | is_zero.value, 0, 1)
        failures.value += fails
        largest.store(0, channel, value=fails.astype(dtype))
    return failures.value


def _noise_gain(scheme: Scheme) -> float:
    """For random data, the worst tap's error over the root of the noise, where each product's relative error is 1."""
    variance = 1.0
    for a_transposed, g, b_transposed in zip(*map(scheme.matrices, (OUTPUT, WEIGHTS, INPUT))):
        outputs, inputs = (np.square(np.array(matrix, float)) for matrix in (a_transposed, b_transposed))
        variance *= ((outputs.mean(axis=0) * inputs.mean(axis=1)) @ np.square(np.array(g, float))).max()
    return math.sqrt(variance)


def _sum_directly(k: Builder, windows: Windows, dy: View, place: tuple[Value, Index, Value], out: View) -> None:
    """Fill out[tap, filter] for one `place`: a group, the first of the taps, and a channel."""
    group, first_tap, channel = place
    lanes = k.target.lanes(dy.dtype)
    pixels, filters = dy.shape
    taps = out.shape[0]
    under_tap = k.local(dy.dtype, _REDONE_PIXELS)
    with pixel_blocks(k, k.index(0), 1, pixels, _REDONE_PIXELS) as block, k.loop(taps) as tap:
        with walk(k, block.start, block.stop, windows.grid) as (pixel, number):
            offset, _, corner = windows.locate(pixel, group)
            value = windows.under_or_padding(offset, corner, first_tap + tap).load(channel)
            under_tap.store(number - block.start, value=value)
        with k.loop(0, filters, _REDONE_VECTORS * lanes) as first:
            starts = [first + j * lanes for j in range(_REDONE_VECTORS)]
            totals = [k.variable(k.zeros(dy.dtype)) for _ in starts]
            with k.loop(block.length) as step:
                for start, total in zip(starts, totals):
                    upstream = dy.vector(block.start + step, start, count=filters - start)
                    total.value = k.fma(under_tap.broadcast(step), upstream, total.value)
            for start, total in zip(starts, totals):
                earlier = out.vector(tap, start, count=k.select(block.is_first, 0, filters - start))
                out.store(tap, start, value=earlier + total.value, count=filters - start)
