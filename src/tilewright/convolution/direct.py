"""The algorithm `direct`, which runs any problem."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, Operands
from tilewright.convolution.geometry import Problem
from tilewright.convolution.windows import window_arguments
from tilewright.jit import INT64, Target
from tilewright.kernels.direct import CORNER, direct
from tilewright.routines.matmul import packed
from tilewright.routines.tiling import choose_tiling, rows_in_cache, split_into_tasks, streams_input
from tilewright.runtime.memory import ceil_div
from tilewright.runtime.planner import Planner

# To find where one row of a tile reads one run of taps. It was fitted to layers of one input channel, on Zen 5.
_TAP_CYCLES = 1.5


class Direct(Algorithm):
    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        self.tiling = choose_tiling(target, problem.dtype, problem.pixels, problem.out_channels)
        # Neighbouring windows overlap, so a pixel brings about one stride's worth of new input.
        fresh = math.prod(map(min, problem.window.strides, problem.window.taps))
        self.block = rows_in_cache(target, fresh * problem.channels * problem.dtype.itemsize)

    def cost(self) -> Cost:
        problem, tiling, window = self.problem, self.tiling, self.problem.window
        runs = math.prod(window.taps[:-1] if problem.groups == 1 and window.dilations[-1] == 1 else window.taps)
        addressing = tiling.tiles * tiling.panels * tiling.tile.rows * runs * _TAP_CYCLES
        arithmetic = problem.groups * (tiling.cycles(problem.depth) + addressing)
        table_bytes = self.block * (CORNER + window.rank) * INT64.itemsize
        return self.blocked_cost(arithmetic, problem.weight_bytes, ceil_div(problem.pixels, self.block), table_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem, window, x = self.problem, self.problem.window, operands.x
        weights = packed(planner, operands.weights, self.tiling.width)
        epilogue, arguments = operands.bind(planner)
        tasks = split_into_tasks(planner, self.tiling, problem.groups, problem.depth, self.block)
        streams = problem.groups == 1 and streams_input(self.target, self.tiling, problem.depth)
        streamed = x.strides[-2] * math.prod(window.strides) if streams else 0
        planner.call(
            planner.kernel(direct, self.tiling.gemm(epilogue, problem.depth, problem.is_delicate), window.rank),
            tasks.total,
            weights=weights,
            out_channels=problem.out_channels,
            table=planner.scratch((CORNER + window.rank, tasks.block + self.target.lanes(INT64)), INT64),
            block=tasks.block,
            panels=tasks.panels,
            streamed=streamed,
            **window_arguments(problem, x, self.zeros(problem.channels)),
            **arguments,
        )
