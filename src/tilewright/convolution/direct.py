"""The algorithm `direct`, which runs any problem."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.convolution.windows import windows_record
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.direct import CORNER, direct
from tilewright.routines.packing import conversion, panels_for
from tilewright.routines.tiling import MOST_WHOLE_TERMS, choose_tiling, rows_in_cache, split_into_tasks, streams_input
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open

# Each block reads all the weights. With this many rows, using a weight takes longer than fetching it from memory.
_LEAST_ROWS_IN_PASSES = 96
# Passes take the taps one at a time, which would leave fewer channels too short an inner loop.
_LEAST_CHANNELS = 32


class Direct(Algorithm):
    takes_integers = True

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        self.check_types()
        self.tiling = choose_tiling(target, problem.arithmetic, problem.pixels, problem.out_channels)
        # Neighbouring windows overlap, so a pixel brings about one stride's worth of new input.
        fresh = math.prod(map(min, problem.window.strides, problem.window.taps))
        self.block = rows_in_cache(target, fresh * problem.channels * problem.arithmetic.types.pixels.itemsize)
        self.taps_in_pass = self._taps_in_pass()
        if self.taps_in_pass:
            self.block = max(self.block, _LEAST_ROWS_IN_PASSES)

    def _taps_in_pass(self) -> int:
        """The taps summed in one pass, or 0 for all at once. Passes are for a panel too large to stay in L2."""
        problem = self.problem
        l2_bytes = self.target.l2_bytes
        if problem.types is not None or is_open(problem.depth):
            return 0
        if not _LEAST_CHANNELS <= problem.channels < problem.depth <= MOST_WHOLE_TERMS:
            return 0
        taps = int(math.prod(problem.window.taps))
        tap_bytes = int(problem.channels) * self.tiling.width * problem.dtype.itemsize
        if taps * tap_bytes <= l2_bytes // 4:
            return 0
        return ceil_div(taps, ceil_div(taps, max(l2_bytes // 8 // tap_bytes, 1)))

    def check_types(self) -> None:
        problem = self.problem
        types = self.problem.arithmetic.types
        if types.pixels.itemsize != problem.dtype.itemsize or (problem.depth and problem.channels % types.terms):
            raise NotApplicable("it multiplies pixels as they lie in memory, and bytes in groups of 4 channels")

    def cost(self) -> Cost:
        problem = self.problem
        tiling = self.tiling
        window = self.problem.window
        runs = math.prod(window.taps[:-1] if problem.groups == 1 and window.dilations[-1] == 1 else window.taps)
        addressing = tiling.tiles * tiling.panels * tiling.tile.rows * runs * self.target.timings.tap_cycles
        arithmetic = problem.groups * (tiling.cycles(problem.depth) + addressing)
        table_bytes = self.block * (CORNER + window.rank) * INT64.itemsize
        return self.blocked_cost(arithmetic, problem.weight_bytes, ceil_div(problem.pixels, self.block), table_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        window = self.problem.window
        tiling = self.tiling
        x = operands.x
        panels = panels_for(planner, operands.weights, tiling)
        epilogue, arguments = operands.bind(planner)
        tasks = split_into_tasks(planner, tiling, problem.groups, problem.depth, self.block)
        streams = problem.groups == 1 and streams_input(self.target, tiling, problem.depth)
        windows = windows_record(planner, problem, operands)
        if self.taps_in_pass:
            windows["run"] = 1
            sums = planner.scratch((tasks.block, tiling.width), problem.dtype)
            arguments["passes"] = {"taps": self.taps_in_pass, "sums": sums}
        planner.call(
            planner.kernel(direct, tiling.gemm(epilogue, problem.depth), window.rank, self.taps_in_pass > 0),
            tasks.total,
            windows=windows,
            weights=panels.weights,
            out_channels=problem.out_channels,
            conversion=conversion(planner, tiling, panels, operands.zero_point, tasks.block, problem.depth),
            table=planner.scratch((CORNER + window.rank, tasks.block + self.target.lanes(INT64)), INT64),
            task=tasks.share(),
            streamed=x.strides[-2] * math.prod(window.strides) if streams else 0,
            **arguments,
        )
