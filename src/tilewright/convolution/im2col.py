"""The algorithm `im2col`, which pays for a copy of each window to get one long, plain inner loop."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, Operands
from tilewright.convolution.geometry import Problem
from tilewright.convolution.windows import window_arguments
from tilewright.jit import INT64, Target
from tilewright.kernels.im2col import im2col
from tilewright.routines.matmul import packed
from tilewright.routines.tiling import choose_tiling, rows_in_cache, split_into_tasks
from tilewright.runtime.memory import ceil_div, odd_lines
from tilewright.runtime.planner import Planner

# To set up one pixel, to start one run of taps, and to copy one vector.
_PIXEL_CYCLES, _RUN_CYCLES, _VECTOR_CYCLES = 10, 4, 2


class Im2col(Algorithm):
    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        self.tiling = choose_tiling(target, problem.dtype, problem.pixels, problem.out_channels)
        self.row = odd_lines(problem.depth + target.lanes(problem.dtype), problem.dtype)
        self.block = rows_in_cache(target, self.row * problem.dtype.itemsize)

    def cost(self) -> Cost:
        problem, window = self.problem, self.problem.window
        run = window.taps[-1] if problem.groups == 1 and window.dilations[-1] == 1 else 1
        run_cycles = _RUN_CYCLES + _VECTOR_CYCLES * ceil_div(run * problem.channels, self.target.lanes(problem.dtype))
        gathering = problem.pixels * (_PIXEL_CYCLES + math.prod(window.taps) // max(run, 1) * run_cycles)
        arithmetic = problem.groups * (self.tiling.cycles(problem.depth) + gathering)
        blocks = ceil_div(problem.pixels, self.block)
        return self.blocked_cost(
            arithmetic, problem.weight_bytes, blocks, self.block * self.row * problem.dtype.itemsize
        )

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem, window, x = self.problem, self.problem.window, operands.x
        weights = packed(planner, operands.weights, self.tiling.width)
        epilogue, arguments = operands.bind(planner)
        # Tasks that share pixels each gather them, so there are no more tasks than it takes to occupy the threads.
        tasks = split_into_tasks(planner, self.tiling, problem.groups, problem.depth, self.block, each_thread=1)
        planner.call(
            planner.kernel(im2col, self.tiling.gemm(epilogue, problem.depth, problem.is_delicate), window.rank),
            tasks.total,
            weights=weights,
            out_channels=problem.out_channels,
            patches=planner.scratch((tasks.block, self.row), problem.dtype),
            out_rows=planner.scratch((tasks.block,), INT64),
            block=tasks.block,
            panels=tasks.panels,
            **window_arguments(problem, x, self.zeros(problem.channels)),
            **arguments,
        )
