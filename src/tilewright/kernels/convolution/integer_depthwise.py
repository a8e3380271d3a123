"""A quantised 2-D depthwise layer in integers, with several taps in each lane of the sums.

The instructions for integer products add two or four terms to a lane, and a depthwise layer has only one channel to
give it. So the terms come from the lines of the window: a *word* holds one channel of one column, from `terms` lines.

A tile first interleaves its input into words, one block of channels at a time. The padding becomes words of the zero
point there, so the loop that multiplies tests no edge. An odd number of lines leaves a term spare, and with a stride
of 1 the same words then serve two lines of output: one by the weights (w0, w1, w2, 0), and one by (0, w0, w1, w2).
Words that hold nothing but padding, as most do on a map of a few lines, are left out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT32, UINT8, Builder, Index, RegisterTile, Value, View, products
from tilewright.jit.products import OperandTypes
from tilewright.kernels.convolution.sliding_tiles import TiledLayer, TileInput
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.loops import pieces
from tilewright.kernels.products.pack_integers import trailer
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import Sliding

# A window of up to so many lines seldom has a word of nothing but padding.
_FEW_LINES = 4


class IntegerDepthwiseOptions(NamedTuple):
    """`taps`, `stride` and `dilation` are those of the last axis."""

    types: OperandTypes
    taps: int
    stride: int
    dilation: int
    words: int
    """The words that cover one column of a tile's windows."""
    tile: RegisterTile
    """The sums in registers: neighbouring pixels of one line, by vectors of channels."""
    block: int
    """The channels that are interleaved together. It is a power of two, and no more than the layer has."""
    ragged: bool
    """Whether the last vector of channels is only partly used."""
    epilogue: EpilogueOptions = EpilogueOptions()

    @property
    def input_type(self) -> np.dtype:
        return UINT8

    @property
    def sums_type(self) -> np.dtype:
        return INT32

    @property
    def rank(self) -> int:
        return 2

    @property
    def skips_padding(self) -> bool:
        return self.words * self.types.terms > _FEW_LINES

    def layer(self, k: Builder) -> "IntegerDepthwiseLayer":
        return IntegerDepthwiseLayer(k, self)


class _Line(NamedTuple):
    """One line of a tile's output."""

    first_row: Index
    row_step: Index
    pixels: Value
    used_words: tuple[Index, Index]


