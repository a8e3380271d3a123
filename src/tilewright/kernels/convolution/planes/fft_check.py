"""How the FFT on planes finds the outputs that its rounding would harm, and replaces their sums.

The tests are those of `convolution/fft_check.py`. Here each lane is a pixel, so all of them work on whole vectors.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.kernels.convolution.fft_check import least_safe_terms, peak_of
from tilewright.kernels.convolution.planes.blocks import Block, Terms
from tilewright.kernels.convolution.planes.spectra import BlockTransform
from tilewright.kernels.convolution.transform_check import LayerMargin, magnitude
from tilewright.kernels.loops import dot, pieces

# A sampled term costs as much as three terms of a direct sum, so only this share of them is sampled, and a few more.
_TERMS_FOR_EACH_SAMPLE = 16
_LEAST_SAMPLES = 4
# Finding the windows of zeros costs about as much as this many terms of a direct sum, for each vector of the block.
_COUNTING_COST = 16
# Eight sums hide the latency of two FMA units.
_DIRECT_VECTORS = 8

_POINT, _CORNER, _COUNT, DOUBT_COLUMNS = range(4)


class Results(NamedTuple):
    """One filter's `sums[point, 0, lane]` over one block, whose input is `padded`."""

    block: Block
    filter_number: Value
    padded: View
    sums: View

    @contextmanager
    def vectors(self, transform: BlockTransform) -> Iterator[tuple[list[Value], Value]]:
        """Loop over the vectors that hold outputs, giving each one's place in the block and its point."""
        k = self.sums.k
        lanes = k.target.lanes(self.sums.dtype)
        slices, rows, columns = self.block.counts
        with k.loop(slices) as depth, k.loop(rows) as row, k.loop(pieces(columns, lanes)) as vector:
            yield [depth, row, vector * lanes], transform.point(depth, row, vector)


