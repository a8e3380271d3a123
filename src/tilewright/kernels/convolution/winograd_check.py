"""How Winograd finds the outputs of a patch that its rounding would harm, and replaces their sums.

The verdict depends on the input alone, so tasks that share a patch agree on it. The rare paths are subroutines, which
all schemes with the same number of outputs share.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from operator import add, and_
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT64, INT64, Builder, Effort, Index, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.convolution.transform_check import (
    LEAST_MEAN,
    SQUARED_NORM,
    WINDOW_TOLERANCE,
    DirectSums,
    LayerMargin,
    add_mean_terms,
    least_square,
    magnitude,
)
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import Sliding

# The largest error that was seen, over the patch's size, the scheme's noise gain and the root of a sum's length: with
# all of that size in one pixel of one channel, and with it spread evenly. The transforms round like 8 more terms.
_ERROR_BESIDE_AN_OUTLIER = 2.5e-7
_ERROR_ON_EVEN_DATA = 8e-8
_TERMS_OF_THE_TRANSFORMS = 8
# So many sums hide the latency of two FMA units.
_SUMS_IN_FLIGHT = 8


class Patch(NamedTuple):
    """Where a patch lies in the output."""

    group: Value
    image: Value
    layer: Value
    top: Value
    left: Value


class Verdict(NamedTuple):
    replaced: Value
    """A bit for each output whose sum is replaced."""
    is_redone: Value
    """1 if those are summed directly, or 0 if their windows hold only zeros."""
    needed_bits: Value
    """The bits of a float64: how large an output of the layer must be, to make the error of the others harmless."""


class PatchSize:
    """The running sums by which one patch is judged, as its channels are transformed.

    Every window holds one of a few pixels, the probes, whose terms are therefore a lower bound on the window's own.
    """

    def __init__(self, k: Builder, scheme: Scheme, sizes: View) -> None:
        self._k = k
        self._sizes = sizes
        self.squares = k.variable(k.zeros(sizes.dtype))
        """The sum of x² times the weights' squared norm."""
        places = product(*map(_probes, scheme.outputs, scheme.taps))
        self.probe_terms = {place: k.variable(k.zeros(sizes.dtype)) for place in places}

    def add(self, square: list[list[Value]], channel: Value, count: Value | None, has_every_tap: Value) -> None:
        """Count one vector of channels. Probes count only in the phase of a stride that `has_every_tap`."""
        k = self._k
        squared_norms = self._sizes.vector(SQUARED_NORM, channel, count=count)
        # Two chains of additions, so that their latency hides behind the transform.
        chains = [squared_norms.like(least_square(squared_norms.dtype))] * 2
        for pixels in zip(*square):
            for row, pixel in enumerate(pixels):
                chains[row % 2] = k.fma(pixel, pixel, chains[row % 2])
        self.squares.value = k.fma(chains[0] + chains[1], squared_norms, self.squares.value)

        least_means = k.select(has_every_tap, self._sizes.vector(LEAST_MEAN, channel, count=count), 0.0)
        for (row, column), terms in self.probe_terms.items():
            terms.value = k.fma(magnitude(square[row][column]), least_means, terms.value)


def _probes(outputs: int, taps: int) -> list[int]:
    """Places on one axis of a patch, such that each window holds one. The nth serves the outputs from n * taps on."""
    return [min(first + taps - 1, outputs - 1) if first else taps - 1 for first in range(0, outputs, taps)]


def _is_zero(points: View, width: int, depth: Value) -> Value:
    """Whether a transformed patch holds only zeros. Its products are then exact."""
    k = points.k
    lanes = points.k.target.lanes(points.dtype)
    magnitudes = k.variable(k.zeros(points.dtype))
    with k.loop(0, depth, lanes) as first, k.loop(points.shape[0]) as down:
        row = [points.vector(down, across, first, count=depth - first) for across in range(width)]
        magnitudes.value += reduce(add, map(magnitude, row))
    return k.all(magnitudes.value.equals(0))


