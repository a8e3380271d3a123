"""The algorithms `winograd2`, `winograd4` and `winograd6`, which trade multiplications for transforms."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.geometry import Problem, Window
from tilewright.convolution.phases import phases_of
from tilewright.jit import INT64, Target
from tilewright.kernels.winograd import TABLE_COLUMNS, Scheme, products_stride, winograd, winograd_weights
from tilewright.routines.elementwise import fill
from tilewright.routines.matmul import pack_panels
from tilewright.routines.tiling import choose_tiling, split_into_tasks
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.memory import CACHE_LINE, ceil_div, odd_lines, round_up
from tilewright.runtime.planner import Planner

# To transform one vector of one point: its load and store, and a part that grows as the patch outgrows the registers.
_POINT_CYCLES, _SPILL_CYCLES = 1.2, 0.1
# Finding a patch's pixels, and testing them against the padding, takes as long as this many more vectors.
_SET_UP_VECTORS = 1.5
# Transforming back 64 channels at a time, and not 16, was 5% faster. More gained nothing.
_SWEEP_CHANNELS = 64
# The rounding error grows about threefold with each further pair of points on an axis.
_MOST_POINTS, _MOST_ACCURATE_POINTS = 8, 36
# It also grows with the root of the channels. Large patches reach 2e-5 first, though winograd6 is allowed 1e-4.
_MOST_CHANNELS = {False: 8192, True: 512}
# Up to here, as in a network's first layer, even a large patch stays under 7e-6.
_FEW_CHANNELS = 16


class Winograd(Algorithm):
    transforms = True

    def __init__(self, problem: Problem, target: Target, outputs: int) -> None:
        super().__init__(problem, target)
        if not problem.depth:
            raise NotApplicable("the kernel is empty")
        self._axes = _arrange(problem.window, outputs)
        fields = {
            name: self._arranged(value, 0 if "padding" in name else 1)
            for name, value in ((field, getattr(problem.window, field)) for field in Window.__match_args__)
        }
        self.window = window = Window(**fields)
        down, across = map(ceil_div, window.taps[1:], window.strides[1:])
        self.scheme = Scheme((outputs if down > 1 else 1, outputs if across > 1 else 1), (down, across))
        self.phases = phases_of(self.scheme, window.taps[1:], window.strides[1:])
        self.slots = len(self.phases.starts) * window.taps[0]
        axes = zip(window.out_size[1:], self.scheme.outputs, window.dilations[1:])
        self.patches = tuple(ceil_div(size, m * dilation) * dilation for size, m, dilation in axes)
        count = problem.batch * window.out_size[0] * math.prod(self.patches)
        self.tiling = choose_tiling(target, problem.dtype, count, problem.out_channels, may_narrow=True)
        self.depth, self.lanes = self.slots * problem.channels, target.lanes(problem.dtype)
        self.weight_bytes = (
            self.scheme.points * self.depth * self.tiling.panels * self.tiling.width * problem.dtype.itemsize
        )
        self.sweep = max(1, min(self.tiling.panels, _SWEEP_CHANNELS // self.tiling.width))
        self.patch_bytes = self.scheme.points * (self.depth + self.sweep * self.tiling.width) * problem.dtype.itemsize
        self.block = self._block()
        is_large = self.scheme.points > _MOST_ACCURATE_POINTS
        if problem.dtype.itemsize == 4 and self.depth > _MOST_CHANNELS[is_large and outputs != 6]:
            raise NotApplicable(f"its rounding error over {self.depth} channels would pass what is promised")
        self.is_accurate = problem.dtype.itemsize > 4 or not (
            is_large and self.depth > _FEW_CHANNELS or problem.is_delicate
        )

    def _arranged(self, values: Shape, missing: int) -> Shape:
        return tuple(missing if axis is None else values[axis] for axis in self._axes)

    def _block(self) -> int:
        """The patches of one task. Each block reads all the weights, so large weights are worth a block beyond L2."""
        # On 256 channels, 64 patches were 7% faster as one block than as two. Blocks over 72 gained nothing.
        fitting = self.target.l2_bytes // 3 // self.patch_bytes
        return max(min(fitting, 48), 12 if self.weight_bytes <= 2 * self.target.l2_bytes else 72)

    def cost(self) -> Cost:
        problem, tiling, points = self.problem, self.tiling, self.scheme.points
        vectors_in = self.slots * (ceil_div(problem.channels, self.lanes) + _SET_UP_VECTORS)
        vectors_out = ceil_div(problem.out_channels, self.lanes)
        transforms = tiling.rows * (vectors_in + vectors_out) * (_POINT_CYCLES + _SPILL_CYCLES * points)
        depth = self.depth * self.phases.terms // (points * len(self.phases.starts))
        arithmetic, blocks = (
            problem.groups * points * (tiling.cycles(depth) + transforms),
            ceil_div(tiling.rows, self.block),
        )
        return self.blocked_cost(arithmetic, problem.groups * self.weight_bytes, blocks, self.block * self.patch_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem, tiling, scheme, dtype = self.problem, self.tiling, self.scheme, self.problem.dtype
        weights = self._transformed_weights(planner, operands.weights)
        x = operands.x.view((problem.batch, *self.window.size, operands.x.shape[-1]))
        epilogue, arguments = operands.bind(planner)
        arguments["row_steps"] = (operands.row_steps[0], *self._arranged(operands.row_steps[1:], 0))
        # Tasks that share patches each transform them, so there are no more tasks than it takes to occupy the threads.
        tasks = split_into_tasks(planner, tiling, problem.groups, scheme.points * self.depth, self.block, each_thread=1)
        line = CACHE_LINE // dtype.itemsize
        row = odd_lines(self.depth + -problem.channels % self.lanes, dtype)
        point = odd_lines(tasks.block * row, dtype)
        lookahead_lines = ceil_div(tiling.width, line * tasks.block // tiling.tile.rows)
        patch = products_stride(scheme, tiling.width, self.lanes)
        products = (tasks.block * patch, patch, tiling.width, 1)
        planner.call(
            planner.kernel(
                winograd, tiling.gemm(epilogue), scheme, problem.channels % self.lanes != 0, lookahead_lines
            ),
            tasks.total,
            x=x,
            zeros=self.zeros(problem.channels),
            weights=weights,
            patches=self.patches,
            phases=self.phases.starts_table,
            spans=self.phases.spans,
            channels=problem.channels,
            out_channels=problem.out_channels,
            insists_on_finite=planner.finite,
            transformed=planner.scratch((scheme.points, tasks.block, row), dtype, (point, row, 1)),
            table=planner.scratch((tasks.block, TABLE_COLUMNS), INT64),
            sweep=self.sweep,
            products=planner.scratch((self.sweep, tasks.block, scheme.points, tiling.width), dtype, products),
            block=tasks.block,
            panels=tasks.panels,
            **self.window.arguments(),
            **arguments,
        )

    def _transformed_weights(self, planner: Planner, weights: Array) -> Array:
        """[group, panel, point, depth, column]"""
        problem, scheme, width, taps = self.problem, self.scheme, self.tiling.width, self.window.taps
        panels, numbers = problem.groups * self.tiling.panels, problem.channels * width

        def transform(planner: Planner, out: Array) -> None:
            source = weights.view((problem.groups, *taps, *weights.shape[-2:]))
            shape = (problem.groups, self.tiling.panels, self.slots, *scheme.taps, problem.channels, width)
            plain, (_, down, across) = planner.empty(shape, problem.dtype), self.window.strides
            if down * across > 1:
                fill(planner, plain)
            for number, (row, column) in enumerate(self.phases.starts):
                phase = source.sliced(2, row, taps[1], down).sliced(3, column, taps[2], across)
                place = plain.sliced(2, number * taps[0], (number + 1) * taps[0])
                pack_panels(planner, phase, place.sliced(3, 0, phase.shape[2]).sliced(4, 0, phase.shape[3]))
            each = round_up(planner.share(panels * self.slots * numbers, scheme.points / 2), self.lanes)
            planner.call(
                planner.kernel(winograd_weights, problem.dtype, scheme),
                panels * self.slots * ceil_div(numbers, each),
                x=plain.view((panels, self.slots, *scheme.taps, numbers)),
                out=out.view((panels, scheme.points, self.slots, numbers)),
                each=each,
            )

        shape = (problem.groups, self.tiling.panels, scheme.points, self.depth, width)
        return planner.prepare(weights, (scheme, self.window.strides, width), shape, transform)


def _arrange(window: Window, outputs: int) -> tuple[int | None, ...]:
    """Which of the problem's axes are the kernel's depth, down and across. Only the last two are transformed."""
    runs = list(map(ceil_div, window.taps, window.strides))
    axes = zip(runs, window.strides, window.dilations)
    fits = [
        (stride == 1 or (stride, dilation) == (2, 1)) and run + outputs - 1 <= _MOST_POINTS
        for run, stride, dilation in axes
    ]
    if window.rank <= 3 and all(fits[-2:]) and max(runs[-2:]) > 1:
        return (None, None, *range(window.rank))[-3:]
    if window.rank == 2 and fits[1] and runs[1] > 1:
        return (0, None, 1)
    raise NotApplicable(
        f"it needs 2 to {_MOST_POINTS + 1 - outputs} taps on the last axes, in each phase of a stride of 1 or 2, "
        f"and this has taps {window.taps} with stride {window.strides}"
    )