class IntegerDepthwiseLayer(TiledLayer):
    def __init__(self, k: Builder, options: IntegerDepthwiseOptions) -> None:
        self.window = k.record("window", Sliding, 2)
        self.tile_shape = k.sizes("tile_shape", 2)
        self._channels = k.size("channels")
        weights = k.tensor("weights", options.types.weights, 4)
        self._zero_point = k.tensor("zero_point", UINT8, 1).load(0)
        words = k.scratch("words", INT32, 3)

        self._k = k
        self._options = options
        self._width = options.tile.vectors * k.target.lanes(INT32)
        depth = options.words * options.taps * options.types.terms
        self._weights = weights.restrided((0, 0, depth, self._width), (*weights.strides[:2], self._width, 1))
        """[line of the tile, panel, (word, tap, term), channel]"""
        self._words = words.restrided(words.shape, (words.strides[0], options.block, 1))
        """[word, column, channel of the block]"""
        self._padding_pixel = k.local(UINT8, options.block)
        self._padding_pixel.store(0, value=self._zero_point.splat(options.block))

    def tile(
        self, x: TileInput, position: Sequence[Value], out: Output, first_row: Index, steps: Sequence[Index]
    ) -> None:
        k = self._k
        options = self._options
        window = self.window
        lines = k.minimum(window.out_size[0] - position[0], self.tile_shape[0])
        pixels = k.minimum(window.out_size[1] - position[1], self.tile_shape[1])
        columns = (pixels - 1) * options.stride + (options.taps - 1) * options.dilation + 1
        corner = window.corner(position)
        used_words = self._used_words(corner[0], x.size[0])
        with k.loop(0, self._channels, options.block) as start:
            # The last block overlaps the one before it, and so needs no masks.
            first = k.minimum(start, self._channels - options.block)
            with k.when(start + options.block < self._channels):
                self._prefetch_weights(start + options.block, lines)
            with k.loop(*used_words) as word:
                self._interleave(x, corner, (window.taps[0] + lines - 1, columns), first, word)
            with k.loop(lines) as down, k.loop(start, first + options.block, self._width) as channel:
                words = self._words.shifted(0, 0, channel - first)
                line = _Line(first_row + down * steps[0], steps[1], pixels, used_words)
                self._multiply_line(words, self._weights[down, channel // self._width], out, line, channel)

    def _prefetch_weights(self, channel: Value, lines: Value) -> None:
        """Fetch the panels of the block from `channel` on. On small maps, that saves a tenth of the time."""
        k = self._k
        panels = self._weights.shifted(0, channel // self._width)
        length = self._options.block // self._width * panels.strides[1]
        with k.loop(lines) as down, k.loop(0, length, k.target.line_bytes // panels.dtype.itemsize) as place:
            panels[down].moved(place).prefetch()

    def _used_words(self, top: Value, height: Index) -> tuple[Index, Index]:
        """The range of the words that reach the input, for windows that start at its line `top`."""
        k = self._k
        options = self._options
        if not options.skips_padding:
            return 0, options.words
        dilation = self.window.dilations[0]
        lines_above = pieces(k.maximum(-top, 0), dilation)
        lines_to_end = pieces(k.maximum(height - top, 0), dilation)
        stop = k.minimum(pieces(lines_to_end, options.types.terms), options.words)
        return k.minimum(lines_above // options.types.terms, stop), stop

    def _interleave(
        self, x: TileInput, corner: Sequence[Value], size: tuple[Value, Value], channel: Value, word: Value
    ) -> None:
        """Write one word of each column, for a block of channels. The windows cover `size` from `corner` on."""
        k = self._k
        types = self._options.types
        block = self._options.block
        top, left = corner
        lines, columns = size
        start = k.minimum(k.maximum(-left, 0), columns)
        stop = k.maximum(k.minimum(x.size[1] - left, columns), start)
        sources = []
        for term in range(types.terms):
            number = word * types.terms + term
            row = top + number * self.window.dilations[0]
            exists = row.within(x.size[0]) & (number < lines)
            pixels = x.line([row]).shifted(left + start, channel)
            pixel_stride = k.select(exists, pixels.strides[0], 0)
            sources.append(pixels.where(exists, self._padding_pixel).restrided(pixels.shape, (pixel_stride, 1)))
        words = self._words[word]
        with k.loop(stop - start) as step:
            terms = [source.vector(step, 0, lanes=block) for source in sources]
            self._store_words(words[start + step], terms)
        with k.loop(columns - (stop - start)) as number:
            column = k.select(number < start, number, number + stop - start)
            self._store_words(words[column], [self._zero_point.splat(block)] * types.terms)

    def _store_words(self, out: View, terms: list[Value]) -> None:
        for number, vector in enumerate(products.interleaved_words(terms, self._options.types)):
            out.store(number * vector.lanes, value=vector)

    def _multiply_line(self, words: View, panel: View, out: Output, line: _Line, channel: Value) -> None:
        """Compute one panel's channels of one line."""
        k = self._k
        options = self._options
        types = options.types
        count = self._channels - channel if options.ragged else None
        offsets = self._offsets(panel, line.used_words)
        with k.loop(0, line.pixels, options.tile.rows) as first:
            sums = Sums(k, types, options.tile)
            for row in sums.rows:
                for total, offset in zip(row, offsets):
                    total.value = offset
            with k.loop(*line.used_words) as word:
                weights = panel.shifted(word * (options.taps * types.terms))
                self._add_taps(sums, words[word].shifted(first * options.stride), weights)
            exists = [None, *(first + step < line.pixels for step in range(1, options.tile.rows))]
            rows = [
                TileRow(line.first_row + (first + step) * line.row_step, totals, exists[step])
                for step, totals in enumerate(sums.values())
            ]
            out.write_tile(rows, channel, count)

    def _offsets(self, panel: View, used_words: tuple[Index, Index]) -> list[Value]:
        """What each vector of sums starts from: the zero point times the weights of the used words, negated."""
        k = self._k
        options = self._options
        types = options.types
        unused = Sums(k, types, RegisterTile(1, options.tile.vectors))
        if options.skips_padding:
            first, stop = used_words
            ones = k.constant(1, types.left, unused.lanes * types.terms)
            for start, end in ((0, first), (stop, options.words)):
                with k.loop(start * options.taps, end * options.taps) as tap:
                    for j, total in enumerate(unused.rows[0]):
                        weights = unused.load_weights(panel, tap * types.terms, j)
                        total.value = products.add_products(k, total.value, ones, weights)
        zero_point = products.left_value(self._zero_point, types)
        return [(part.value - total) * zero_point for part, total in zip(unused.rows[0], trailer(unused, panel, INT32))]

    def _add_taps(self, sums: Sums, words: View, weights: View) -> None:
        """Add the products of one word of each column. A column is loaded once, for all the windows that it lies in."""
        k = self._k
        options = self._options
        for j in range(options.tile.vectors):
            factors = [sums.load_weights(weights, k.index(tap * sums.types.terms), j) for tap in range(options.taps)]
            for step, row in enumerate(sums.rows):
                for tap, factor in enumerate(factors):
                    vector = words.vector(step * options.stride + tap * options.dilation, j * sums.lanes)
                    row[j].value = products.add_products(k, row[j].value, vector.reinterpret(sums.types.left), factor)
