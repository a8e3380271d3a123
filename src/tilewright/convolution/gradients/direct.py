"""The weights' gradient by `direct`, which runs any problem."""

import math
from dataclasses import replace

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.geometry import slide
from tilewright.convolution.gradients.parts import Side, count_parts, split_into_blocks, sum_of_parts
from tilewright.convolution.problem import Problem
from tilewright.convolution.windows import windows_record
from tilewright.jit import Target
from tilewright.kernels.convolution.gradients.direct import direct_gradient
from tilewright.routines.elementwise import as_rows, copy
from tilewright.routines.tiling import choose_tiling
from tilewright.runtime.array import Array
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

# A tile's sums are added to memory after so many steps. Blocks of 64 and of 128 were within 2%, and 32 or 256 slower.
_BLOCK_PIXELS = 96
# A part's sums are stored and read again, which then costs under 2% of making them.
_LEAST_PIXELS_IN_PART = 512


class DirectGradient(Algorithm):
    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        self.tiling = choose_tiling(target, problem.number_format, typical(problem.out_channels), problem.depth)
        self.parts = count_parts(problem, problem.pixels, _LEAST_PIXELS_IN_PART)
        # The two operands of a block take half of L2.
        most = target.l2_bytes // 4 // (_BLOCK_PIXELS * problem.dtype.itemsize)
        self.filters = Side(problem.out_channels, self.tiling.tile.rows, most)
        self.columns = Side(problem.depth, self.tiling.width, most)

    def cost(self) -> Cost:
        problem = self.problem.typical()
        timings = self.target.timings
        lanes = self.target.lanes(problem.dtype)
        window = problem.window
        runs = math.prod(window.taps[:-1] if problem.groups == 1 and window.dilations[-1] == 1 else window.taps)
        gathering = runs * (
            timings.gather_run_cycles + ceil_div(problem.depth // runs, lanes) * timings.gather_vector_cycles
        )
        copying = timings.gather_run_cycles + ceil_div(problem.out_channels, lanes) * timings.gather_vector_cycles
        preparing = gathering * self.filters.fewest_pieces + copying * self.columns.fewest_pieces
        blocks = ceil_div(problem.pixels, _BLOCK_PIXELS)
        multiplying = blocks * self.tiling.cycles(ceil_div(problem.pixels, blocks))
        cycles = problem.groups * (problem.pixels * preparing + multiplying)
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        rank = problem.window.rank
        result = operands.weights.transposed((0, rank + 2, *range(1, rank + 2)))
        shape = (self.parts, problem.groups, problem.out_channels, problem.depth)
        in_place = result.reshaped(shape) if self.parts == 1 else None
        if in_place is not None and in_place.strides[-1] != 1:
            in_place = None
        sums = in_place or planner.empty(shape, problem.dtype)
        if problem.window.is_pointwise:
            # As one line, small maps make long runs of pixels.
            problem = replace(problem, batch=1, window=slide((problem.pixels,), (1,)))
            operands = operands._replace(x=as_rows(planner, operands.x, (1, problem.pixels, operands.x.shape[-1])))
        tile = self.tiling.tile
        blocks = split_into_blocks(planner, self.parts * problem.groups, self.filters, self.columns, self.cost().cycles)
        dy = as_rows(planner, operands.out, (problem.pixels, operands.out.shape[-1]))
        # A task that reads only a part of each pixel would prefetch the rest in vain, and its sums hide the wait.
        reads_whole_pixels = problem.groups == 1 and typical(blocks.tasks) == self.parts
        streamed = (operands.x.strides[-2] * math.prod(problem.window.strides), dy.strides[0])
        planner.call(
            planner.kernel(direct_gradient, problem.dtype, problem.window.rank, tile),
            blocks.tasks,
            windows=windows_record(planner, problem, operands),
            dy=dy,
            out=sums,
            task=blocks.share(),
            patches=self._block_scratch(planner, blocks.columns),
            upstream=self._block_scratch(planner, blocks.filters),
            streamed=streamed if reads_whole_pixels else (0, 0),
        )
        if in_place is None:
            copy(planner, sum_of_parts(planner, sums).view(result.shape), result)

    def _block_scratch(self, planner: Planner, columns: int) -> Array:
        """Rows with a spare vector, for copies that pass their end."""
        dtype = self.problem.dtype
        return planner.scratch((_BLOCK_PIXELS, odd_lines(columns + self.target.lanes(dtype), dtype)), dtype)


class SwappedGradient(Algorithm):
    """The form of `direct` whose vectors hold filters, and not channels. It suits a pointwise layer of few channels."""

    def __init__(self, problem: Problem, target: Target) -> None:
        if not problem.window.is_pointwise:
            raise NotApplicable("it needs a kernel of one tap, with no stride or padding")
        super().__init__(problem, target)
        swapped = replace(problem, channels=problem.out_channels, out_channels=problem.channels)
        self._swapped = DirectGradient(swapped, target)

    def cost(self) -> Cost:
        cost = self._swapped.cost()
        transposing = cost.weight_bytes * self.target.timings.packing_cycles_per_byte
        return cost._replace(arithmetic_cycles=cost.arithmetic_cycles + transposing)

    def lower(self, planner: Planner, operands: Operands) -> None:
        rank = operands.weights.rank
        weights = operands.weights.transposed((*range(rank - 2), rank - 1, rank - 2))
        self._swapped.lower(planner, operands._replace(x=operands.out, out=operands.x, weights=weights))
