"""The form of `depthwise` in strips, for 2-D layers whose groups are about one vector wide."""

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.kernels.convolution.strips import StripOptions, strips
from tilewright.routines.elementwise import reshaped
from tilewright.routines.packing import pack_panels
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
        if not counts:
            raise NotApplicable("a group's sums and weights do not fit the registers")

        def lanes_used(count: int) -> tuple[int, bool]:
            # One vector alone has too few sums to hide the latency of a multiply-add.
            vectors = ceil_div(count * out_channels, self._lanes)
            return ceil_div(groups, count) * vectors, vectors == 1

        count = min(counts, key=lanes_used)
        width = window.out_size[1]
        pixels = _TILE_PIXELS[0] if is_open(width) else min(_TILE_PIXELS, key=lambda each: round_up(int(width), each))
        geometry = (taps, window.strides[1], window.dilations[1], channels, out_channels)
        return StripOptions(problem.dtype, *geometry, count, pixels, ragged=groups % count != 0)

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
        step = max(
            products / timings.multiply_adds,
            loads / timings.loads_per_cycle,
            (products + loads) / timings.instructions_per_cycle,
            options.taps * timings.multiply_add_latency,
        )
        finishing = options.pixels * len(firsts) * timings.finishing_cycles
        tile = window.taps[0] * (timings.depthwise_line_cycles + options.channels * step) + finishing
        copied = min(window.strides[0], self._spans[0]) * options.input_pixels(width) * options.pitch(self._lanes)
        # Each vector is first fetched, which takes about as long as its copy.
        copying = 2 * (copied // self._lanes) * timings.gather_vector_cycles
        return ceil_div(width, options.pixels) * tile + copying

    def cost(self) -> Cost:
        problem = self.problem
        height, width = problem.window.out_size
        cycles = problem.batch * self._strips * height * self._line_cycles(width)
        return Cost(self.target, cycles, problem.weight_bytes, problem.data_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        options = self._options
        weights = self._packed(planner, operands.weights)
        epilogue, arguments = operands.bind(planner)
        height, width = problem.window.out_size
        across = maximum(ceil_div(width, _MOST_COLUMNS), 1)
        columns = round_up(maximum(ceil_div(width, across), 1), options.pixels)
        lines = problem.batch * ceil_div(width, columns) * self._strips * height
        each = planner.share(lines, self._line_cycles(typical(columns)))
        ring_shape = (self._spans[0], options.input_pixels(columns), options.pitch(self._lanes))
        planner.call(
            planner.kernel(strips, options._replace(epilogue=epilogue)),
            ceil_div(lines, each),
            x=operands.x,
            window=problem.window.arguments(),
            weights=weights,
            ring=planner.scratch(ring_shape, problem.dtype),
            columns=columns,
            each=each,
            **arguments,
        )

    def _packed(self, planner: Planner, weights: Array) -> Array:
        """[strip, line of taps, channel, tap, output channel of the strip]"""
        groups, lines, taps, channels, out_channels = weights.shape
        shape = (self._strips, lines, channels, taps, self._options.width)

        def pack(planner: Planner, out: Array) -> None:
            source = weights.transposed((1, 3, 2, 0, 4))
            source = reshaped(planner, source, (1, lines, channels, taps, groups * out_channels))
            pack_panels(planner, source, out.view((1, *shape)))

        return planner.prepare(weights, ("strips", self._options.width), shape, pack)
