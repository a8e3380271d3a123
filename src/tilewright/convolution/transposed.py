"""Transposed convolution, as one plain convolution for each phase of the stride. No inserted zero is multiplied."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.geometry import Problem, Window
from tilewright.runtime.array import dense_strides


class _Phase(NamedTuple):
    """On one axis, the outputs `first`, `first + stride`, ... use the same `taps`, given in the order of the input."""

    first: int
    outputs: int
    taps: range
    dilation: int
    padding: int


def phases(problem: Problem, operands: Operands) -> Iterator[tuple[Problem, Operands]]:
    """Split a problem whose window means: input i adds to the outputs i * stride - padding + tap * dilation."""
    window, rows = problem.window, dense_strides(operands.out.shape[:-1])
    axes = zip(window.out_size, window.taps, window.strides, window.dilations, window.padding)
    ones, steps = (1,) * window.rank, (rows[0], *(row * stride for row, stride in zip(rows[1:], window.strides)))
    for phase in product(*(_axis_phases(*axis) for axis in axes)):
        first, outputs, taps, dilations, padding = zip(*phase)
        weights = operands.weights
        for axis, chosen in enumerate(taps, 1):
            weights = weights.sliced(axis, chosen.start, chosen.stop, chosen.step)
        counts = tuple(map(len, taps))
        reach = zip(outputs, counts, dilations, padding, window.size)
        end_padding = tuple(n + (count - 1) * dilation - before - size for n, count, dilation, before, size in reach)
        plain = Window(window.size, counts, ones, dilations, padding, end_padding, outputs)
        first_row = sum(place * row for place, row in zip(first, rows[1:]))
        yield (
            replace(problem, window=plain, interleaved=window.strides != ones),
            operands._replace(weights=weights, first_row=first_row, row_steps=steps),
        )


def _axis_phases(outputs: int, taps: int, stride: int, dilation: int, padding: int) -> Iterator[_Phase]:
    step = stride // math.gcd(stride, dilation)
    last_taps = {tap * dilation % stride: tap for tap in range(max(0, taps - step), taps)}
    for first in range(min(stride, outputs)):
        last = last_taps.get((first + padding) % stride, -1)
        before = (last * dilation - first - padding) // stride
        yield _Phase(
            first, len(range(first, outputs, stride)), range(last, -1, -step), dilation * step // stride, before
        )
