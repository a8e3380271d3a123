"""The algorithm `stem`, for a network's first layer, which reads an image of a few channels in either layout."""

from typing import Any

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.jit import Target, products
from tilewright.kernels.convolution.stem import ImageOptions, stem
from tilewright.kernels.elementwise.interleave import FEW
from tilewright.routines.elementwise import as_rows, fill
from tilewright.routines.packing import PanelLayout, pack_panels
from tilewright.routines.tiling import MANY_ROWS, choose_tiling
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import maximum

# A vision transformer's patches have 14 to 32 pixels on a side. A block holds all the lines that a window spans.
_MOST_SPAN = 32
# The pixels of input in one line of a block. Wider images are cut into strips, which bounds the scratch.
_MOST_PIXELS = 1024


class Stem(Algorithm):
    """In floats it adds its terms in the order of `direct`, and so gives the same bits."""

    takes_integers = True
    takes_raw_input = True

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        window = problem.window
        number_format = problem.number_format
        if window.rank != 2 or problem.groups != 1 or not 0 < problem.channels <= FEW:
            raise NotApplicable(f"it needs 2 spatial axes, and one group of 1 to {FEW} input channels")
        if problem.has_open_depth:
            raise NotApplicable("the shape of its weights must be fixed")
        self._span = (window.taps[0] - 1) * window.dilations[0] + 1
        if not problem.depth or max(self._span, window.taps[1], *window.strides) > _MOST_SPAN:
            raise NotApplicable(f"its windows and strides must span 1 to {_MOST_SPAN} pixels")
        if window.dilations[1] != 1:
            raise NotApplicable("it takes no dilation on the last axis")
        if number_format.dtype != problem.dtype or number_format.rounds:
            raise NotApplicable("it multiplies floats as they are, and quantised pixels as integers")
        if number_format.types.terms == 4 and products.may_saturate(target):
            raise NotApplicable("its runs of bytes are too short to be guarded against saturation")
        self._run = round_up(window.taps[1] * problem.channels, number_format.types.terms)
        """The terms in one line of a window, filled up to whole steps of the sum."""
        tiling = choose_tiling(target, number_format, MANY_ROWS, problem.out_channels)
        self.tiling = tiling._replace(rows=window.out_size[1])

    def cost(self) -> Cost:
        problem = self.problem.typical()
        window = problem.window
        timings = self.target.timings
        tiling = self.tiling
        elements = window.strides[1] * window.out_size[1] * problem.channels
        vectors = ceil_div(elements, self.target.lanes(problem.float_type))
        copying = window.strides[0] * (timings.stem_line_cycles + vectors * timings.gather_vector_cycles)
        line = tiling._replace(rows=window.out_size[1]).cycles(window.taps[0] * self._run) + copying
        return Cost(self.target, problem.batch * window.out_size[0] * line, problem.weight_bytes, problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        window = problem.window
        number_format = problem.number_format
        layout = self._layout(operands.weights)
        panels = number_format.pack(planner, layout)
        image_options, image = self._image(planner, operands)
        epilogue, arguments = operands.bind(planner)
        block, padded_shape = self._block(planner)
        conversion = number_format.arguments(planner, layout, operands.zero_point, 0)
        if number_format.converts_rows:
            conversion["rows"] = planner.scratch(padded_shape, number_format.types.left)
        planner.call(
            planner.kernel(stem, self.tiling.gemm(epilogue), image_options, window.strides[1], self._run),
            problem.batch * ceil_div(window.out_size[0], block[0]) * ceil_div(window.out_size[1], block[1]),
            x=image,
            window=window.arguments(),
            weights=panels.view(panels.shape[1:]),
            conversion=conversion,
            block=block,
            padded=planner.scratch(padded_shape, problem.dtype),
            **arguments,
        )

    def _image(self, planner: Planner, operands: Operands) -> tuple[ImageOptions, dict[str, Any]]:
        """The options and the fields of the kernel's image. Planes and pixels are both read where they lie."""
        x = operands.x
        batch, height, width, _ = x.shape
        if x.strides[2] == 1:
            planes = x.transposed((0, 3, 1, 2))
        else:
            planes = as_rows(planner, x, (batch, 1, height, width * self.problem.channels))
        formula, numbers = operands.prologue
        fields = {f"number{position}": number.view((1,)) for position, number in enumerate(numbers)}
        padding = operands.padding_pixel(planner, 1)
        options = ImageOptions(
            x.dtype, self.problem.channels, planes.shape[1], formula, tuple(x.dtype for x in numbers)
        )
        return options, {"x": planes, "padding": padding, **fields}

    def _block(self, planner: Planner) -> tuple[tuple[int, int], tuple[int, int]]:
        """The lines and pixels of one task's output, and the shape of the scratch for its padded input."""
        problem = self.problem
        window = problem.window
        target = self.target
        usual = problem.typical()
        usual_height, usual_width = (max(size, 1) for size in usual.window.out_size)
        most_columns = _MOST_PIXELS // window.strides[1]
        strips = ceil_div(usual_width, most_columns)
        width = maximum(window.out_size[1], 1)
        columns = round_up(ceil_div(width, ceil_div(width, most_columns)), self.tiling.tile.rows)

        # A line has room for the last window's run, and for the vectors that its last copy spills.
        spare = self._run + (FEW + 1) * target.lanes(problem.float_type)
        spacing = window.strides[1] * problem.channels

        # Neighbouring blocks both copy the lines between them, so a block is as tall as an eighth of L2 allows.
        line_bytes = (usual_width // strips * spacing + spare) * problem.number_format.types.left.itemsize
        most_lines = max(target.l2_bytes // 8 // line_bytes // window.strides[0], 1)
        units = max(usual.batch, 1) * strips * usual_height
        lines = min(most_lines, planner.share(units, self.cost().arithmetic_cycles / units))
        lines = ceil_div(usual_height, ceil_div(usual_height, lines))
        return (lines, columns), ((lines - 1) * window.strides[0] + self._span, columns * spacing + spare)

    def _layout(self, weights: Array) -> PanelLayout:
        """Panels whose depth is [line of taps, run]. Zeros fill up each run."""
        _, lines, taps, channels, out_channels = weights.shape
        width = self.tiling.width
        layout = PanelLayout.of(weights, width)
        if taps * channels == self._run:
            return layout

        def write(planner: Planner, out: Array) -> None:
            fill(planner, out)
            used = out.sliced(3, 0, taps * channels)
            pack_panels(planner, weights, used.view((*layout.outer, lines, taps, channels, width)))

        return PanelLayout(weights, ("stem", width), layout.outer, (lines, self._run), width, weights.dtype, write)
