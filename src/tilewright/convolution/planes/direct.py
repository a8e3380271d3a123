"""The form of `direct` that lays pixels along the vector. It adds the terms in the same order, for the same bits."""

import math
from typing import Any

from tilewright.convolution.algorithm import Cost, NotApplicable, Operands
from tilewright.convolution.fft import MOST_SCRATCH_BYTES
from tilewright.convolution.planes.blocks import InBlocks
from tilewright.convolution.problem import Problem
from tilewright.jit import RegisterTile, Target
from tilewright.kernels.convolution.planes.blocks import BlockOptions
from tilewright.kernels.convolution.planes.direct import direct_on_planes
from tilewright.routines.tiling import MOST_UNBROKEN_TERMS
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

# With several filters, four vectors of pixels make at least the eight sums that hide the FMA's latency.
_VECTORS_FOR_SEVERAL_FILTERS = 4
# Starting a line in memory costs about as much as copying this many more vectors of it.
_LINE_START_VECTORS = 8
# A block of this many products hides the time of its copy, and still leaves a long filter tasks for every thread.
_MOST_BLOCK_PRODUCTS = 1 << 24


class DirectByPixels(InBlocks):
    def __init__(self, problem: Problem, target: Target, is_layout: bool = False) -> None:
        super().__init__(problem, target, is_layout)
        if is_layout and problem.depth > MOST_UNBROKEN_TERMS:
            raise NotApplicable("its long sums are made in other parts")
        # Each filter takes a register for its weight beside its sums, and the pixels take one.
        most_filters = min((target.registers - 1) // (_VECTORS_FOR_SEVERAL_FILTERS + 1), 4)
        self.tile_filters = ceil_div(self.filters, ceil_div(self.filters, most_filters)) if self.filters else 1
        vectors = target.depthwise_pixels if self.tile_filters == 1 else _VECTORS_FOR_SEVERAL_FILTERS
        # A tile along one row reads and writes memory in order, so it may waste a tenth more than one down a column.
        along = RegisterTile(1, vectors)
        down = RegisterTile(vectors, 1)
        self.tile = along if self._tiles(along) <= 1.1 * self._tiles(down) else down
        self.block = self._block()
        self.scratch_bytes = self._scratch_bytes(self.block)
        if self.scratch_bytes > MOST_SCRATCH_BYTES:
            raise NotApplicable(f"a block of its input would take over {MOST_SCRATCH_BYTES >> 20} MiB")

    def _tiles(self, tile: RegisterTile) -> int:
        """The tiles of one filter on one image."""
        slices, rows, columns = self.out_size
        return slices * ceil_div(rows, tile.rows) * ceil_div(columns, tile.vectors * self.lanes)

    def _lengths(self, block: Shape) -> Shape:
        return tuple(outputs + halo for outputs, halo in zip(block, self.halo))

    def _scratch_bytes(self, block: Shape) -> int:
        return math.prod(self.padded_shape(self._lengths(block))) * self.problem.dtype.itemsize

    def _block(self) -> Shape:
        """Double one tile, each time on the axis that wastes most on its halo, while its input stays in L1."""
        block: Shape = (1, self.tile.rows, self.tile.vectors * self.lanes)
        most_bytes = max(self.target.l1_bytes * 2 // 3, 2 * self._scratch_bytes(block))
        waste = (*self.halo[:-1], self.halo[-1] + _LINE_START_VECTORS * self.lanes)
        # A class of sizes reaches past its typical one.
        while axes := [axis for axis, size in enumerate(self.out_size) if block[axis] < size + size // 4]:
            chosen = max(axes, key=lambda axis: waste[axis] / block[axis])
            larger = (*block[:chosen], 2 * block[chosen], *block[chosen + 1 :])
            products = math.prod(larger) * self.typical.depth * self.tile_filters
            if self._scratch_bytes(larger) > most_bytes or products > _MOST_BLOCK_PRODUCTS:
                break
            block = larger
        return block

    def cost(self) -> Cost:
        timings = self.target.timings
        vectors = self.tile.rows * self.tile.vectors
        # Most vectors of pixels span two cache lines, and so take two loads.
        loading = (2 * vectors + self.tile_filters) / timings.loads_per_cycle
        term_cycles = max(vectors * self.tile_filters / timings.multiply_adds, loading)
        if self._scratch_bytes((1, self.tile.rows, self.tile.vectors * self.lanes)) > self.target.l1_bytes:
            term_cycles += vectors * timings.l2_cycles_per_line / (self.halo[-1] + 1)
        tile_cycles = timings.depthwise_tile_cycles + self.typical.depth * term_cycles
        summing = (
            ceil_div(self.filters, self.tile_filters) * tile_cycles + self.filters * vectors * timings.planar_sum_cycles
        )
        grid = list(map(ceil_div, self.out_size, self.block))
        mean_block = tuple(ceil_div(size, max(count, 1)) for size, count in zip(self.out_size, grid))
        block_cycles = timings.planar_plane_cycles + self.copying_cycles(self._lengths(mean_block))
        image_cycles = math.prod(grid) * block_cycles + self._tiles(self.tile) * summing
        return self.cost_of(image_cycles, self.typical.weight_bytes, self.scratch_bytes)

    def call_on_blocks(
        self, planner: Planner, x: Array, operands: Operands, options: BlockOptions, out: dict[str, Any]
    ) -> None:
        problem = self.problem
        blocks = self.blocks_record(x, self.block)
        pixel_blocks = problem.batch * problem.groups * math.prod(blocks["grid"])
        # Each block copies its own input, so filters are split only to fill threads.
        parts = planner.threads if typical(pixel_blocks) < 4 * planner.threads else 1
        block_filters = round_up(ceil_div(self.filters, parts), self.tile_filters)
        units = pixel_blocks * ceil_div(self.filters, block_filters)
        each = planner.share(units, self.cost().cycles / max(typical(units), 1))
        padded_shape = self.padded_shape(self._lengths(self.block))
        planner.call(
            planner.kernel(direct_on_planes, options, self.tile, self.tile_filters),
            ceil_div(units, each),
            blocks=blocks,
            terms=self.terms_record(operands.weights, padded_shape),
            output=out,
            each=each,
            block_filters=block_filters,
            padded=planner.scratch(padded_shape, problem.dtype),
        )
