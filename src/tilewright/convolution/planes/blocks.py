"""What the forms for few channels share: the layer on three axes, and the layout of a block's input in scratch."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from tilewright.convolution.algorithm import Cost, NotApplicable, Operands
from tilewright.convolution.geometry import Window
from tilewright.convolution.planar import OnPlanes, flattened, shuffled_stride
from tilewright.convolution.problem import Problem
from tilewright.convolution.shared_tables import shared_table
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.planes.blocks import BlockOptions
from tilewright.kernels.convolution.planes.copying import RANK
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.routines.elementwise import as_rows
from tilewright.routines.tiling import MOST_UNBROKEN_TERMS
from tilewright.runtime.array import Array, Shape, dense_strides, is_always_one
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

# With more filters in a group, even the widest vector is half used by the kernels that lay them along it.
_MOST_FILTERS = 8


class InBlocks(OnPlanes):
    """An algorithm on planes that copies its input to scratch, block by block.

    As a `layout` of another form, it is given planes. Otherwise it is for few filters, and counts its reorders.
    """

    interleaves = True

    def __init__(self, problem: Problem, target: Target, is_layout: bool = False) -> None:
        super().__init__(problem, target)
        if problem.has_open_depth or problem.has_open_out_channels:
            raise NotApplicable("it needs weights of a fixed shape")
        if problem.out_channels > self.most_filters() and not is_layout:
            raise NotApplicable(f"it needs up to {self.most_filters()} output channels in each group")
        self._axes = _busy_axes(problem.window)
        if len(self._axes) > RANK:
            raise NotApplicable(f"it needs up to {RANK} spatial axes")
        self._is_layout = is_layout
        is_flat = problem.window.is_pointwise and not problem.interleaved
        self.window = (
            on_three_axes(flattened(problem.window), [0]) if is_flat else on_three_axes(problem.window, self._axes)
        )
        self.typical = problem.typical()
        self.out_size = typical(self.window.out_size)
        # The blocks follow from the shape of the weights, so `int` pins it if it is open.
        self._taps = tuple(map(int, self.window.taps))
        self.filters = int(problem.out_channels)
        reaches = [(taps - 1) * dilation for taps, dilation in zip(self._taps, self.window.dilations)]
        self.phases = tuple(min(stride, reach + 1) for stride, reach in zip(self.window.strides, reaches))
        self.halo = tuple(reach // stride for stride, reach in zip(self.window.strides, reaches))
        self.planes = int(problem.channels) * math.prod(self.phases)

    def most_filters(self) -> int:
        """With more filters in a group, the forms that lay them along the vector are faster."""
        return _MOST_FILTERS

    def padded_shape(self, lengths: Shape) -> Shape:
        """The scratch for an input of these `lengths`. Lines are copied and read in vectors, past their ends."""
        return (self.planes, *lengths[:-1], round_up(lengths[-1], self.lanes) + self.lanes)

    def copying_cycles(self, lengths: Shape) -> float:
        """The time to copy one block's input."""
        timings = self.target.timings
        stride = shuffled_stride(self.window)
        # An element that moves by itself takes as long as a whole vector.
        vector_cycles = stride * timings.planar_copy_cycles if stride else self.lanes * timings.gather_vector_cycles
        line_cycles = timings.planar_copy_cycles + ceil_div(lengths[2], self.lanes) * vector_cycles
        return self.planes * lengths[0] * (timings.planar_line_cycles + lengths[1] * line_cycles)

    def cost_of(self, image_cycles: float, weight_bytes: int, scratch_bytes: int) -> Cost:
        """The whole cost, given that of one group of one image."""
        problem = self.typical
        timings = self.target.timings
        cycles = problem.batch * problem.groups * image_cycles
        if problem.groups * problem.channels > 1 and not self._is_layout:
            cycles += problem.input_bytes * timings.reorder_cycles_per_byte
        if problem.interleaved:
            cycles += problem.pixels * problem.groups * self.filters * timings.gather_vector_cycles
        elif problem.groups * self.filters > 1 and not self._is_layout:
            cycles += problem.output_bytes * timings.reorder_cycles_per_byte
        return Cost(self.target, cycles, weight_bytes, problem.data_bytes, scratch_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        if not self.problem.interleaved:
            return super().lower(planner, operands)
        if self.problem.pixels * self.filters:
            x = operands.x.transposed((0, operands.x.rank - 1, *range(1, operands.x.rank - 1)))
            epilogue, out = operands.epilogue.bind(planner, operands.out, x, operands.weights)
            steps = [operands.row_steps[1 + axis] for axis in self._axes]
            steps = [operands.row_steps[0], *[0] * (RANK - len(steps)), *steps]
            self.call(planner, x, operands, epilogue, out | {"out_rows": {"first": operands.first_row, "steps": steps}})

    def call(
        self, planner: Planner, x: Array, operands: Operands, epilogue_options: EpilogueOptions, out: dict[str, Any]
    ) -> None:
        options = BlockOptions(
            self.problem.dtype, shuffled_stride(self.window), self.problem.interleaved, epilogue_options
        )
        x = as_rows(planner, x, (*x.shape[:2], *self.window.size))
        self.call_on_blocks(planner, x, operands, options, out)

    @abstractmethod
    def call_on_blocks(
        self, planner: Planner, x: Array, operands: Operands, options: BlockOptions, out: dict[str, Any]
    ) -> None:
        """`x` is [batch, channel, *space] on three axes, and `out` has the fields of a `BlockOutput`."""

    def blocks_record(self, x: Array, outputs: Shape) -> dict[str, Any]:
        """The fields of a kernel's `Blocks`."""
        return {
            "x": x,
            "window": self.window.arguments(),
            "channels": self.problem.channels,
            "phases": self.phases,
            "halo": self.halo,
            "outputs": outputs,
            "grid": tuple(map(ceil_div, self.window.out_size, outputs)),
        }

    def terms_record(self, weights: Array, padded_shape: Shape) -> dict[str, Any]:
        """The fields of a kernel's `Terms`."""
        weights = weights.view((weights.shape[0], *self._taps, *weights.shape[-2:]))
        window = self.window
        weight_strides = tuple(map(int, weights.strides[1:-1]))
        table = _table(self._taps, window.dilations, window.strides, self.phases, padded_shape, weight_strides)
        return {"weights": weights, "table": Array.of(table), "unbroken": MOST_UNBROKEN_TERMS}


@shared_table
def _table(
    taps: Shape, dilations: Shape, strides: Shape, phases: Shape, padded: Shape, weight_strides: Shape
) -> np.ndarray:
    """[term, (offset of its input, offset of its weight)], in the order of `direct`: by tap, and then by channel."""
    channels = padded[0] // math.prod(phases)
    *tap, channel = np.ogrid[tuple(map(slice, (*taps, channels)))]
    position, phase = zip(*(np.divmod(at * dilation, stride) for at, dilation, stride in zip(tap, dilations, strides)))
    input_strides = dense_strides((channels, *phases, *padded[1:]))
    inputs = sum(at * stride for at, stride in zip((channel, *phase, *position), input_strides))
    weights = sum(at * stride for at, stride in zip((*tap, channel), weight_strides))
    return np.stack([np.ravel(inputs), np.ravel(weights)], axis=1).astype(INT64)


def _busy_axes(window: Window) -> list[int]:
    """The axes but those of one element, so that a signal which is posed as a narrow image still fills vectors."""
    sizes = zip(window.size, window.taps, window.out_size)
    return [axis for axis, own in enumerate(sizes) if not all(map(is_always_one, own)) or window.padding[axis] != 0]


def on_three_axes(window: Window, axes: Sequence[int]) -> Window:
    """The window on these axes alone, behind as many axes of one element as make three."""
    values = []
    for field in fields(Window):
        filler = 0 if "padding" in field.name else 1
        values.append((*[filler] * (RANK - len(axes)), *(getattr(window, field.name)[axis] for axis in axes)))
    return Window(*values)
