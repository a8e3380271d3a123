"""The form of `fft` that lays pixels along the vector."""

import math
from itertools import count, product
from typing import Any

from tilewright.convolution.algorithm import Cost, NotApplicable, Operands
from tilewright.convolution.fft import MOST_SCRATCH_BYTES, MOST_SPECTRUM_BYTES, transform_record
from tilewright.convolution.planes.blocks import InBlocks
from tilewright.convolution.problem import Problem
from tilewright.convolution.transform_check import check_layer, margin_record
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.fft_butterflies import radices
from tilewright.kernels.convolution.planes.blocks import BlockOptions
from tilewright.kernels.convolution.planes.fft import fft_on_planes, spectra_on_planes
from tilewright.kernels.convolution.planes.fft_check import DOUBT_COLUMNS
from tilewright.kernels.convolution.planes.spectra import POINTS_AT_ONCE, lane_twiddles
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

# Direct sums are always faster on fewer taps than this, so no time goes on choosing a block for them.
_LEAST_TAPS = 16
# With at least this many taps, and at most this many channels x filters, this form was 0.9 to 2.2 times as fast as the
# plain FFT. With more channels x filters it was mostly slower, and with fewer taps it lost to direct sums.
_LARGE_KERNEL_TAPS = 128
_MOST_CHANNEL_PAIRS = 48
# A block this many windows long wastes a sixteenth. Doubling it saves less than its further pass costs.
_MOST_WINDOWS = 16
# A step between lanes does half the work of a pass, but wastes half of its lanes, so it costs nearly a whole one.
_PASSES_IN_A_LANE_STEP = 0.85


