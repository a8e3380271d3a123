"""Transposed convolution, as one plain convolution for each phase of the stride. No inserted zero is multiplied."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.geometry import Window, slide
from tilewright.convolution.planar import OnPlanes
from tilewright.convolution.pointwise import Pointwise
from tilewright.convolution.problem import Problem
from tilewright.convolution.selector import Build, Candidate, Choice
from tilewright.jit import INT64, Target
from tilewright.routines.elementwise import apply, as_rows, copy, reshaped
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.folding import fold
from tilewright.routines.matmul import multiply
from tilewright.runtime.array import Array, Shape, channels_last, dense_strides
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import always_equal, maximum

# A 4×4 kernel with stride 1 has this overlap.
_MOST_OVERLAP = 16
# To start a kernel call, which shows where the phases are many or tiny.
_CALL_CYCLES = 300
# Measured on Zen 5, on 2 million weights.
_GATHERED_WEIGHT_CYCLES = 2.5


class _Phase(NamedTuple):
    """On one axis, the outputs `first`, `first + stride`, ... use the same `taps`, given in the order of the input."""

    first: int
    outputs: int
    taps: range
    dilation: int
    padding: int


def phases(problem: Problem, operands: Operands) -> Iterator[tuple[Problem, Operands]]:
    """Split a problem whose window means: input i adds to the outputs i * stride - padding + tap * dilation."""
    window = problem.window
    rows = dense_strides(operands.out.shape[:-1])
    axes = zip(window.out_size, window.taps, window.strides, window.dilations, window.padding)
    ones = (1,) * window.rank
    steps = (rows[0], *(row * stride for row, stride in zip(rows[1:], window.strides)))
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
        count = ceil_div(outputs - first, stride)
        yield _Phase(first, count, range(last, -1, -step), dilation * step // stride, before)


def has_separate_blocks(problem: Problem) -> bool:
    """Whether each input pixel makes a block of the output by itself, so that one product can make all the phases."""
    window = problem.window
    is_tiled = window.taps == window.strides and {*window.dilations} == {1}
    is_padded = any(window.padding + window.end_padding)
    is_whole = window.out_size == tuple(size * taps for size, taps in zip(window.size, window.taps))
    return is_tiled and is_whole and not is_padded and problem.groups == 1 and problem.depth > 0


def can_be_one_product(problem: Problem, weights: Array) -> bool:
    """Whether one product may make each input pixel's block of the output, in place of the phases."""
    window = problem.window
    # The blocks exist whole, so their overlap multiplies the memory that the result takes.
    has_little_overlap = math.prod(window.taps) <= _MOST_OVERLAP * math.prod(window.strides)
    may_gain = not weights.is_constant or any(stride > 1 for stride in window.strides)
    is_foldable = may_gain and has_little_overlap and all(before >= 0 for before in window.padding)
    return has_separate_blocks(problem) or (is_foldable and problem.groups == 1 and problem.depth > 0)


def block_candidates(problem: Problem, target: Target, phase_choices: Sequence[Choice], out: Array) -> list[Candidate]:
    """The ways to run a problem that `can_be_one_product`, at its typical sizes. A quantised one has each format."""
    is_separate = has_separate_blocks(problem)
    problem = problem.typical()
    forms: list[tuple[str, str, Build, Problem]] = [
        (phase_choices[0].name, "by phases", partial(ByPhases, choices=phase_choices), problem)
    ]
    at_once = OneProduct if is_separate else FoldedProduct
    for number_format in problem.offered_formats if problem.quantisation else [None]:
        forms.append(("pointwise", "all phases at once", at_once, replace(problem, chosen_format=number_format)))
    if is_separate and out.is_dense():
        forms.append(("pointwise", "by lines", ByLines, problem))
    listed = []
    for name, form, build, variant in forms:
        with suppress(NotApplicable):
            algorithm = build(variant, target)
            listed.append(Candidate(name, form, build, algorithm, algorithm.cycles()))
    return listed


