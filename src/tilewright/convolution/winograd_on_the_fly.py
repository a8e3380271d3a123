"""The forms of `winograd4` for small maps, where the time goes on reading the transformed weights.

They store the weights transformed along the height only, at half the size or less. The inner loop does the width.
"""

from typing import Any

from tilewright.convolution.algorithm import NotApplicable
from tilewright.convolution.problem import Problem
from tilewright.convolution.winograd import Winograd, transform_kernels
from tilewright.jit import RegisterTile, Target
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.routines.packing import converted
from tilewright.routines.tiling import Tiling
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

_OUTPUTS = 4
# Beside its sums, the inner loop holds the taps, two partial results and two constants. Each tap past three
# brings a constant too.
_SPARE_REGISTERS = 7


class OnTheFly(Winograd):
    on_the_fly = True

    def __init__(self, problem: Problem, target: Target, outputs_down: int) -> None:
        if not problem.number_format.is_plain or problem.channels % target.lanes(problem.float_type):
            raise NotApplicable("it multiplies floats, in whole vectors of channels")
        if problem.has_open_depth or problem.has_open_out_channels:
            raise NotApplicable("it needs weights of a fixed shape")
        super().__init__(problem, target, _OUTPUTS, outputs_down)

    def _tiling(self, patches: int) -> Tiling:
        """The lowest register tile that needs no more tiles than the tallest. Each patch takes a row of points."""
        timings = self.target.timings
        side = self.scheme.patch[1]
        taps = self.scheme.taps[1]
        spare = _SPARE_REGISTERS + 2 * max(taps - 3, 0)
        tallest = max((self.target.registers - spare) // side, 1)
        usual = max(typical(patches), 1)
        height = ceil_div(usual, ceil_div(usual, tallest))
        # Each point takes about one instruction to transform, and each multiply-add loads its own pixel.
        multiplying = (height + 1) * side / timings.multiply_adds
        loading = (height * side + taps) / timings.loads_per_cycle
        step_cycles = max(multiplying, loading) * timings.winograd_on_the_fly_slowdown
        columns = self.problem.out_channels
        tile = RegisterTile(height, 1)
        return Tiling(self.number_format, tile, patches, columns, self.lanes, step_cycles, timings.finishing_cycles)

    def _stored_taps(self) -> tuple[int, int]:
        return self.scheme.patch[0], self.scheme.taps[1]

    def _block(self) -> int:
        """The patches of one task. One row of their points is read for each panel, so the row must stay in L2."""
        row_bytes = self.scheme.patch[1] * self.depth * self.dtype.itemsize
        return min(super()._block(), max(self.target.l2_bytes * 2 // 3 // row_bytes, self.tiling.tile.rows))

    def _multiplying_cycles(self) -> float:
        tiling = self.tiling
        rows, side = self.scheme.patch
        phases_in_rows = int(self.phases.spans.numpy()[::side, 1].sum())
        steps = phases_in_rows * self.depth // len(self.phases.starts)
        storing = tiling.finishing_cycles * rows * side * tiling.tile.rows
        return tiling.tiles * tiling.panels * (steps * tiling.step_cycles + storing)

    def _points_record(
        self, planner: Planner, weights: Array, plain_panels: Array | None, block: int
    ) -> dict[str, Any]:
        """The fields of the kernel's `WeightsOnTheFly`."""
        height = self.tiling.tile.rows
        rows, side = self.scheme.patch
        shape = (rows, ceil_div(block, height), self.depth // self.lanes, side, height, self.lanes)
        values = planner.scratch(shape, self.dtype)
        return {"weights": self._transformed_down(planner, weights), "spans": self.phases.spans, "values": values}

    def _transformed_down(self, planner: Planner, weights: Array) -> Array:
        """[group, panel, point down, depth, tap across, lane]"""
        problem = self.problem
        scheme = self.scheme
        down, across = self.scheme.taps
        outer = (problem.groups, self.tiling.panels)
        only_down = Scheme((scheme.outputs[0], 1), (down, 1))

        def transform(planner: Planner, out: Array) -> None:
            kernels = planner.empty((*outer, self.slots, down, problem.channels, across, self.lanes), self.dtype)
            floats = converted(planner, weights, self.dtype)
            self._pack_by_phase(planner, floats, kernels.transposed((0, 1, 2, 3, 5, 4, 6)))
            transform_kernels(planner, only_down, kernels, out)

        shape = (*outer, scheme.patch[0], self.depth, across, self.lanes)
        form = ("transformed down", scheme, self.window.strides, self.lanes)
        return planner.prepare(weights, form, shape, transform, self.dtype)
