"""The gradient of a pool over channels-last tensors."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, Value
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import dot, lanes_left, pieces, product, runs, share
from tilewright.kernels.window import Sliding


class PoolGradientOptions(NamedTuple):
    dtype: np.dtype
    total_type: np.dtype
    winner_type: np.dtype | None
    """The type of a max pool's `winners`, and None for a mean."""
    rank: int
    vectors: int
    ragged: bool
    epilogue: EpilogueOptions


def pool_gradient(k: Builder, options: PoolGradientOptions) -> None:
    """Each input pixel adds up its shares of `dy` from the windows that cover it. A task takes `each` pixels.

    A max pool's window gives all to its winner, whose number is the dot product of its position with `steps`. A mean's
    window shares evenly among its taps from `count_from` to `count_to`, and has no dilation.
    """
    dtype, total_type, winner_type, rank, vectors, ragged, epilogue = options
    dy = k.tensor("dy", dtype, rank + 2)
    out = k.record("out", Output, dtype, epilogue)
    window = k.record("window", Sliding, rank)
    size = k.sizes("size", rank)
    each = k.size("each")
    if winner_type is None:
        count_from = k.sizes("count_from", rank)
        count_to = k.sizes("count_to", rank)
    else:
        winners = k.tensor("winners", winner_type, rank + 2)
        steps = k.sizes("steps", rank)
    lanes = k.target.lanes(dtype)
    channels = dy.shape[-1]
    grid = (dy.shape[0], *size)
    reaches = window.reach([taps - 1 for taps in window.taps])

    def windows_over(axis: int, place: Value) -> tuple[Value, Value]:
        """The start and stop of the windows that span a place on an axis, as if more windows followed the last."""
        padded = place + window.padding[axis]
        start = pieces(k.maximum(padded - reaches[axis], 0), window.strides[axis])
        return start, pieces(k.maximum(padded + 1, 0), window.strides[axis])

    def share_of_mean(source: Sequence[Index]) -> Value:
        divisor = k.constant(1, total_type)
        for first, taps, low, high in zip(window.corner(source), window.taps, count_from, count_to):
            divisor = divisor * k.maximum(k.minimum(first + taps, high) - k.maximum(first, low), 1).astype(total_type)
        return 1.0 / divisor

    def write_pixel(image: Value, position: list[Value], row: Value, spans: list[tuple[Value, Value]]) -> None:
        with k.loop(0, channels, vectors * lanes) as c:
            counts = [lanes_left(channels - c if ragged else None, j * lanes) for j in range(vectors)]
            totals = [k.variable(k.constant(0, total_type, lanes)) for _ in counts]
            with ExitStack() as loops:
                source = [
                    loops.enter_context(k.loop(start, k.minimum(stop, windows)))
                    for (start, stop), windows in zip(spans, window.out_size)
                ]
                for j, (total, count) in enumerate(zip(totals, counts)):
                    index = (image, *source, c + j * lanes)
                    value = dy.vector(*index, count=count).astype(total_type)
                    if winner_type is None:
                        total.value = k.fma(value, share_of_mean(source), total.value)
                    else:
                        number = k.index(dot(position, steps)).astype(winner_type)
                        has_won = winners.vector(*index, count=count).equals(number)
                        total.value = k.select(has_won, total.value + value, total.value)
            for j, (total, count) in enumerate(zip(totals, counts)):
                out.write(row, c + j * lanes, total.value.astype(dtype), count)

    with runs(k, *share(k, k.task, each, product(grid)), grid) as ((image, *position), first_row, length):
        *outer_spans, last_span = (windows_over(axis, place) for axis, place in enumerate(position))
        start, stop = map(k.variable, last_span)
        with k.loop(length) as step:
            place = position[-1] + step
            # Along a line, each end of the span moves on by at most one window, which takes no division.
            padded = place + window.padding[-1]
            start.value += (start.value * window.strides[-1] + reaches[-1] < padded).astype(place.dtype)
            stop.value += (stop.value * window.strides[-1] <= padded).astype(place.dtype)
            write_pixel(image, [*position[:-1], place], first_row + step, [*outer_spans, (start.value, stop.value)])
