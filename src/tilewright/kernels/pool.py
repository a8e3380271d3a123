"""Pooling over channels-last tensors."""

from contextlib import ExitStack

import numpy as np

from tilewright.jit import INT64, Builder, Value
from tilewright.kernels.functions import lowest, maximum
from tilewright.kernels.loops import lanes_left, pieces, product, share, walk
from tilewright.kernels.vector_math import VectorMath
from tilewright.kernels.window import Sliding

# Fetching the pixels this far ahead made pools over large maps three times as fast on Zen 5.
_LEAD_BYTES = 2048


def pool(k: Builder, dtype: np.dtype, mode: str, rank: int, vectors: int, ragged: bool) -> None:
    """The `max`, `sum` or `mean` of each window. A task takes `each` pixels, `vectors` vectors of channels at a time.

    A mean divides by the number of taps that fall between `count_from` and `count_to`.
    """
    x, out = k.tensor("x", dtype, rank + 2), k.tensor("out", dtype, rank + 2)
    window, each = k.record("window", Sliding, rank), k.size("each")
    count_from, count_to = k.sizes("count_from", rank), k.sizes("count_to", rank)
    lanes, channels, grid = k.target.lanes(dtype), x.shape[-1], out.shape[:-1]

    lead = pieces(_LEAD_BYTES // dtype.itemsize, k.maximum(channels, 1))

    def counted(axis: int, first: Value) -> Value:
        count = k.variable(0)
        with k.loop(window.taps[axis]) as tap:
            place = first + tap * window.dilations[axis]
            count.value += ((place >= count_from[axis]) & (place < count_to[axis])).astype(INT64)
        return count.value

    with walk(k, *share(k, k.task, each, product(grid)), grid) as (pixel, _):
        corner = window.corner(pixel[1:])
        if mode == "mean":
            divisor = k.index(product([counted(axis, first) for axis, first in enumerate(corner)])).astype(dtype)
        with k.loop(0, channels, vectors * lanes) as c:
            count = channels - c if ragged else None
            start = k.constant(lowest(dtype) if mode == "max" else 0, dtype, lanes)
            totals = [k.variable(start) for _ in range(vectors)]
            with ExitStack() as loops:
                line = x[pixel[0]]
                for first, taps, dilation in zip(corner, window.taps, window.dilations):
                    place = first + loops.enter_context(k.loop(taps)) * dilation
                    loops.enter_context(k.when(place.within(line.shape[0])))
                    line = line[place]
                for j, total in enumerate(totals):
                    line.prefetch(c + j * lanes + lead * x.strides[-2] * window.strides[-1])
                    value = line.vector(c + j * lanes, count=lanes_left(count, j * lanes))
                    total.value = maximum(VectorMath(k), total.value, value) if mode == "max" else total.value + value
            for j, total in enumerate(totals):
                value = total.value / divisor if mode == "mean" else total.value
                out[tuple(pixel)].prefetch(c + j * lanes + lead * out.strides[-2])
                out.store(*pixel, c + j * lanes, value=value, count=lanes_left(count, j * lanes))
