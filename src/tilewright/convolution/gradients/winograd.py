"""The weights' gradient by `winograd2`, `winograd4` and `winograd6`, on the forward pass's patches."""

import math
from dataclasses import replace

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.gradients.parts import Side, count_parts, split_into_blocks, sum_of_parts
from tilewright.convolution.problem import Problem
from tilewright.convolution.windows import windows_record
from tilewright.convolution.winograd import Winograd
from tilewright.jit import Target
from tilewright.kernels.convolution.gradients.winograd import (
    GradientOptions,
    products_stride,
    strip_width,
    winograd_gradient,
)
from tilewright.kernels.convolution.gradients.winograd_check import finish_gradient
from tilewright.routines.elementwise import as_rows, copy
from tilewright.routines.tiling import choose_tiling
from tilewright.runtime.array import Array
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

# The rounding error grows about threefold with each further pair of points on an axis.
_MOST_ACCURATE_POINTS = 36
# Each block's products are transformed back. Blocks of 32 to 96 patches were within 5% of each other.
_BLOCK_PATCHES = 56
# A part's sums are stored and read again, which then costs under 3% of making them.
_LEAST_PATCHES_IN_PART = 96
# Each task transforms its own channels and filters. With 128 of each that was 5% slower, and 512 gained nothing.
_MOST_SIDE = 256
# The filters whose products wait together to be transformed back. One point's patches stay in L1 for all of them.
_SWEEP_FILTERS = 24
# Redoing a channel takes about ten times its share of the time. Beyond one in four, direct sums for all are faster.
_MOST_REDONE_SHARE = 4


class WinogradGradient(Algorithm):
    transforms = True

    def __init__(self, problem: Problem, target: Target, outputs: int) -> None:
        super().__init__(problem, target)
        # The forward pass limits the channels, because it sums over them. This gradient sums over patches instead.
        forward = Winograd(replace(problem, channels=1, is_weights_gradient=False), target, outputs)
        if forward.window.strides[1:] != (1, 1):
            raise NotApplicable(f"for the weights' gradient it needs a stride of 1, not {problem.window.strides}")
        self.window = forward.window
        """The window on the kernel's three axes."""
        self.scheme = forward.scheme
        self.counts = forward.patches
        self.patches = problem.batch * self.window.out_size[0] * math.prod(self.counts)
        self.is_accurate = self.scheme.points <= _MOST_ACCURATE_POINTS
        self.lanes = target.lanes(problem.dtype)
        filters = typical(problem.out_channels)
        self.tiling = choose_tiling(target, problem.number_format, filters, problem.channels, may_narrow=True)
        self.matrices = problem.groups * self.window.taps[0]
        self.parts = count_parts(problem, self.patches, _LEAST_PATCHES_IN_PART)
        self.block = _BLOCK_PATCHES
        self.filters = Side(problem.out_channels, self.lanes, _MOST_SIDE)
        self.channels = Side(problem.channels, self.tiling.width, _MOST_SIDE)

    def cost(self) -> Cost:
        problem = self.problem.typical()
        timings = self.target.timings
        points = self.scheme.points
        patches = typical(self.patches)
        vector_cycles = points * (timings.winograd_point_cycles + timings.winograd_spill_cycles * points)
        vectors_in = ceil_div(problem.channels, self.lanes)
        vectors_out = ceil_div(problem.out_channels, self.lanes)
        transformed = (vectors_in + timings.winograd_set_up_vectors) * self.filters.fewest_pieces
        transformed += (vectors_out + timings.winograd_set_up_vectors) * self.channels.fewest_pieces
        blocks = self.parts * ceil_div(patches, self.parts * self.block)
        multiplying = (points + 1) * self.tiling.cycles(ceil_div(patches, blocks))
        # Transforming back has few stores, and half as much arithmetic.
        transforming_back = problem.out_channels * vectors_in * vector_cycles / 2
        cycles = typical(self.matrices) * (
            patches * transformed * vector_cycles + blocks * (multiplying + transforming_back)
        )
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes + 2 * problem.weight_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        x = operands.x.view((problem.batch, *self.window.size, operands.x.shape[-1]))
        dy = operands.out.view((problem.batch, *self.window.out_size, operands.out.shape[-1]))
        operands = operands._replace(x=x, out=dy)
        self._finish(planner, operands, sum_of_parts(planner, self._sum_parts(planner, operands)))

    def _sum_parts(self, planner: Planner, operands: Operands) -> Array:
        """The sums of each part, as `winograd_gradient` leaves them."""
        problem = self.problem
        scheme = self.scheme
        tile = self.tiling.tile
        width = self.tiling.width
        planes = math.prod(scheme.taps) + 1
        shape = (self.parts, self.matrices, self.tiling.panels, problem.out_channels, planes, width)
        sums = planner.empty(shape, problem.dtype)
        blocks = split_into_blocks(planner, self.parts * self.matrices, self.filters, self.channels, self.cost().cycles)
        is_ragged = (bool(count % self.lanes) for count in (problem.channels, problem.out_channels))
        sweep = round_up(_SWEEP_FILTERS, tile.rows)
        planner.call(
            planner.kernel(winograd_gradient, GradientOptions(problem.dtype, scheme, tile, *is_ragged)),
            blocks.tasks,
            x=operands.x,
            dy=operands.out,
            zeros=operands.padding_pixel(planner, max(blocks.columns, blocks.filters)),
            window=self.window.arguments(),
            counts=self.counts,
            channels=problem.channels,
            out=sums,
            task=blocks.share(),
            pixels=self._transformed_scratch(planner, blocks.columns, width),
            upstream=self._transformed_scratch(planner, blocks.filters, strip_width(tile, self.lanes)),
            products=planner.scratch((sweep, products_stride(scheme, width, self.lanes)), problem.dtype),
        )
        return sums

    def _transformed_scratch(self, planner: Planner, channels: int, width: int) -> Array:
        """[strip of channels, point, patch, channel]. A patch's points lie in different sets of the cache."""
        dtype = self.problem.dtype
        points = self.scheme.points + 1
        block = min(self.block, ceil_div(typical(self.patches), self.parts))
        point_stride = odd_lines(block * width, dtype)
        shape = (ceil_div(channels, width), points, block, width)
        return planner.scratch(shape, dtype, (points * point_stride, point_stride, width, 1))

    def _finish(self, planner: Planner, operands: Operands, sums: Array) -> None:
        problem = self.problem
        dtype = problem.dtype
        taps = math.prod(self.scheme.taps)
        width = self.tiling.width
        by_slot = operands.weights.view((problem.groups, *self.window.taps, problem.channels, problem.out_channels))
        result = by_slot.transposed((0, 1, 5, 2, 3, 4))
        shape = (*result.shape[:3], taps, problem.channels)
        in_place = result.reshaped(shape)
        if in_place is not None and 1 not in in_place.strides[-2:]:
            in_place = None
        out = in_place or planner.empty(shape, dtype)
        planner.call(
            planner.kernel(finish_gradient, dtype, self.scheme, bool(out.strides[-1] != 1)),
            self.matrices * self.tiling.panels,
            sums=sums,
            out=out,
            windows=windows_record(planner, replace(problem, window=self.window), operands),
            dy=as_rows(planner, operands.out, (problem.pixels, operands.out.shape[-1])),
            patches=self.patches,
            block=self.block,
            most_redone=width // _MOST_REDONE_SHARE if planner.optimistic else width,
            largest=planner.scratch((taps + 1, width), dtype),
            redone=planner.scratch((taps, problem.out_channels), dtype),
        )
        if in_place is None:
            copy(planner, out.view(result.shape), result)
