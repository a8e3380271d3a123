"""The weights' gradient by `depthwise`, for groups that are too small to fill a register tile."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.gradients.parts import count_parts, sum_of_parts
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.kernels.convolution.gradients.depthwise import TapTile, depthwise_gradient
from tilewright.routines.elementwise import as_rows, copy, with_rows
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

# With more channels in a group, the register tile is always the better loop.
_MOST_CHANNELS = 32
# So many pixels of a long line stay in the cache while all the taps pass over them.
_MOST_PIXELS = 256
# Only parts are shared between threads, so they are short. Clearing and adding up their sums then costs 3%.
_LEAST_PIXELS_IN_PART = 192
# Four vectors share the work of finding a tap's pixel. More gained nothing.
_MOST_VECTORS = 4


class DepthwiseGradient(Algorithm):
    def __init__(self, problem: Problem, target: Target) -> None:
        if problem.channels != 1 and (problem.groups == 1 or problem.channels > _MOST_CHANNELS):
            raise NotApplicable(
                f"it needs 1 input channel in each group, or several groups of up to {_MOST_CHANNELS}, "
                f"and this has groups={problem.groups} of {problem.channels}"
            )
        super().__init__(problem, target)
        self.parts = count_parts(problem, problem.pixels, _LEAST_PIXELS_IN_PART)
        self.vectors = ceil_div(typical(problem.groups), target.lanes(problem.dtype))
        taps_in_line = typical(problem.window.taps[-1])
        taps = ceil_div(taps_in_line, ceil_div(taps_in_line, target.depthwise_taps))
        shared = max(taps - problem.window.strides[-1], 0) if problem.window.dilations[-1] == 1 else 0
        # Beside its sums and its shared pixels, the tile holds a vector of `dy` for each column, and one product.
        widest = max(min((target.registers - 2) // (taps + shared + 1), _MOST_VECTORS), 1)
        self.tile = min((TapTile(taps, vectors, shared) for vectors in range(widest, 0, -1)), key=self._pixel_cycles)

    def _pixel_cycles(self, tile: TapTile) -> float:
        """The time that one tile's taps take on one pixel, for all the groups."""
        timings = self.target.timings
        loaded_taps = tile.taps - tile.shared

        def step_cycles(vectors: int) -> float:
            loading = (loaded_taps + 1) * vectors / timings.loads_per_cycle
            multiplying = tile.taps * vectors / timings.multiply_adds
            # A tap that is loaded takes four instructions to find its pixel, and a shared one a move for each vector.
            issuing = ((tile.taps + tile.shared + 1) * vectors + 4 * loaded_taps) / timings.instructions_per_cycle
            return max(loading, multiplying, issuing, timings.multiply_add_latency)

        strips = typical(self.problem.groups) // (tile.vectors * self.target.lanes(self.problem.dtype))
        return strips * step_cycles(tile.vectors) + (self.vectors - strips * tile.vectors) * step_cycles(1)

    def cost(self) -> Cost:
        problem = self.problem
        *outer_taps, taps = problem.window.taps
        passes = problem.channels * problem.out_channels * math.prod(outer_taps) * ceil_div(taps, self.tile.taps)
        lines = problem.pixels // problem.window.out_size[-1]
        starting = lines * self.target.timings.depthwise_tile_cycles * ceil_div(self.vectors, self.tile.vectors)
        cycles = passes * (problem.pixels * self._pixel_cycles(self.tile) + starting)
        reordered_bytes = problem.input_bytes * (problem.channels > 1) + problem.output_bytes * (
            problem.out_channels > 1
        )
        cycles += reordered_bytes * self.target.timings.reorder_cycles_per_byte
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        window = problem.window
        pairs = (problem.out_channels, problem.channels)
        shape = (self.parts, *pairs, math.prod(window.taps[:-1]), window.taps[-1], problem.groups)
        sums = planner.empty(shape, problem.dtype)
        planner.call(
            planner.kernel(depthwise_gradient, problem.dtype, window.rank, self.tile),
            self.parts * math.prod(pairs),
            x=with_rows(planner, self._groups_last(operands.x)),
            dy=as_rows(
                planner, self._groups_last(operands.out), (problem.out_channels, problem.pixels, problem.groups)
            ),
            zeros=operands.padding_pixel(planner, self.tile.vectors * self.target.lanes(problem.dtype)),
            window=window.arguments(),
            out=sums,
            most_pixels=_MOST_PIXELS,
        )
        result = operands.weights.transposed((window.rank + 2, window.rank + 1, *range(1, window.rank + 1), 0))
        copy(planner, sum_of_parts(planner, sums).view(result.shape), result)

    def _groups_last(self, image: Array) -> Array:
        """A channels-last image as [channel of a group, image, *position, group]."""
        groups = self.problem.groups
        by_group = image.view((*image.shape[:-1], groups, image.shape[-1] // groups))
        return by_group.transposed((image.rank, *range(image.rank)))
