"""The form of `depthwise` in strips, for 2-D layers whose groups are about one vector wide."""

from typing import Any

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.jit import FLOAT32, INT16, Target
from tilewright.kernels.convolution.strips import StripOptions, strips
from tilewright.routines.elementwise import reshaped
from tilewright.routines.formats.scaled_int16 import ScaledInt16, balance_table
from tilewright.routines.packing import PanelLayout, pack_panels
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, maximum, typical

# With wider groups, the register tile has enough multiply-adds for each load.
_MOST_CHANNELS = 32
# The ring holds all that a window spans.
_MOST_SPAN = 32
# Wider maps are cut into pieces, which bounds the ring.
_MOST_COLUMNS = 128
# Maps of 7, 14, 28 or 56 pixels fit tiles of 7 exactly.
_TILE_PIXELS = (8, 7)


class Strips(Algorithm):
    takes_integers = True

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        window = problem.window
        self._lanes = lanes = target.lanes(problem.dtype)
        if window.rank != 2 or is_open(problem.groups, problem.depth, problem.out_channels) or problem.has_open_depth:
            raise NotApplicable("it needs 2 spatial axes, and weights of a fixed shape")
        is_narrow = 1 < problem.channels <= _MOST_CHANNELS and lanes // 2 <= problem.out_channels <= _MOST_CHANNELS
        if problem.groups == 1 or problem.has_open_out_channels or not is_narrow:
            raise NotApplicable(f"it needs several groups of {lanes // 2} to {_MOST_CHANNELS} channels")
        self._spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(window.taps, window.dilations)]
        if not problem.depth or max(*self._spans, *window.strides) > _MOST_SPAN:
            raise NotApplicable(f"its windows and strides must span 1 to {_MOST_SPAN} pixels")
        self._is_scaled = isinstance(problem.number_format, ScaledInt16)
        if problem.quantisation or not (problem.number_format.is_plain or self._is_scaled):
            raise NotApplicable("it multiplies only floats, as they are or scaled to int16")
        if not problem.number_format.fills_steps(problem.channels):
            raise NotApplicable("it multiplies int16 in pairs of channels")
        self._options = self._choose_options()

    def _choose_options(self) -> StripOptions:
        """The strip that leaves the fewest lanes idle, and the tile that leaves the fewest pixels idle."""
        problem = self.problem
        window = problem.window
        groups, channels, out_channels = map(int, (problem.groups, problem.channels, problem.out_channels))
        taps = int(window.taps[1])
        # Beside the sums lie one vector's weights, and the inputs of the two groups that it may serve.
        most_vectors = (self.target.registers - taps - 2) // max(_TILE_PIXELS)
        counts = range(1, min(most_vectors * self._lanes // out_channels, groups) + 1)
        # In int16 the vectors take turns, and each tap of each pixel has a sum.
        if not counts or (self._is_scaled and (max(_TILE_PIXELS) + 1) * taps + 2 > self.target.registers):
            raise NotApplicable("a group's sums and weights do not fit the registers")

        def lanes_used(count: int) -> tuple[int, bool]:
            # One vector alone has too few sums to hide the latency of a multiply-add.
            vectors = ceil_div(count * out_channels, self._lanes)
            return ceil_div(groups, count) * vectors, vectors == 1

        count = min(counts, key=lanes_used)
        width = window.out_size[1]
        pixels = _TILE_PIXELS[0] if is_open(width) else min(_TILE_PIXELS, key=lambda each: round_up(int(width), each))
        geometry = (taps, window.strides[1], window.dilations[1], channels, out_channels)
        return StripOptions(problem.dtype, *geometry, count, pixels, groups % count != 0, self._is_scaled)

    @property
    def _strips(self) -> int:
        return ceil_div(self.problem.groups, self._options.groups)

    def _line_cycles(self, width: int) -> float:
        """The time of one strip on one line of so many output pixels."""
        options = self._options
        window = self.problem.window
        timings = self.target.timings
        firsts = range(0, options.width, self._lanes)
        products = options.pixels * options.taps * len(firsts)
        columns = min(options.input_pixels(options.pixels), options.pixels * options.taps)
        loads = sum(options.taps + columns * len(options.groups_under(first, self._lanes)) for first in firsts)
        number_format = self.problem.number_format
        step = max(
            products * number_format.multiply_cycles(self.target),
            loads / timings.loads_per_cycle,
            (products + loads) / timings.instructions_per_cycle,
            options.taps * timings.multiply_add_latency,
        )
        finishing = options.pixels * len(firsts) * timings.finishing_cycles
        line = timings.depthwise_line_cycles + options.channels // number_format.types.terms * step
        # Each vector is first fetched, which takes about as long as its copy.
        fetching = options.pitch(self._lanes) // self._lanes * timings.gather_vector_cycles
        copying = fetching
        starting = 0.0
        if self._is_scaled:
            line += products * timings.scaled_finishing_cycles / 2
            copying = options.groups * number_format.conversion_cycles(self.target, options.channels)
            starting = options.groups * timings.scaling_line_cycles
        filling = starting + options.input_pixels(width) * (fetching + copying)
        # The first line of windows, and often the last, leaves out the taps that lie in the padding.
        padded_lines = typical(window.padding[0]) * (2 if window.strides[0] == 1 else 1) / window.dilations[0]
        lines = max(window.taps[0] - padded_lines / max(typical(window.out_size[0]), 1), 1)
        tile = lines * line + finishing
        return ceil_div(width, options.pixels) * tile + min(window.strides[0], self._spans[0]) * filling

    def cost(self) -> Cost:
        problem = self.problem
        height, width = problem.window.out_size
        cycles = problem.batch * self._strips * height * self._line_cycles(width)
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        options = self._options
        epilogue, arguments = operands.bind(planner)
        height, width = problem.window.out_size
        across = maximum(ceil_div(width, _MOST_COLUMNS), 1)
        columns = round_up(maximum(ceil_div(width, across), 1), options.pixels)
        lines = problem.batch * ceil_div(width, columns) * self._strips * height
        each = planner.share(lines, self._line_cycles(typical(columns)))
        record = self._scaled_products if self._is_scaled else self._float_products
        planner.call(
            planner.kernel(strips, options._replace(epilogue=epilogue)),
            ceil_div(lines, each),
            x=operands.x,
            window=problem.window.arguments(),
            products=record(planner, operands.weights, options.input_pixels(columns)),
            columns=columns,
            each=each,
            **arguments,
        )

    def _float_products(self, planner: Planner, weights: Array, ring_pixels: int) -> dict[str, Any]:
        """The fields of the kernel's record `products`, in floats."""
        groups, lines, taps, channels, out_channels = weights.shape
        shape = (self._strips, lines, channels, taps, self._options.width)

        def pack(planner: Planner, out: Array) -> None:
            source = weights.transposed((1, 3, 2, 0, 4))
            source = reshaped(planner, source, (1, lines, channels, taps, groups * out_channels))
            pack_panels(planner, source, out.view((1, *shape)))

        return {
            "weights": planner.prepare(weights, ("strips", self._options.width), shape, pack),
            "ring": planner.scratch((self._spans[0], ring_pixels, self._options.pitch(self._lanes)), weights.dtype),
        }

    def _scaled_products(self, planner: Planner, weights: Array, ring_pixels: int) -> dict[str, Any]:
        """The fields of the kernel's record `products`, in int16."""
        problem = self.problem
        options = self._options
        number_format = problem.number_format
        terms = number_format.types.terms
        layout = PanelLayout.of(weights, round_up(options.out_channels, self._lanes))
        rows, width = number_format.panel_shape(layout.depth, layout.width)
        shape = (self._strips, rows // terms, terms * options.width)

        def pack(planner: Planner, out: Array) -> None:
            # Each group is scaled as a panel of its own. The panels' used columns are then laid side by side.
            panels = planner.empty((*layout.outer, rows, width), INT16)
            number_format.write_panels(planner, layout, panels)
            words = panels.view((problem.groups, rows // terms, terms * width))
            used = words.sliced(2, 0, terms * options.out_channels).transposed((1, 0, 2))
            source = reshaped(planner, used, (1, rows // terms, problem.groups * terms * options.out_channels))
            pack_panels(planner, source, out.view((1, *shape)))

        ring_shape = (self._spans[0], ring_pixels, options.groups, options.group_pitch(self._lanes))
        return {
            "weights": planner.prepare(weights, ("scaled strips", options.width), shape, pack, INT16),
            "balance": balance_table(layout),
            "ring": planner.scratch(ring_shape, INT16),
            "scales": planner.scratch((self._spans[0], options.groups, ring_pixels), FLOAT32),
        }
