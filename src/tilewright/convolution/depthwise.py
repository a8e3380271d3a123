"""The algorithm `depthwise`, for groups that are too small to fill a register tile."""

import math
from typing import Any

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.geometry import Problem
from tilewright.jit import Target
from tilewright.kernels.depthwise import PIXELS, RUN, Stencil, depthwise
from tilewright.kernels.epilogue import Epilogue
from tilewright.routines.elementwise import reshaped
from tilewright.routines.matmul import packed
from tilewright.runtime.array import Array
from tilewright.runtime.memory import ceil_div
from tilewright.runtime.planner import Planner

# With more channels in a group, the register tile is always the better loop.
_MOST_CHANNELS = 32
# To start and store one tile, and to start one line of taps.
_TILE_CYCLES, _LINE_CYCLES = 20, 3
# To test and load one input vector.
_LOAD_CYCLES = 1.4


class Depthwise(Algorithm):
    def __init__(self, problem: Problem, target: Target) -> None:
        if problem.channels != 1 and (problem.groups == 1 or not 0 < problem.channels <= _MOST_CHANNELS):
            raise NotApplicable(
                f"it needs 1 input channel in each group, or several groups of up to {_MOST_CHANNELS}, "
                f"and this has groups={problem.groups} of {problem.channels}"
            )
        super().__init__(problem, target)
        window, lanes, group = problem.window, target.lanes(problem.dtype), (problem.channels, problem.out_channels)
        self.groups_in_vector = lanes // max(group) if problem.groups > 1 and max(group) < lanes else 0
        if self.groups_in_vector:
            self.vectors, ragged = (
                ceil_div(problem.groups, self.groups_in_vector),
                problem.groups % self.groups_in_vector,
            )
        else:
            self.vectors, ragged = problem.groups * ceil_div(problem.out_channels, lanes), problem.out_channels % lanes
        last = (window.taps[-1], window.strides[-1], window.dilations[-1])
        self.stencil = Stencil(problem.dtype, window.rank, *last, group if self.groups_in_vector else None, ragged != 0)
        self.tiles = problem.batch * math.prod(window.out_size[:-1]) * ceil_div(window.out_size[-1], PIXELS)

    def tile_cycles(self) -> float:
        problem, (taps, stride, dilation) = self.problem, self.stencil[2:5]
        run = min(taps, RUN)
        loads = min(PIXELS * run, (PIXELS - 1) * stride + (run - 1) * dilation + 1) * taps / max(run, 1)
        line = _LINE_CYCLES + max(PIXELS * taps / self.target.multiply_adds, loads * _LOAD_CYCLES)
        return self.vectors * (_TILE_CYCLES + math.prod(problem.window.taps[:-1]) * problem.channels * line)

    def cost(self) -> Cost:
        return Cost(self.tiles * self.tile_cycles(), self.problem.weight_bytes, self.problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        layer = self.arguments(planner, operands.weights)
        epilogue, arguments = operands.bind(planner)
        each = planner.share(self.tiles, self.tile_cycles())
        kernel = planner.kernel(depthwise, self.with_epilogue(epilogue))
        planner.call(kernel, ceil_div(self.tiles, each), x=operands.x, each=each, **layer, **arguments)

    def with_epilogue(self, epilogue: Epilogue) -> Stencil:
        return self.stencil._replace(epilogue=epilogue)

    def arguments(self, planner: Planner, weights: Array) -> dict[str, Any]:
        """What the kernel's class `Depthwise` declares."""
        problem, rank = self.problem, self.problem.window.rank
        # From [group, *taps, channel, out channel] to [group, *lines, channel, tap, out channel].
        weights = weights.transposed((*range(rank), rank + 1, rank, rank + 2))
        width = self.groups_in_vector * problem.out_channels or self.target.lanes(problem.dtype)
        if self.groups_in_vector:
            weights = weights.transposed((*range(1, rank + 2), 0, rank + 2))
            weights = reshaped(planner, weights, (1, *weights.shape[:-2], problem.groups * problem.out_channels))
        shape = (self.vectors, math.prod(problem.window.taps[:-1]), problem.channels, self.stencil.taps, width)
        return {
            "stencil": packed(planner, weights, width).view(shape),
            "groups": problem.groups,
            "channels": problem.channels,
            "out_channels": problem.out_channels,
            **problem.window.arguments(),
        }