class BlockCheck:
    """A record: what judges the blocks of one task, and redoes their outputs.

    A sample of terms goes through them `sample_step` at a time, which has no divisor in common with their number. The
    scratch lists a block's `doubtful` vectors, and `occupied` is laid out as one plane of its input.
    """

    def __init__(
        self, k: Builder, dtype: np.dtype, terms: Terms, transform: BlockTransform, halo: Sequence[Value]
    ) -> None:
        self.margin = k.record("margin", LayerMargin, dtype)
        self._sample_step = k.size("sample_step")
        self._doubtful = k.scratch("doubtful", INT64, 2)
        self._occupied = k.scratch("occupied", dtype, 1)

        self._k = k
        self._lanes = k.target.lanes(dtype)
        self._terms = terms
        self._transform = transform
        self._halo = halo

    def least_terms(self, mean_square: Value, planes: Value, results: View) -> Value:
        """The terms that an output needs to be safe from the error of a pair's `results`."""
        peak = self._k.largest_lane(peak_of(results, self._transform.points))
        return least_safe_terms(self.margin, mean_square.splat(self._lanes), planes, peak.splat(self._lanes))

    def repair(self, results: Results, least_terms: Value) -> None:
        """Replace the sums that cannot be trusted."""
        k = self._k
        doubts = k.variable(self._list_doubts(results, least_terms))
        # Where an input or a weight is not finite, only direct sums can tell which outputs it reaches.
        with k.when((doubts.value > 0) & k.all(least_terms < np.inf)):
            doubts.value = self._settle_doubts(results, least_terms, doubts.value)
        self._sum_directly(results, doubts.value)

    def _list_doubts(self, results: Results, least_terms: Value) -> Value:
        """List the vectors that hold an output which is not far larger than the error, and give their number."""
        k = self._k
        block = results.block
        channel = block.group * self._terms.filters + results.filter_number
        bias = self.margin.bias(channel, k.index(1)).lane(0)
        doubts = k.variable(0)
        with results.vectors(self._transform) as (place, point):
            totals = results.sums.vector(point, 0, 0)
            count = block.counts[-1] - place[-1]
            is_output = k.first_lanes(count, self._lanes)
            self.margin.note_outputs(k.select(is_output, totals + bias, 0.0))
            with k.when(k.any(is_output & ~(magnitude(totals) > least_terms))):
                self._list(doubts.value, point, dot(place, results.padded.strides[1:]), count)
                doubts.value += 1
        return doubts.value

    def _list(self, number: Value, *doubt: Index) -> None:
        for column, value in enumerate(doubt):
            self._doubtful.store(number, column, value=value)

    def _settle_doubts(self, results: Results, least_terms: Value, doubts: Value) -> Value:
        """Clear the outputs whose windows hold only zeros, and keep those with large terms. List and count the rest."""
        k = self._k
        is_counted = doubts * self._terms.count > _COUNTING_COST * self._transform.points
        with k.when(is_counted):
            self._find_occupied_windows(results.padded)
        failures = k.variable(0)
        with k.loop(doubts) as number:
            point, corner, count = (self._doubtful.load(number, column) for column in range(DOUBT_COLUMNS))
            is_empty = is_counted & self._occupied.vector(corner).equals(0)
            totals = k.select(is_empty, 0.0, results.sums.vector(point, 0, 0))
            results.sums.store(point, 0, 0, value=totals)
            is_right = is_empty | (magnitude(totals) > least_terms) | ~k.first_lanes(count, self._lanes)
            with k.when(~self._has_large_terms(results, corner, is_right, least_terms)):
                self._list(failures.value, point, corner, count)
                failures.value += 1
        return failures.value

    def _has_large_terms(self, results: Results, corner: Value, is_right: Value, least_terms: Value) -> Value:
        """Whether a sample of the terms is enough, in each lane that is not known to be right."""
        k = self._k
        terms = self._terms
        start = terms.filter(results.block.group, results.filter_number)
        inputs = results.padded.as_line(least_terms.dtype).shifted(corner)
        total = k.variable(k.zeros(least_terms.dtype))
        samples = k.variable(k.minimum(terms.count // _TERMS_FOR_EACH_SAMPLE + _LEAST_SAMPLES, terms.count))
        # A filter's largest weights are usually in its middle.
        term = k.variable(terms.count // 2)
        with k.repeat() as leave_if:
            leave_if(k.all(is_right | (total.value > least_terms)) | samples.value.equals(0))
            total.value += magnitude(inputs.vector(terms.input_offset(term.value)) * terms.weight(start, term.value))
            samples.value -= 1
            following = term.value + self._sample_step
            term.value = k.select(following < terms.count, following, following - terms.count)
        return k.all(is_right | (total.value > least_terms))

    def _find_occupied_windows(self, padded: View) -> None:
        """Make `occupied[corner]` 0 where the box that holds a window has only zeros, and else positive."""
        k = self._k
        occupied = self._occupied
        size = padded.strides[0]
        inputs = padded.restrided((padded.shape[0], size), (size, 1))
        with k.loop(0, size, self._lanes) as place:
            found = k.variable(k.zeros(padded.dtype))
            with k.loop(padded.shape[0]) as plane:
                found.value = k.select(inputs.vector(plane, place).equals(0), found.value, 1.0)
            occupied.store(place, value=found.value)

        # On each axis in turn, each pass doubles the length that an element stands for.
        for halo, stride in zip(self._halo, padded.strides[1:]):
            covered = k.variable(1)
            with k.repeat() as leave_if:
                step = k.minimum(covered.value, halo + 1 - covered.value)
                leave_if(step.equals(0))
                shift = step * stride
                with k.loop(0, size - shift, self._lanes) as place:
                    occupied.store(place, value=k.maximum(occupied.vector(place), occupied.vector(place + shift)))
                covered.value += step

    def _sum_directly(self, results: Results, count: Value) -> None:
        """Redo the first `count` of the doubtful vectors, a register tile at a time."""
        k = self._k
        start = self._terms.filter(results.block.group, results.filter_number)
        inputs = results.padded.as_line(results.sums.dtype)
        with k.loop(0, count, _DIRECT_VECTORS) as first:
            doubts = [self._doubtful[k.minimum(first + i, count - 1)] for i in range(_DIRECT_VECTORS)]
            sums = self._terms.sum([start], [inputs.shifted(doubt.load(_CORNER)) for doubt in doubts])
            with k.loop(k.minimum(count - first, _DIRECT_VECTORS)) as i:
                results.sums.store(self._doubtful.load(first + i, _POINT), 0, 0, value=sums.vector(0, i, 0))
