"""The algorithm `direct`, which runs any problem."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.convolution.windows import windows_record
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.direct import CORNER, direct
from tilewright.routines.packing import PanelLayout
from tilewright.routines.tiling import (
    MOST_UNBROKEN_TERMS,
    choose_tiling,
    rows_in_cache,
    split_into_tasks,
    streams_input,
)
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open, typical

# Each block reads all the weights. With this many rows, using a weight takes longer than fetching it from memory.
_LEAST_ROWS_WITH_DEPTH_BLOCKS = 96
# Depth blocks take the taps one at a time. With fewer channels, the inner loop would then be too short.
_LEAST_CHANNELS = 32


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
        arithmetic = problem.groups * (tiling.cycles(problem.depth) + addressing - self.skipped_cycles())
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
        planner.call(
            planner.kernel(direct, gemm, window.rank, self.depth_block_taps > 0),
            tasks.total,
            windows=windows,
            weights=panels,
            out_channels=problem.out_channels,
            conversion=tiling.conversion(planner, layout, operands.zero_point, tasks.block),
            table=planner.scratch((CORNER + window.rank, tasks.block + self.target.lanes(INT64)), INT64),
            task=tasks.share(),
            streamed=x.strides[-2] * math.prod(window.strides) if streams else 0,
            **arguments,
        )
