"""2-D convolution in groups that are about one vector wide, such as RegNet's.

A strip is the few neighbouring groups whose outputs fill two or three vectors, so one vector may serve two groups. The
sums in registers are a strip's vectors for a few pixels of a line. Their windows overlap, so each input is broadcast
once and meets several weights. A strip's input is copied into a ring of padded lines, in which no window has an edge
and every address is a constant.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from tilewright.jit import Builder, Index, Value, Variable, View
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.loops import lanes_left, pieces, product, runs, share
from tilewright.kernels.window import RowMap, Sliding

_Count = TypeVar("_Count", int, Value)


class StripOptions(NamedTuple):
    """`taps`, `stride` and `dilation` are those of the last axis. The channel counts are those of one group."""

    dtype: np.dtype
    taps: int
    stride: int
    dilation: int
    channels: int
    out_channels: int
    groups: int
    """The groups in a strip."""
    pixels: int
    """The output pixels of a tile."""
    ragged: bool
    """Whether the last strip has fewer groups."""
    epilogue: EpilogueOptions = EpilogueOptions()

    @property
    def width(self) -> int:
        """The output channels of a strip."""
        return self.groups * self.out_channels

    def pitch(self, lanes: int) -> int:
        """The elements of one pixel in the ring: a strip's input channels, in whole vectors."""
        return -(-self.groups * self.channels // lanes) * lanes

    def input_pixels(self, outputs: _Count) -> _Count:
        """The pixels of a line under so many neighbouring windows."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def groups_under(self, first: int, lanes: int) -> range:
        """The groups of a strip that the vector from this output channel on serves."""
        return range(first // self.out_channels, (min(first + lanes, self.width) - 1) // self.out_channels + 1)


def strips(k: Builder, options: StripOptions) -> None:
    """out = epilogue(the convolution of the channels-last `x`), with weights[strip, line of taps, channel, tap, :].

    A task takes `each` lines of output. A line is of one strip, and at most `columns` pixels long.
    """
    x = k.tensor("x", options.dtype, 4)
    window = k.record("window", Sliding, 2)
    weights = k.tensor("weights", options.dtype, 5)
    out = k.record("out", Output, options.dtype, options.epilogue)
    out_rows = k.record("out_rows", RowMap, 2)
    scratch = k.scratch("ring", options.dtype, 3)
    columns = k.size("columns")
    each = k.size("each")

    weights = weights.restrided(weights.shape, (*weights.strides[:2], options.taps * options.width, options.width, 1))
    height, width = window.out_size
    grid = (x.shape[0], pieces(width, columns), weights.shape[0], height)
    with runs(k, *share(k, k.task, each, product(grid)), grid) as ((image, across, strip, top), _, lines):
        left, right = share(k, across, columns, width)
        ring = _Ring(options, scratch, x[image], strip, window.corner((top, left)), right - left)
        channel = strip * options.width
        is_whole = not options.ragged and options.width % k.target.lanes(options.dtype) == 0
        count = None if is_whole else k.minimum(out.channels - channel, options.width)
        with k.loop(top, top + lines) as line:
            first_line = window.corner((line, 0))[0]
            ring.fill(first_line)
            with k.loop(left, right, options.pixels) as column:
                start = (column - left) * options.stride
                sums = _tile_sums(k, options, window, ring, weights[strip], first_line, start)
                first_row = out_rows.row((image, line, column))
                rows = [
                    TileRow(first_row + step * out_rows.steps[-1], totals, column + step < right if step else None)
                    for step, totals in enumerate(sums)
                ]
                out.write_tile(rows, channel, count)


class _Ring:
    """One strip's input under some output columns, with its padding. It holds as many lines as a window spans."""

    def __init__(
        self, options: StripOptions, scratch: View, image: View, strip: Value, corner: list[Value], outputs: Value
    ) -> None:
        """`corner` is where the first window starts in image[line, pixel, channel]."""
        k = self._k = scratch.k
        self._options = options
        self._lanes = k.target.lanes(options.dtype)
        self._pitch = options.pitch(self._lanes)
        self._lines = scratch.restrided(scratch.shape, (scratch.strides[0], self._pitch, 1))
        self._top, left = corner
        channels = options.groups * options.channels
        self._source = image.shifted(0, left, strip * channels)
        is_whole = not options.ragged and channels == self._pitch
        self._count = None if is_whole else k.minimum(image.shape[2] - strip * channels, channels)
        # The last tile is computed whole.
        self._length = options.input_pixels(pieces(outputs, options.pixels) * options.pixels)
        self._start = k.minimum(k.maximum(-left, 0), self._length)
        self._stop = k.maximum(k.minimum(image.shape[1] - left, self._length), self._start)
        self._next_line = k.variable(self._top)

    def line(self, number: Value) -> View:
        """The pixels of the image's line with this number, which may lie in the padding."""
        return self._lines[(number - self._top) % self._lines.shape[0]]

    def fill(self, top: Value) -> None:
        """Copy the lines from `top` on that the ring lacks."""
        k = self._k
        bottom = top + self._lines.shape[0]
        with k.loop(k.maximum(self._next_line.value, top), bottom) as number:
            line = self.line(number)
            stop = k.select(number.within(self._source.shape[0]), self._stop, self._start)
            self._clear(line, 0, self._start)
            with k.loop(self._start, stop) as pixel:
                for c in range(0, self._pitch, self._lanes):
                    line.store(pixel, c, value=self._source.vector(number, pixel, c, count=lanes_left(self._count, c)))
            self._clear(line, stop, self._length)
        self._next_line.value = bottom

    def prefetch(self, lines_ahead: Value, pixel: Value) -> None:
        """Fetch one tile's share of a line that the ring will need, from this pixel on."""
        source = self._source[self._next_line.value + lines_ahead].shifted(pixel)
        with self._k.loop(self._options.pixels * self._options.stride) as step:
            for c in range(0, self._pitch, self._k.target.line_bytes // source.dtype.itemsize):
                source.prefetch(step, c, level=1)

    def _clear(self, line: View, start: Index, stop: Value) -> None:
        with self._k.loop(start, stop) as pixel:
            for c in range(0, self._pitch, self._lanes):
                line.store(pixel, c, value=self._k.zeros(line.dtype))


def _tile_sums(
    k: Builder, options: StripOptions, window: Sliding, ring: _Ring, weights: View, first_line: Value, start: Value
) -> list[list[Value]]:
    """The sums [pixel][vector] of the tile whose first window starts at this line, and at this pixel of the ring."""
    firsts = range(0, options.width, k.target.lanes(options.dtype))
    sums = {first: [k.variable(k.zeros(options.dtype)) for _ in range(options.pixels)] for first in firsts}
    with k.loop(window.taps[0]) as tap:
        with k.when(tap < window.strides[0]):
            ring.prefetch(tap, start)
        pixels = ring.line(first_line + tap * window.dilations[0]).shifted(start)
        with k.loop(options.channels, is_hot=True) as c:
            for first, totals in sums.items():
                _add_taps(options, totals, pixels.shifted(0, c), weights[tap, c], first)
    return [[totals[step].value for totals in sums.values()] for step in range(options.pixels)]


def _add_taps(options: StripOptions, totals: list[Variable], pixels: View, weights: View, first: int) -> None:
    """Add one line of taps, for one input channel of each group, to the vector of output channels from `first` on."""
    k = pixels.k
    lanes = k.target.lanes(options.dtype)
    count = k.index(options.width - first) if options.width - first < lanes else None
    factors = [weights.vector(tap, first, count=count) for tap in range(options.taps)]
    products: dict[int, list[tuple[Variable, Value]]] = {}
    for step, total in enumerate(totals):
        for tap, factor in enumerate(factors):
            products.setdefault(step * options.stride + tap * options.dilation, []).append((total, factor))

    lowest, *others = options.groups_under(first, lanes)
    # Were it to see that two vectors read the same group, LLVM would keep the inputs for the second, and spill sums.
    pixels = pixels.moved(first).in_register().moved(-first)
    for column in sorted(products):
        value = pixels.broadcast(column, lowest * options.channels)
        for group in others:
            is_in_group = k.lane_numbers(lanes) >= group * options.out_channels - first
            value = k.select(is_in_group, pixels.broadcast(column, group * options.channels), value)
        for total, factor in products[column]:
            total.value = k.fma(value, factor, total.value)
