"""Pooling over channels-last tensors."""

from contextlib import ExitStack
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Value
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.elementwise.functions import lowest, maximum
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import dot, lanes_left, pieces, product, runs, share, walk
from tilewright.kernels.window import Sliding


class PoolOptions(NamedTuple):
    dtype: np.dtype
    total_type: np.dtype
    result_type: np.dtype
    """The type that the epilogue is given."""
    mode: str
    rank: int
    vectors: int
    ragged: bool
    epilogue: EpilogueOptions
    pixels: int = 1
    """The neighbours that share the loops over a window's taps."""


def pool(k: Builder, options: PoolOptions) -> None:
    """The `max`, `sum` or `mean` of each window. A task takes `each` pixels, `vectors` vectors of channels at a time.

    Only the taps that meet data are visited. A mean divides by the number of taps that fall between `count_from` and
    `count_to`, and is 0 if there are none.
    """
    dtype, total_type, result_type, mode, rank, vectors, ragged, epilogue, pixels = options
    x = k.tensor("x", dtype, rank + 2)
    out = k.record("out", Output, result_type, epilogue)
    window = k.record("window", Sliding, rank)
    each = k.size("each")
    count_from = k.sizes("count_from", rank)
    count_to = k.sizes("count_to", rank)
    lanes = k.target.lanes(result_type)
    channels = x.shape[-1]
    grid = (x.shape[0], *window.out_size)
    lead = pieces(k.target.pool_lead_bytes // dtype.itemsize, k.maximum(channels, 1))
    spacing = window.strides[-1] * x.strides[-2]

    def divisor_of(corner: list[Value]) -> Value:
        divisor = k.constant(1, total_type)
        for axis in range(rank):
            start, stop = window.taps_between(axis, corner[axis], count_from[axis], count_to[axis])
            divisor = divisor * k.maximum(stop - start, 1).astype(total_type)
        return divisor

    def pool_tile(pixel: list[Value], row: Value, is_whole: Value) -> None:
        """Pool `pixels` neighbours from `pixel` on. Unless the tile `is_whole`, only the first counts."""
        corner = window.corner(pixel[1:])
        on_data = [window.taps_between(axis, corner[axis], 0, x.shape[1 + axis]) for axis in range(rank)]
        divisor = divisor_of(corner) if mode == "mean" else None
        apart = k.select(is_whole, spacing, 0)
        with k.loop(0, channels, vectors * lanes) as c:
            count = channels - c if ragged else None
            start = k.constant(lowest(dtype) if mode == "max" else 0, total_type, lanes)
            totals = {(i, j * lanes): k.variable(start) for i in range(pixels) for j in range(vectors)}
            with ExitStack() as loops:
                line = x[pixel[0]]
                for first, taps, dilation in zip(corner, on_data, window.dilations):
                    line = line[first + loops.enter_context(k.loop(*taps)) * dilation]
                for (i, skipped), total in totals.items():
                    source = line.moved(i * apart + c + skipped)
                    source.prefetch(lead * spacing)
                    value = source.vector(0, count=lanes_left(count, skipped), lanes=lanes).astype(total_type)
                    total.value = maximum(VectorMath(k), total.value, value) if mode == "max" else total.value + value
            for (i, skipped), total in totals.items():
                value = total.value if divisor is None else total.value / divisor
                out.values.prefetch(row + i + lead, c + skipped, write=True)
                results = TileRow(row + i, [value.astype(result_type)], is_whole if i else None)
                out.write_tile([results], c + skipped, lanes_left(count, skipped))

    with runs(k, *share(k, k.task, each, product(grid)), grid) as (index, first_row, length):
        done = k.variable(0)
        with k.repeat() as leave_if:
            step = done.value
            leave_if(step >= length)
            pixel = [*index[:-1], index[-1] + step]
            # Neighbours take the same taps if none of them reaches the padding of the last axis.
            left = window.corner(pixel[1:])[-1]
            right = window.far_corner([*pixel[1:-1], pixel[-1] + pixels - 1])[-1]
            is_whole = (step + pixels <= length) & (left >= 0) & (right < x.shape[-2])
            pool_tile(pixel, first_row + step, is_whole)
            done.value = step + k.select(is_whole, pixels, 1)


def pool_indices(k: Builder, dtype: np.dtype, index_type: np.dtype, rank: int, vectors: int, ragged: bool) -> None:
    """The number of each window's first maximum, or -1 if it meets no data. A task takes `each` pixels.

    An element's number is the dot product of its index (image, *position, channel) with `steps`. NaN is the largest.
    """
    x = k.tensor("x", dtype, rank + 2)
    out = k.tensor("out", index_type, rank + 2)
    window = k.record("window", Sliding, rank)
    steps = k.sizes("steps", rank + 2)
    each = k.size("each")
    lanes = k.target.lanes(index_type)
    channels = x.shape[-1]
    grid = out.shape[:-1]
    lead = pieces(k.target.pool_lead_bytes // dtype.itemsize, k.maximum(channels, 1))

    def number_of(image: Value, corner: list[Value], tap: list[Value]) -> Value:
        position = [first + reach for first, reach in zip(corner, window.reach(tap))]
        return k.index(dot([image, *position], steps)).astype(index_type).splat(lanes)

    with walk(k, *share(k, k.task, each, product(grid)), grid) as (pixel, _):
        corner = window.corner(pixel[1:])
        on_data = [window.taps_between(axis, corner[axis], 0, x.shape[1 + axis]) for axis in range(rank)]
        meets_data = reduce(and_, (start < stop for start, stop in on_data))
        first_number = number_of(pixel[0], corner, [start for start, _ in on_data])
        with k.loop(0, channels, vectors * lanes) as c:
            counts = [lanes_left(channels - c if ragged else None, j * lanes) for j in range(vectors)]
            bests = [k.variable(k.constant(lowest(dtype), dtype, lanes)) for _ in counts]
            winners = [k.variable(first_number) for _ in counts]
            with ExitStack() as loops:
                tap = [loops.enter_context(k.loop(*taps)) for taps in on_data]
                number = number_of(pixel[0], corner, tap)
                line = x[pixel[0]].shifted(*corner)[tuple(window.reach(tap))]
                for j, (best, winner, count) in enumerate(zip(bests, winners, counts)):
                    line.prefetch(c + j * lanes + lead * x.strides[-2] * window.strides[-1])
                    value = line.vector(c + j * lanes, count=count, lanes=lanes)
                    is_better = ~(value <= best.value) & best.value.equals(best.value)
                    best.value = k.select(is_better, value, best.value)
                    winner.value = k.select(is_better, number, winner.value)
            for j, (winner, count) in enumerate(zip(winners, counts)):
                channel = k.lane_numbers(lanes).astype(index_type) + (c + j * lanes).astype(index_type)
                found = winner.value + channel * steps[-1].astype(index_type)
                out.store(*pixel, c + j * lanes, value=k.select(meets_data, found, -1), count=count)
