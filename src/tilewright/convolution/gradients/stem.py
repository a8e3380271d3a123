"""The form of `direct` for the weights' gradient of a network's first layer, which gathers no patches."""

from dataclasses import replace

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.gradients.parts import count_parts, sum_of_parts
from tilewright.convolution.problem import Problem
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.gradients.stem import stem_gradient
from tilewright.routines.elementwise import as_rows, copy, fill
from tilewright.routines.tiling import choose_tiling
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import maximum, typical

# A cache line holds several pixels of so few channels, so the lines that a tile reads do not evict each other.
_MOST_CHANNELS = 8
# So many pixels of `dy` stay in L1 while all the tiles pass over them.
_MOST_PIXELS = 128
# A part's sums are cleared, stored and read again, which then costs under 2% of making them.
_LEAST_PIXELS_IN_PART = 512


class StemGradient(Algorithm):
    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        tiling = choose_tiling(target, problem.number_format, typical(problem.depth), problem.out_channels)
        if problem.groups != 1 or problem.channels > _MOST_CHANNELS or problem.out_channels % tiling.width:
            raise NotApplicable(f"it needs one group of up to {_MOST_CHANNELS} channels, and whole tiles of filters")
        self.tiling = tiling
        self.parts = count_parts(problem, problem.pixels, _LEAST_PIXELS_IN_PART)

    def cost(self) -> Cost:
        problem = self.problem
        lines = problem.pixels // problem.window.out_size[-1] + ceil_div(problem.pixels, _MOST_PIXELS)
        cycles = lines * self.tiling.cycles(ceil_div(problem.pixels, lines))
        cycles += problem.input_bytes * self.target.timings.reorder_cycles_per_byte
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        window = problem.window
        rows = round_up(problem.depth, self.tiling.tile.rows)
        sums = planner.empty((self.parts, rows, problem.out_channels), problem.dtype)
        # Negative padding crops, and the kernel's window does that itself.
        cropping = tuple(begin - maximum(begin, 0) for begin in window.padding)
        planner.call(
            planner.kernel(stem_gradient, problem.dtype, window.rank, self.tiling.tile),
            self.parts,
            x=self._padded(planner, operands.x),
            dy=as_rows(planner, operands.out, (problem.pixels, problem.out_channels)),
            window=replace(window, padding=cropping).arguments(),
            out=sums,
            most_pixels=_MOST_PIXELS,
            offsets=planner.scratch((rows,), INT64),
        )
        total = sum_of_parts(planner, sums).sliced(0, 0, problem.depth)
        copy(planner, total.view(operands.weights.shape), operands.weights)

    def _padded(self, planner: Planner, x: Array) -> Array:
        window = self.problem.window
        begin, end = ([maximum(pad, 0) for pad in side] for side in (window.padding, window.end_padding))
        padded = planner.empty((x.shape[0], *map(sum, zip(begin, window.size, end)), x.shape[-1]), x.dtype)
        interior = padded
        for axis, (before, size) in enumerate(zip(begin, window.size), 1):
            interior = interior.sliced(axis, before, before + size)
        fill(planner, padded)
        copy(planner, x, interior)
        return padded