class ByPhases(Algorithm):
    """A transposed convolution as its phases in turn, each by the algorithm that was chosen for it."""

    takes_integers = True

    def __init__(self, problem: Problem, target: Target, choices: Sequence[Choice]) -> None:
        super().__init__(problem, target)
        self.choices = choices

    def cost(self) -> Cost:
        """Each phase's estimate already counts its memory traffic."""
        return Cost(self.target, sum(choice.algorithm.cost().cycles + _CALL_CYCLES for choice in self.choices), 0, 0)

    def preparing_cycles(self) -> float:
        """A phase's taps lie between those of the others, so its weights are packed one by one.

        With no stride they are only reversed, which slows no packing into panels.
        """
        problem = self.problem
        if problem.has_constant_weights:
            return 0
        is_gathered = len(self.choices) > 1 or isinstance(self.choices[0].algorithm, OnPlanes)
        gathering = problem.depth * problem.out_channels * _GATHERED_WEIGHT_CYCLES if is_gathered else 0
        return gathering + sum(choice.algorithm.preparing_cycles() + _CALL_CYCLES for choice in self.choices)

    def lower(self, planner: Planner, operands: Operands) -> None:
        for (phase, own), choice in zip(phases(self.problem, operands), self.choices, strict=True):
            choice.lower(planner, replace(phase, sparsity=choice.algorithm.problem.sparsity), own)


