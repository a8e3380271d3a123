"""Transposed convolution, as one plain convolution for each phase of the stride. No inserted zero is multiplied."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.geometry import Problem, Window
from tilewright.jit import Target
from tilewright.routines.elementwise import apply, as_rows, copy, reshaped
from tilewright.routines.matmul import multiply
from tilewright.routines.tail import Tail
from tilewright.runtime.array import dense_strides
from tilewright.runtime.planner import Planner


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


def is_thin(problem: Problem, target: Target) -> bool:
    """Whether each input pixel makes a block of its own, in so few channels that a phase leaves most lanes idle."""
    window = problem.window
    is_tiled = (
        window.taps == window.strides and {*window.dilations} == {1} and not any(window.padding + window.end_padding)
    )
    is_whole = window.out_size == tuple(size * taps for size, taps in zip(window.size, window.taps))
    return is_tiled and is_whole and problem.groups == 1 and 2 * problem.out_channels <= target.lanes(problem.dtype)


def run_thin(planner: Planner, problem: Problem, operands: Operands) -> None:
    """One product makes all the phases side by side. A copy then deals them out, and the tail follows."""
    (x, weights, out, tail, *_), window, rank = operands, problem.window, problem.window.rank
    pixels, block = math.prod(x.shape[:-1]), (*window.taps, problem.out_channels)
    columns = weights.transposed((0, rank + 1, *range(1, rank + 1), rank + 2))
    blocks = planner.empty((*x.shape[:-1], math.prod(block)), x.dtype)
    factors = reshaped(planner, columns, (1, problem.channels, blocks.shape[-1]))
    multiply(planner, as_rows(planner, x, (1, pixels, problem.channels)), factors, blocks, Tail())
    order = [0, *(axis for first in range(1, rank + 1) for axis in (first, first + rank)), 2 * rank + 1]
    dealt = blocks.view((*x.shape[:-1], *block)).transposed(order)
    copy(planner, dealt, out.view(dealt.shape))
    if tail != Tail():
        apply(planner, tail.formula, [out, *tail.operands], out)


def _axis_phases(outputs: int, taps: int, stride: int, dilation: int, padding: int) -> Iterator[_Phase]:
    step = stride // math.gcd(stride, dilation)
    last_taps = {tap * dilation % stride: tap for tap in range(max(0, taps - step), taps)}
    for first in range(min(stride, outputs)):
        last = last_taps.get((first + padding) % stride, -1)
        before = (last * dilation - first - padding) // stride
        yield _Phase(
            first, len(range(first, outputs, stride)), range(last, -1, -step), dilation * step // stride, before
        )