class PatchCheck:
    """A record: what judges the patches of one task, and redoes them. `sizes` is as `measure_weights` fills it."""

    def __init__(self, k: Builder, dtype: np.dtype, scheme: Scheme, vectors: int, window: Sliding) -> None:
        self._width = vectors * k.target.lanes(dtype)
        self._direct = k.record("direct", DirectSums, dtype, 3, self._width)
        self._sizes = k.tensor("sizes", dtype, 3)
        self.margin = k.record("margin", LayerMargin, dtype)
        phase_depth = window.taps[0] * self._direct.windows.channels

        self._k = k
        self._scheme = scheme
        self._window = window
        self._outputs = math.prod(scheme.outputs)
        self._tile = RegisterTile(min(self._outputs, math.ceil(_SUMS_IN_FLIGHT / vectors)), vectors)
        self._replacements = k.local(dtype, self._outputs + self._tile.rows, self._width)
        # The phases of a stride lengthen the sums, but each of them meets only its share of the weights.
        terms = (phase_depth + _TERMS_OF_THE_TRANSFORMS).astype(dtype)
        self._gain = k.intrinsic("sqrt", terms) * scheme.noise_gain()

    def start(self, group: Value) -> PatchSize:
        return PatchSize(self._k, self._scheme, self._sizes[group])

    def judge(self, size: PatchSize, patch: Patch, points: View, depth: Value) -> Verdict:
        """The probes pass nearly every patch. The others have the terms of each window added up.

        `points[down, across, :depth]` is the transformed patch.
        """
        k = self._k
        scheme = self._scheme
        mean_square = k.sum_of_lanes(size.squares.value) * (1 / scheme.points) + least_square(self._sizes.dtype)
        amplified_size = k.intrinsic("sqrt", mean_square) * self._gain
        least_terms = amplified_size * (_ERROR_BESIDE_AN_OUTLIER / WINDOW_TOLERANCE)

        first_outputs = product(*(range(0, outputs, taps) for outputs, taps in zip(scheme.outputs, scheme.taps)))
        passes = [
            (k.sum_of_lanes(terms.value) > least_terms) | ~self._exists(self._pixel(patch, *first))
            for first, terms in zip(first_outputs, size.probe_terms.values())
        ]
        replaced = k.variable(0)
        is_redone = k.variable(0)
        keeps_a_sum = k.variable(1)
        with k.when(~reduce(and_, passes)):
            keeps_a_sum.value = 0
            is_exact = _is_zero(points, scheme.patch[1], depth) & (least_terms < np.inf)
            with k.when(~is_exact):
                replaced.value, is_redone.value, keeps_a_sum.value = self._judge_each_window(patch, least_terms)
        error = k.select(keeps_a_sum.value > 0, amplified_size * _ERROR_ON_EVEN_DATA, 0.0)
        needed = self.margin.note_error(error)
        return Verdict(replaced.value, is_redone.value, needed.astype(FLOAT64).reinterpret(INT64))

    def _judge_each_window(self, patch: Patch, least_terms: Value) -> tuple[Value, Value, Value]:
        """The verdict's `replaced` and `is_redone`, and 1 if any output keeps the transform's sum."""
        k = self._k
        replaced, is_redone, keeps_a_sum = (k.variable(0) for _ in range(3))
        with k.subroutine(Effort.LIGHT), k.loop(self._outputs) as number, k.when(is_redone.value.equals(0)):
            pixel = self._numbered_pixel(patch, number)
            with k.when(self._exists(pixel)):
                terms = self._terms(pixel, patch.group, least_terms)
                with k.when(terms.equals(0)):
                    replaced.value |= k.index(1) << number
                with k.when(terms > least_terms):
                    keeps_a_sum.value = 1
                with k.when(~terms.equals(0) & ~(terms > least_terms)):
                    replaced.value = (1 << self._outputs) - 1
                    is_redone.value = 1
                    keeps_a_sum.value = 0
        return replaced.value, is_redone.value, keeps_a_sum.value

    def repair(self, totals: View, verdict: Verdict, patch: Patch, channel: Value) -> None:
        """Carry out the verdict on one vector of a patch's sums, totals[output, lane].

        `channel` counts within the group, in order.
        """
        k = self._k
        with k.when(verdict.replaced > 0), k.subroutine(Effort.LIGHT):
            column = channel % self._width
            with k.when(column.equals(0)):
                self._sum_directly(patch, channel // self._width, verdict.is_redone > 0)
            with k.loop(self._outputs) as number, k.when(((verdict.replaced >> number) & 1) > 0):
                totals.store(number, 0, value=self._replacements.vector(number, column))

    def note_outputs(self, totals: View, bias: Value, verdict: Verdict, patch: Patch) -> None:
        """Count one vector of a patch's outputs. The first is nearly always large enough to spare the others."""
        k = self._k
        first = totals.vector(0, 0) + bias
        self.margin.note_outputs(first)
        needed = verdict.needed_bits.reinterpret(FLOAT64).astype(bias.dtype)
        with (
            k.when(~k.any(magnitude(first) >= needed)),
            k.loop(self._outputs) as number,
            k.when(self._exists(self._numbered_pixel(patch, number))),
        ):
            self.margin.note_outputs(totals.vector(number, 0) + bias)

    def _sum_directly(self, patch: Patch, panel: Value, is_redone: Value) -> None:
        """Fill the replacements for one panel: with direct sums, or else with zeros."""
        k = self._k
        tile = self._tile
        direct = self._direct
        with k.loop(0, self._outputs, tile.rows) as first:
            sums = Sums(k, OperandTypes.plain(self._sizes.dtype), tile)
            with k.when(is_redone):
                weights = direct.panel(patch.group, panel)
                direct.add_windows(sums, lambda row: self._numbered_pixel(patch, first + row), patch.group, weights)
            for row, vectors in enumerate(sums.values()):
                for number, vector in enumerate(vectors):
                    self._replacements.store(first + row, number * sums.lanes, value=vector)

    def _terms(self, pixel: Sequence[Value], group: Value, least_terms: Value) -> Value:
        """The terms of one window, or a part of them that is more than `least_terms`."""
        k = self._k
        direct = self._direct
        add_tap = partial(add_mean_terms, self._sizes[group])
        terms = direct.terms(pixel, group, direct.windows.taps, add_tap, lambda part: k.any(part > least_terms))
        return k.sum_of_lanes(terms)

    def _pixel(self, patch: Patch, down: Index, across: Index) -> list[Value]:
        _, row_step, column_step = self._window.dilations
        return [patch.image, patch.layer, patch.top + down * row_step, patch.left + across * column_step]

    def _numbered_pixel(self, patch: Patch, number: Value) -> list[Value]:
        return self._pixel(patch, *self._k.unravel(number, self._scheme.outputs))

    def _exists(self, pixel: Sequence[Value]) -> Value:
        _, height, width = self._window.out_size
        return (pixel[-2] < height) & (pixel[-1] < width)