class ByLines(Algorithm):
    """Separate blocks, with one product for each of their lines. The output must have no gaps between its pixels.

    The pixels of a block's line then lie end to end, so they are one pixel with more channels, which fill more lanes.
    """

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        window = problem.window
        self._pixels = window.taps[-1]
        # Shorter lines leave most lanes of the epilogue idle: with two numbers, `OneProduct` was 1.6 times as fast.
        if self._pixels == 1 or 2 * self._pixels * problem.out_channels < target.lanes(problem.dtype):
            raise NotApplicable("a line of a block must have several pixels, which fill half a vector")
        taps = (*window.taps[:-1], 1)
        lines = replace(window, taps=taps, strides=taps, out_size=(*window.out_size[:-1], window.size[-1]))
        self._lines = replace(problem, window=lines, out_channels=self._pixels * problem.out_channels, sparsity=None)

    def cost(self) -> Cost:
        window = self._lines.window
        line = replace(self._lines, window=slide(window.size, (1,) * window.rank))
        cycles = Pointwise(line, self.target).cost().cycles + _CALL_CYCLES
        return Cost(self.target, math.prod(window.taps) * cycles, 0, 0)

    def preparing_cycles(self) -> float:
        problem = self.problem
        return 0 if problem.has_constant_weights else problem.depth * problem.out_channels * _GATHERED_WEIGHT_CYCLES

    def lower(self, planner: Planner, operands: Operands) -> None:
        lines = self._lines
        out = operands.out
        shape = (out.shape[0], *lines.window.out_size, lines.out_channels)
        formula, others = operands.epilogue
        joined = operands._replace(
            weights=self._joined_weights(planner, operands.weights),
            out=out.view(shape),
            epilogue=Epilogue(formula, tuple(self._joined(planner, x.broadcast(out.shape), shape) for x in others)),
            bias=None,
        )
        for phase, own in phases(lines, joined):
            Pointwise(phase, self.target).lower(planner, own)

    def _joined_weights(self, planner: Planner, weights: Array) -> Array:
        """The weights, with the last axis of the taps moved among the output channels."""
        rank = self.problem.window.rank
        columns = weights.transposed((*range(rank), rank + 1, rank, rank + 2))
        dense = planner.prepare(weights, "by lines", columns.shape, lambda planner, out: copy(planner, columns, out))
        return dense.view((1, *self._lines.window.taps, self.problem.channels, self._lines.out_channels))

    def _joined(self, planner: Planner, operand: Array, shape: Shape) -> Array:
        """An operand of the epilogue, for an output of `shape`. A bias is repeated for each pixel of a line."""
        if view := operand.reshaped(shape):
            return view
        for axis in range(operand.rank - 2):
            if operand.strides[axis] == 0:
                operand = operand.sliced(axis, 0, 1)
        if operand.strides[-2] == 0:
            operand = operand.sliced(operand.rank - 2, 0, self._pixels)
        dense = planner.empty(operand.shape, operand.dtype)
        copy(planner, operand, dense)
        return dense.view((*operand.shape[:-2], operand.shape[-2] // self._pixels, shape[-1]))


class OneProduct(Algorithm):
    """One product makes each input pixel's block of the output. A copy puts the blocks in place, before the epilogue.

    It wins where a phase has so few channels that most lanes would be idle.
    """

    takes_integers = True

    def product_cost(self) -> Cost:
        problem = self.problem
        window = problem.window
        columns = math.prod(window.taps) * problem.out_channels
        pixels = slide(window.size, (1,) * window.rank)
        return Pointwise(replace(problem, out_channels=columns, window=pixels, sparsity=None), self.target).cost()

    def cost(self) -> Cost:
        problem = self.problem
        target = self.target
        window = problem.window
        timings = target.timings
        multiplying = self.product_cost()
        sums_type = problem.number_format.result_type
        sums_bytes = problem.pixels * problem.out_channels * sums_type.itemsize
        vectors = ceil_div(window.taps[-1] * problem.out_channels, target.lanes(sums_type))
        runs = problem.pixels // window.taps[-1]
        moving = runs * (timings.gather_run_cycles + 2 * vectors * timings.gather_vector_cycles)
        return multiplying._replace(
            arithmetic_cycles=multiplying.arithmetic_cycles + moving,
            data_bytes=multiplying.data_bytes + 4 * sums_bytes,
        )

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        x, weights, out, epilogue, *_ = operands
        window = problem.window
        rank = problem.window.rank
        pixels = math.prod(x.shape[:-1])
        block = (*window.taps, problem.out_channels)
        columns = weights.transposed((0, rank + 1, *range(1, rank + 1), rank + 2))
        blocks = planner.empty((*x.shape[:-1], math.prod(block)), problem.number_format.result_type)
        factors = reshaped(planner, columns, (1, problem.channels, blocks.shape[-1]))
        rows = as_rows(planner, x, (1, pixels, problem.channels))
        multiply(planner, rows, factors, blocks, Epilogue(), problem.number_format, operands.zero_point)
        order = [0, *(axis for first in range(1, rank + 1) for axis in (first, first + rank)), 2 * rank + 1]
        interleaved = blocks.view((*x.shape[:-1], *block)).transposed(order)
        sums = out if out.dtype == blocks.dtype else planner.empty(out.shape, blocks.dtype)
        _copy_lines(planner, interleaved, sums.view(interleaved.shape))
        if epilogue.formula.terms:
            apply(planner, epilogue.formula, [sums, *epilogue.operands], out)


def _copy_lines(planner: Planner, blocks: Array, out: Array) -> None:
    """Copy blocks[..., tap, channel]. A line of just two numbers, as in a mask's last layer, moves as one element."""
    is_pair = blocks.shape[-2:] == (2, 1) and blocks.dtype.itemsize * 2 == INT64.itemsize
    if is_pair and out.is_dense() and always_equal(out.offset % 2, 0):
        blocks, out = (
            Array(x.buffer, INT64, x.shape[:-2], tuple(stride // 2 for stride in x.strides[:-2]), x.offset // 2)
            for x in (blocks, out)
        )
    copy(planner, blocks, out)


class FoldedProduct(OneProduct):
    """`OneProduct` for blocks that overlap or are cropped, which are added up on planes.

    Its product reads IOX weights as they lie, so it also wins where they are given in each call and outweigh the maps.
    """

    takes_integers = False

    def cost(self) -> Cost:
        problem = self.problem
        window = problem.window
        timings = self.target.timings
        lines = math.prod(window.size[:-1])
        vectors = ceil_div(window.size[-1], self.target.lanes(problem.dtype))
        line_cycles = (1 + vectors) * timings.planar_sum_cycles
        planes = problem.batch * problem.out_channels * math.prod(window.taps)
        folding = planes * (timings.planar_line_cycles + lines * line_cycles)
        # The blocks are turned into planes. The sums are sorted by phase, turned into pixels and finished.
        moved_bytes = planes * math.prod(window.size) * problem.dtype.itemsize + 3 * problem.output_bytes
        multiplying = self.product_cost()
        cycles = multiplying.arithmetic_cycles + folding + moved_bytes * timings.reorder_cycles_per_byte
        return multiplying._replace(arithmetic_cycles=cycles + 4 * _CALL_CYCLES)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        x, weights, out, epilogue, *_ = operands
        window = problem.window
        rank = window.rank
        pixels = math.prod(window.size)
        columns = problem.out_channels * math.prod(window.taps)
        factors = reshaped(
            planner, weights.transposed((0, rank + 1, rank + 2, *range(1, rank + 1))), (1, problem.channels, columns)
        )
        blocks = planner.empty((problem.batch, pixels, columns), x.dtype)
        multiply(
            planner, as_rows(planner, x, (1, problem.batch * pixels, problem.channels)), factors, blocks, Epilogue()
        )
        axes = zip(window.size, window.strides, window.taps, window.dilations, window.padding, window.out_size)
        size = tuple(
            maximum((n - 1) * stride + (taps - 1) * dilation + 1, before + kept)
            for n, stride, taps, dilation, before, kept in axes
        )
        sums = fold(
            planner, blocks.transposed((0, 2, 1)), window.size, window.taps, window.strides, window.dilations, size
        )
        for axis, (before, kept) in enumerate(zip(window.padding, window.out_size), 2):
            sums = sums.sliced(axis, before, before + kept)
        apply(planner, epilogue.formula, [sums.transposed(channels_last(rank + 2)), *epilogue.operands], out)
