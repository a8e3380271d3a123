"""The algorithm `im2col`, which pays for a copy of each window to get one long, plain inner loop."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.convolution.windows import windows_record
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.im2col import copied_lanes, im2col
from tilewright.routines.packing import PanelLayout
from tilewright.routines.tiling import choose_tiling, rows_in_cache, split_into_tasks
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div


class Im2col(Algorithm):
    takes_integers = True

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        if problem.quantisation and problem.number_format.has_float_sums:
            raise NotApplicable("it multiplies quantised pixels as integers")
        if not problem.number_format.is_plain and not problem.depth:
            raise NotApplicable("the kernel is empty")
        self.tiling = choose_tiling(target, problem.number_format, problem.pixels, problem.out_channels)
        self.row = odd_lines(problem.depth + target.lanes(problem.dtype), problem.dtype)
        number_format = problem.number_format
        converted_bytes = problem.depth * number_format.types.left.itemsize if number_format.converts_rows else 0
        self.row_bytes = self.row * problem.dtype.itemsize + converted_bytes
        self.block = rows_in_cache(target, self.row_bytes)

    def cost(self) -> Cost:
        problem = self.problem
        window = self.problem.window
        timings = self.target.timings
        run = window.taps[-1] if problem.groups == 1 and window.dilations[-1] == 1 else 1
        vectors = ceil_div(run * problem.channels, copied_lanes(self.target, problem.dtype))
        run_cycles = timings.gather_run_cycles + timings.gather_vector_cycles * vectors
        gathering = timings.gather_pixel_cycles + math.prod(window.taps) // max(run, 1) * run_cycles
        converting = problem.number_format.conversion_cycles(self.target, problem.depth)
        arithmetic = problem.groups * (self.tiling.cycles(problem.depth) + problem.pixels * (gathering + converting))
        blocks = ceil_div(problem.pixels, self.block)
        return self.blocked_cost(arithmetic, problem.weight_bytes, blocks, self.block * self.row_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        tiling = self.tiling
        layout = PanelLayout.of(operands.weights, tiling.width)
        panels = problem.number_format.pack(planner, layout)
        epilogue, arguments = operands.bind(planner)
        # Tasks that share pixels each gather them, so there are no more tasks than it takes to occupy the threads.
        tasks = split_into_tasks(planner, tiling, problem.groups, problem.depth, self.block, each_thread=1)
        planner.call(
            planner.kernel(im2col, tiling.gemm(epilogue, problem.depth), problem.window.rank),
            tasks.total,
            windows=windows_record(planner, problem, operands),
            weights=panels,
            out_channels=problem.out_channels,
            conversion=tiling.conversion(planner, layout, operands.zero_point, tasks.block),
            patches=planner.scratch((tasks.block, self.row), problem.dtype),
            row_numbers=planner.scratch((tasks.block,), INT64),
            task=tasks.share(),
            **arguments,
        )