class FftByPixels(InBlocks):
    transforms = True

    def __init__(self, problem: Problem, target: Target) -> None:
        if typical(math.prod(problem.window.taps)) < _LEAST_TAPS:
            raise NotApplicable(f"it needs at least {_LEAST_TAPS} taps")
        super().__init__(problem, target)
        choices = product(*(self._axis_lengths(axis) for axis in range(len(self.halo))))
        costs = {each: self._estimate(each) for each in choices if self._points(each) >= POINTS_AT_ONCE}
        fitting = [
            lengths
            for lengths, cost in costs.items()
            if cost.weight_bytes <= MOST_SPECTRUM_BYTES and cost.scratch_bytes <= MOST_SCRATCH_BYTES
        ]
        if not fitting:
            raise NotApplicable("its spectra would take too much memory")
        self.lengths = min(fitting, key=lambda lengths: costs[lengths].cycles + self._preparing_cycles(lengths))
        self._cost = costs[self.lengths]

    def most_filters(self) -> int:
        problem = self.problem.typical()
        if math.prod(problem.window.taps) < _LARGE_KERNEL_TAPS:
            return super().most_filters()
        return max(super().most_filters(), _MOST_CHANNEL_PAIRS // problem.channels)

    def _axis_lengths(self, axis: int) -> list[int]:
        """The lengths of a block that are worth trying on one axis."""
        halo = self.halo[axis]
        is_last = axis == len(self.halo) - 1
        lengths = [max(1 << halo.bit_length(), self.lanes if is_last else 1)]
        enough = min(self.out_size[axis] + halo, _MOST_WINDOWS * halo)
        while lengths[-1] < max(enough, POINTS_AT_ONCE * self.lanes if is_last else 1):
            lengths.append(2 * lengths[-1])
        return lengths

    def _points(self, lengths: Shape) -> int:
        """The vectors of a block."""
        return math.prod(lengths) // self.lanes

    def _in_vectors(self, lengths: Shape) -> Shape:
        return (*lengths[:-1], lengths[-1] // self.lanes)

    def _outputs(self, lengths: Shape) -> Shape:
        return tuple(length - halo for length, halo in zip(lengths, self.halo))

    def _transform_cycles(self, lengths: Shape) -> float:
        """The time of one transform, forward or back."""
        timings = self.target.timings
        # Each plane has its input, its spectrum and that of a filter.
        is_cached = 3 * self.planes * self._spectrum_bytes(lengths) <= self.target.l2_bytes
        pass_cycles = timings.fft_pass_cycles if is_cached else timings.fft_spilled_pass_cycles
        passes = sum(len(radices(length)) for length in self._in_vectors(lengths))
        between_lanes = math.log2(self.lanes) * _PASSES_IN_A_LANE_STEP * timings.fft_pass_cycles
        return timings.fft_tile_cycles + self._points(lengths) * ((passes + 1) * pass_cycles + between_lanes)

    def _spectrum_bytes(self, lengths: Shape) -> int:
        return 2 * math.prod(lengths) * self.problem.dtype.itemsize

    def _estimate(self, lengths: Shape) -> Cost:
        timings = self.target.timings
        blocks = math.prod(map(ceil_div, self.out_size, self._outputs(lengths)))
        spectrum_bytes = self._spectrum_bytes(lengths)
        multiplying = self.planes * self.filters * self._points(lengths) * timings.fft_pass_cycles
        pair_cycles = (self.planes + self.filters) * self._transform_cycles(lengths) + multiplying
        block_cycles = timings.planar_plane_cycles + self.copying_cycles(lengths)
        vectors = math.prod(self.out_size[:-1]) * ceil_div(self.out_size[-1], self.lanes)
        # Each vector is checked, and then written.
        writing = self.filters * vectors * 2 * timings.planar_sum_cycles
        image_cycles = ceil_div(blocks, 2) * pair_cycles + blocks * block_cycles + writing
        weight_bytes = self.typical.groups * self.filters * self.planes * spectrum_bytes
        return self.cost_of(image_cycles, weight_bytes, 2 * (self.planes + 1) * spectrum_bytes)

    def cost(self) -> Cost:
        return self._cost

    def preparing_cycles(self) -> float:
        return self._preparing_cycles(self.lengths)

    def _preparing_cycles(self, lengths: Shape) -> float:
        if self.problem.has_constant_weights:
            return 0
        plane_cycles = self._transform_cycles(lengths) + self.copying_cycles(lengths) / self.planes
        scattering = self.typical.depth * self.target.timings.gather_vector_cycles
        return self.typical.groups * self.filters * (self.planes * plane_cycles + scattering)

    def call_on_blocks(
        self, planner: Planner, x: Array, operands: Operands, options: BlockOptions, out: dict[str, Any]
    ) -> None:
        problem = self.problem
        dtype = problem.dtype
        padded_shape = self.padded_shape(self.lengths)
        blocks = self.blocks_record(x, self._outputs(self.lengths))
        terms = self.terms_record(operands.weights, padded_shape)
        filter_spectra = self._filter_spectra(planner, operands.weights, terms)
        pairs = problem.batch * problem.groups * ceil_div(math.prod(blocks["grid"]), 2)
        each = planner.share(pairs, self._cost.cycles / max(typical(pairs), 1))
        tasks = ceil_div(pairs, each)
        margin = margin_record(planner, operands, tasks)
        planner.call(
            planner.kernel(fft_on_planes, options),
            tasks,
            blocks=blocks,
            terms=terms,
            output=out,
            transform=self._transform_record(),
            filter_spectra=filter_spectra,
            check={
                "margin": margin,
                "sample_step": _sample_step(self.typical.depth),
                "doubtful": planner.scratch((self._points(self.lengths), DOUBT_COLUMNS), INT64),
                "occupied": planner.scratch((math.prod(padded_shape[1:]) + self.lanes,), dtype),
            },
            each=each,
            padded=planner.scratch((2, *padded_shape), dtype),
            spectra=planner.scratch((self.planes + (self.filters > 1), self._spectrum_length()), dtype),
        )
        check_layer(planner, margin)

    def _spectrum_length(self) -> int:
        """The elements of a spectrum, and of the vector that follows it."""
        return odd_lines(2 * math.prod(self.lengths) + self.lanes, self.problem.dtype)

    def _filter_spectra(self, planner: Planner, weights: Array, terms: dict[str, Any]) -> Array:
        """[filter of any group, plane, element]"""
        dtype = self.problem.dtype
        filters = int(self.problem.groups) * self.filters

        def transform(planner: Planner, out: Array) -> None:
            each = planner.share(filters, self.planes * self._transform_cycles(self.lengths))
            planner.call(
                planner.kernel(spectra_on_planes, dtype),
                ceil_div(filters, each),
                terms=terms,
                transform=self._transform_record(),
                out=out,
                each=each,
                padded=planner.scratch((2, *self.padded_shape(self.lengths)), dtype),
            )

        form = ("fft by pixels", self.lengths, self.window.strides, self.window.dilations, self.lanes)
        return planner.prepare(weights, form, (filters, self.planes, self._spectrum_length()), transform)

    def _transform_record(self) -> dict[str, Any]:
        """The fields of a kernel's `BlockTransform`."""
        lengths = self._in_vectors(self.lengths)
        before, after = map(Array.of, lane_twiddles(lengths[-1], self.lanes, self.problem.dtype))
        return {"between_vectors": transform_record(lengths, self.problem.dtype), "before": before, "after": after}


def _sample_step(terms: int) -> int:
    """A step that visits each term once. One near the golden section spreads the first few evenly over the window."""
    return next(step for step in count(int(terms * 0.382)) if math.gcd(step, terms) == 1)
