"""The form of `depthwise` that multiplies a quantised layer's bytes as integers."""

from typing import Any

from tilewright.convolution.algorithm import NotApplicable
from tilewright.convolution.depthwise import SlidingTiles
from tilewright.convolution.problem import Problem
from tilewright.jit import INT32, RegisterTile, Target, products
from tilewright.kernels.convolution.integer_depthwise import IntegerDepthwiseOptions
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.routines.elementwise import copy, fill
from tilewright.routines.packing import PanelLayout, pack_panels
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open

# The taps of a line are unrolled, and their weights wait in registers.
_MOST_TAPS = 11
# The words of the columns between a window's taps are made too, whether or not any window reads them.
_MOST_SPACING = 8


class IntegerDepthwise(SlidingTiles):
    takes_integers = True

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        window = problem.window
        types = problem.number_format.types
        lanes = target.lanes(INT32)
        if not problem.quantisation or window.rank != 2 or (problem.channels, problem.out_channels) != (1, 1):
            raise NotApplicable("in integers it needs a quantised 2-D layer with one channel in each group")
        if problem.groups < lanes:
            raise NotApplicable(f"in integers it needs {lanes} channels, to fill a vector")
        if problem.has_open_depth or not 0 < min(window.taps) <= max(window.taps) <= _MOST_TAPS:
            raise NotApplicable(f"in integers it needs a fixed 1 to {_MOST_TAPS} taps on each axis")
        if max(window.strides[1], window.dilations[1]) > _MOST_SPACING:
            raise NotApplicable(f"in integers its stride and dilation may be at most {_MOST_SPACING}")
        if types.terms == 4 and not products.has_dot_products(target):
            raise NotApplicable("four taps in a lane need an instruction for dot products")

        self._channels = channels = problem.groups
        taps_down, taps = window.taps
        has_spare_term = taps_down % types.terms != 0
        self.tile_lines = 2 if has_spare_term and window.strides[0] == window.dilations[0] == 1 else 1
        block = min(target.vector_bytes, 1 << (int(channels).bit_length() - 1))
        # Two vectors of channels take half as many stores as one, which saved 6%. Four load too many words.
        vectors = 2 if block > lanes and ceil_div(channels, lanes) % 2 == 0 else 1
        self._options = IntegerDepthwiseOptions(
            types=types,
            taps=taps,
            stride=window.strides[1],
            dilation=window.dilations[1],
            words=ceil_div(taps_down, types.terms),
            tile=RegisterTile(target.depthwise_pixels // vectors, vectors),
            block=block,
            ragged=channels % lanes != 0,
        )
        self.tile_pixels = self._tile_pixels()

    def _tile_pixels(self) -> int:
        """Lines are cut into equal tiles, whose words take a third of L1 at most."""
        options = self._options
        width = self.problem.window.out_size[1]
        pixel_bytes = options.words * options.stride * options.block * INT32.itemsize
        most = round_up(max(self.target.l1_bytes // 3 // pixel_bytes, 1), options.tile.rows)
        if is_open(width) or width == 0:
            return most
        return round_up(ceil_div(int(width), ceil_div(int(width), most)), options.tile.rows)

    @property
    def _columns(self) -> int:
        """The columns of input under a tile."""
        options = self._options
        return (self.tile_pixels - 1) * options.stride + (options.taps - 1) * options.dilation + 1

    def tile_cycles(self) -> float:
        options = self._options
        target = self.target
        lanes = target.lanes(INT32)
        number_format = self.problem.number_format
        blocks = ceil_div(self._channels, options.block)
        word_cycles = options.types.terms * target.timings.depthwise_term_cycles
        words = options.words * self._columns * target.vector_bytes // lanes
        interleaving = blocks * (target.timings.depthwise_block_cycles + words * word_cycles)
        multiplying = options.words * options.taps * number_format.multiply_cycles(target)
        sums = self.tile_lines * self.tile_pixels * ceil_div(self._channels, lanes)
        return interleaving + sums * (multiplying + number_format.finishing_cycles(target))

    def options(self, epilogue: EpilogueOptions) -> IntegerDepthwiseOptions:
        return self._options._replace(epilogue=epilogue)

    def record(self, planner: Planner, weights: Array, zero_point: Array | None) -> dict[str, Any]:
        assert zero_point is not None
        options = self._options
        # The last vector of a ragged layer reads past its block, and so the last column past itself.
        words_shape = (options.words, self._columns + 1, options.block)
        return {
            "window": self.problem.window.arguments(),
            "tile_shape": (self.tile_lines, self.tile_pixels),
            "channels": self._channels,
            "weights": self.problem.number_format.pack(planner, self._layout(weights)),
            "zero_point": zero_point.view((1,)),
            "words": planner.scratch(words_shape, INT32),
        }

    def _layout(self, weights: Array) -> PanelLayout:
        """Panels [line of the tile, panel, (word, tap, term), channel]. The second line's weights lie a term lower."""
        options = self._options
        lines = self.tile_lines
        channels = self._channels
        terms = options.types.terms
        taps_down = self.problem.window.taps[0]
        width = options.tile.vectors * self.target.lanes(INT32)

        def write(planner: Planner, out: Array) -> None:
            filters = weights.view((channels, 1, taps_down, options.taps)).transposed((1, 2, 3, 0))
            padded = planner.empty((lines, options.words * terms, options.taps, channels), weights.dtype)
            fill(planner, padded)
            for down in range(lines):
                copy(planner, filters, padded.sliced(0, down, down + 1).sliced(1, down, down + taps_down))
            by_word = padded.view((lines, options.words, terms, options.taps, channels))
            pack_panels(planner, by_word.transposed((0, 1, 3, 2, 4)), out)

        outer = (lines, ceil_div(channels, width))
        depth_axes = (options.words, options.taps, terms)
        return PanelLayout(weights, ("depthwise", lines, width), outer, depth_axes, width, weights.dtype, write)
