"""The algorithm `direct`, which runs any problem."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.convolution.windows import needed_share, pixel_order, windows_record
from tilewright.jit import INT64, UINT8, Target
from tilewright.kernels.convolution.direct import CORNER, direct
from tilewright.routines.packing import PanelLayout
from tilewright.routines.tiling import (
    MOST_UNBROKEN_TERMS,
    choose_tiling,
    rows_in_cache,
    split_into_tasks,
    streams_input,
)
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open, typical

# Each block reads all the weights. With this many rows, using a weight takes longer than fetching it from memory.
_LEAST_ROWS_WITH_DEPTH_BLOCKS = 96
# Depth blocks take the taps one at a time. With fewer channels, the inner loop would then be too short.
_LEAST_CHANNELS = 32
# Skipping the padding takes another kernel, and scatters a block's reads. It has to leave at most this share of taps.
_WORTH_SKIPPING_PADDING = 0.97
# The pixels times the taps of one image. Larger maps have too little border, and ordering them would slow planning.
_MOST_ORDERED_TAPS = 1 << 14


class Direct(Algorithm):
    takes_integers = True

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        self.check_format()
        tiling = choose_tiling(target, problem.number_format, problem.pixels, problem.out_channels)
        taps = math.prod(problem.window.taps)
        self.tiling = tiling.with_skipping(target, taps, problem.channels, problem.input_zeros)
        # Neighbouring windows overlap, so a pixel brings about one stride's worth of new input.
        fresh = math.prod(map(min, problem.window.strides, problem.window.taps))
        self.block = rows_in_cache(target, fresh * problem.channels * problem.number_format.types.left.itemsize)
        self.depth_block_taps = self._depth_block_taps()
        if self.depth_block_taps:
            self.block = max(self.block, _LEAST_ROWS_WITH_DEPTH_BLOCKS)

    def _depth_block_taps(self) -> int:
        """The taps of one depth block, or 0 if a whole panel stays in L2."""
        problem = self.problem
        l2_bytes = self.target.l2_bytes
        if not problem.number_format.is_plain or is_open(problem.depth):
            return 0
        if not _LEAST_CHANNELS <= problem.channels < problem.depth <= MOST_UNBROKEN_TERMS:
            return 0
        taps = int(math.prod(problem.window.taps))
        tap_bytes = int(problem.channels) * self.tiling.width * problem.dtype.itemsize
        if taps * tap_bytes <= l2_bytes // 4:
            return 0
        return ceil_div(taps, ceil_div(taps, max(l2_bytes // 8 // tap_bytes, 1)))

    def _needed_share(self) -> float:
        """The share of the taps that is multiplied. Padding adds nothing to integer sums if the zero point is 0."""
        problem = self.problem
        window = problem.window
        quantisation = problem.quantisation
        if quantisation is None or quantisation.zero_point != 0 or problem.number_format.types.left != UINT8:
            return 1
        if is_open(problem.batch, *window.size, *window.out_size, *window.taps, *window.padding):
            return 1
        if not 0 < math.prod(window.out_size) * math.prod(window.taps) <= _MOST_ORDERED_TAPS:
            return 1
        share = needed_share(window, self.tiling.tile.rows)
        return share if share <= _WORTH_SKIPPING_PADDING else 1

    def check_format(self) -> None:
        problem = self.problem
        number_format = problem.number_format
        run = problem.channels if problem.depth else 0
        if number_format.dtype != problem.dtype or not number_format.reads_in_place(run):
            raise NotApplicable("it multiplies pixels as they lie in memory, and bytes in groups of 4 channels")

    def skipped_cycles(self) -> float:
        """The time that one group is expected to save by skipping zero inputs."""
        skipping = self.tiling.skipping
        if skipping is None:
            return 0
        blocks = ceil_div(typical(self.problem.pixels), self.block)
        return blocks * skipping.saved_cycles(typical(self.problem.pixels) // blocks, typical(self.tiling.panels))

    def cost(self) -> Cost:
        problem = self.problem
        tiling = self.tiling
        window = self.problem.window
        runs = math.prod(window.taps[:-1] if problem.groups == 1 and window.dilations[-1] == 1 else window.taps)
        addressing = tiling.tiles * tiling.panels * tiling.tile.rows * runs * self.target.timings.tap_cycles
        multiplying = tiling.cycles(problem.depth) * self._needed_share()
        arithmetic = problem.groups * (multiplying + addressing - self.skipped_cycles())
        table_bytes = self.block * (CORNER + window.rank) * INT64.itemsize
        return self.blocked_cost(arithmetic, problem.weight_bytes, ceil_div(problem.pixels, self.block), table_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        window = self.problem.window
        tiling = self.tiling
        x = operands.x
        layout = PanelLayout.of(operands.weights, tiling.width)
        panels = problem.number_format.pack(planner, layout)
        epilogue, arguments = operands.bind(planner)
        tasks = split_into_tasks(planner, tiling, problem.groups, problem.depth, self.block)
        streams = problem.groups == 1 and streams_input(self.target, tiling, problem.depth)
        windows = windows_record(planner, problem, operands)
        gemm = tiling.gemm(epilogue, problem.depth)
        if self.depth_block_taps:
            windows["run"] = 1
            waiting = planner.scratch((tasks.block + gemm.spare_rows, tiling.width), problem.dtype)
            arguments["depth_blocks"] = {"length": self.depth_block_taps, "waiting": waiting}
        table_shape = (CORNER + window.rank, tasks.block + self.target.lanes(INT64))
        taken_share = self._needed_share()
        skips_padding = taken_share < 1
        if skips_padding:
            arguments["order"] = {
                "pixels": Array.of(pixel_order(window, problem.batch, tasks.blocks, tasks.height)),
                "unordered": planner.scratch(table_shape, INT64),
                "taken_percent": int(100 * taken_share),
            }
        planner.call(
            planner.kernel(direct, gemm, window.rank, self.depth_block_taps > 0, skips_padding),
            tasks.total,
            windows=windows,
            weights=panels,
            out_channels=problem.out_channels,
            conversion=tiling.conversion(planner, layout, operands.zero_point, tasks.block),
            table=planner.scratch(table_shape, INT64),
            task=tasks.share(),
            streamed=x.strides[-2] * math.prod(window.strides) if streams else 0,
            **arguments,
        )
