"""2-D convolution in groups that are about one vector wide, such as RegNet's.

A strip is the few neighbouring groups whose outputs fill two or three vectors, so one vector may serve two groups. The
sums in registers are a strip's vectors for a few pixels of a line. Their windows overlap, so each input is broadcast
once and meets several weights. A strip's input is copied into a ring of padded lines, in which no window has an edge
and every address is a constant.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from tilewright.jit import FLOAT32, INT16, INT32, Builder, Index, Value, Variable, View
from tilewright.jit.products import INT16_PRODUCTS, add_products
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.loops import lanes_left, pieces, product, runs, share, with_row_length
from tilewright.kernels.products.int16 import scale_few_rows
from tilewright.kernels.products.prefetch import Lookahead, Stream
from tilewright.kernels.window import RowMap, Sliding

_Count = TypeVar("_Count", int, Value)
_PAIR = INT16_PRODUCTS.terms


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
    is_scaled: bool = False
    """Whether the products are made in int16."""
    epilogue: EpilogueOptions = EpilogueOptions()

    @property
    def width(self) -> int:
        """The output channels of a strip."""
        return self.groups * self.out_channels

    def pitch(self, lanes: int) -> int:
        """The elements of one pixel in the ring: a strip's input channels, in whole vectors."""
        return -(-self.groups * self.channels // lanes) * lanes

    def group_pitch(self, lanes: int) -> int:
        """The elements of one group of a pixel in a ring of int16: its channels, in whole vectors of floats."""
        return -(-self.channels // lanes) * lanes

    def users_by_column(self) -> list[tuple[int, list[tuple[int, int]]]]:
        """Each input pixel under one line of a tile, with the output pixels and the taps that read it."""
        users = defaultdict(list)
        for step in range(self.pixels):
            for tap in range(self.taps):
                users[step * self.stride + tap * self.dilation].append((step, tap))
        return sorted(users.items())

    def input_pixels(self, outputs: _Count) -> _Count:
        """The pixels of a line under so many neighbouring windows."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def groups_under(self, first: int, lanes: int) -> range:
        """The groups of a strip that the vector from this output channel on serves."""
        return range(first // self.out_channels, (min(first + lanes, self.width) - 1) // self.out_channels + 1)


def strips(k: Builder, options: StripOptions) -> None:
    """out = epilogue(the convolution of the channels-last `x`).

    A task takes `each` lines of output. A line is of one strip, and at most `columns` pixels long.
    """
    x = k.tensor("x", options.dtype, 4)
    window = k.record("window", Sliding, 2)
    products = k.record("products", _ScaledProducts if options.is_scaled else _FloatProducts, options)
    out = k.record("out", Output, options.dtype, options.epilogue)
    out_rows = k.record("out_rows", RowMap, 2)
    columns = k.size("columns")
    each = k.size("each")

    height, width = window.out_size
    grid = (x.shape[0], pieces(width, columns), products.strips, height)
    with runs(k, *share(k, k.task, each, product(grid)), grid) as ((image, across, strip, top), _, lines):
        left, right = share(k, across, columns, width)
        ring = _Ring(options, products, x[image], strip, window.corner((top, left)), right - left)
        channel = strip * options.width
        is_whole = not options.ragged and options.width % k.target.lanes(options.dtype) == 0
        count = None if is_whole else k.minimum(out.channels - channel, options.width)
        ahead = Lookahead(k, products.next_weights(strip, lines * pieces(right - left, options.pixels)))
        with k.loop(top, top + lines) as line:
            first_line = window.corner((line, 0))[0]
            ring.fill(first_line)
            with k.loop(left, right, options.pixels) as column:
                start = (column - left) * options.stride
                sums = products.tile_sums(_Tile(window, ring, strip, first_line, start), ahead)
                first_row = out_rows.row((image, line, column))
                rows = [
                    TileRow(first_row + step * out_rows.steps[-1], totals, column + step < right if step else None)
                    for step, totals in enumerate(zip(*sums))
                ]
                out.write_tile(rows, channel, count)


class _Ring:
    """One strip's input under some output columns, padded at both ends. It holds as many lines as a window spans."""

    def __init__(
        self, options: StripOptions, products: _Products, image: View, strip: Value, corner: list[Value], outputs: Value
    ) -> None:
        """`corner` is where the first window starts in image[line, pixel, channel]."""
        k = self._k = image.k
        self._options = options
        self._products = products
        self._strip = strip
        top, left = corner
        channels = options.groups * options.channels
        self._source = image.shifted(0, left, strip * channels)
        self._channels = k.minimum(image.shape[2] - strip * channels, channels) if options.ragged else channels
        # The last tile is computed whole.
        self._length = options.input_pixels(pieces(outputs, options.pixels) * options.pixels)
        self._start = k.minimum(k.maximum(-left, 0), self._length)
        self._stop = k.maximum(k.minimum(image.shape[1] - left, self._length), self._start)
        self._next_line = k.variable(top)

    def slot(self, number: Value) -> Value:
        """Where the ring holds the image's line with this number."""
        return number % self._products.slots

    def has(self, number: Value) -> Value:
        """Whether the line with this number is in the image, and not in the padding."""
        return number.within(self._source.shape[0])

    def fill(self, top: Value) -> None:
        """Copy the lines from `top` on that the ring lacks."""
        k = self._k
        bottom = top + self._products.slots
        with k.loop(k.maximum(self._next_line.value, top), bottom) as number, k.when(self.has(number)):
            slot = self.slot(number)
            pixels = self._source[number].shifted(self._start)
            pixels = pixels.restrided((self._stop - self._start, self._channels), pixels.strides)
            self._products.copy(pixels, self._strip, slot, self._start)
            for padding in ((0, self._start), (self._stop, self._length)):
                with k.loop(*padding) as pixel:
                    self._products.clear(slot, pixel)
        self._next_line.value = bottom

    def prefetch(self, lines_ahead: Value, pixel: Value) -> None:
        """Fetch one tile's share of a line that the ring will need, from this pixel on."""
        options = self._options
        source = self._source[self._next_line.value + lines_ahead].shifted(pixel)
        with self._k.loop(options.pixels * options.stride) as step:
            for c in range(0, options.groups * options.channels, self._k.target.line_bytes // source.dtype.itemsize):
                source.prefetch(step, c, level=1)


class _Tile(NamedTuple):
    """The windows of a tile. The first starts at `line` of the image, and at `pixel` of the ring."""

    window: Sliding
    ring: _Ring
    strip: Value
    line: Value
    pixel: Value

    @contextmanager
    def lines(self, fetches: bool) -> Iterator[tuple[Value, Value]]:
        """Visit the lines of taps that miss the padding, giving each one's number and its slot in the ring."""
        k = self.line.k
        with k.loop(self.window.taps[0]) as tap:
            if fetches:
                with k.when(tap < self.window.strides[0]):
                    self.ring.prefetch(tap, self.pixel)
            number = self.line + tap * self.window.dilations[0]
            with k.when(self.ring.has(number)):
                yield tap, self.ring.slot(number)


class _Products(ABC):
    """A record: the weights and the ring's memory, in one number format."""

    slots: Index
    _weights: View

    def __init__(self, k: Builder, options: StripOptions) -> None:
        self._k = k
        self._options = options
        self._lanes = k.target.lanes(options.dtype)

    @property
    def strips(self) -> Index:
        return self._weights.shape[0]

    def next_weights(self, strip: Value, tiles: Value) -> Stream:
        """The weights of the strip after this one. A tile has a step for each `taps` vectors of its own weights."""
        options = self._options
        return Stream(self._weights[strip + 1], pieces(options.taps * self._k.target.vector_bytes, tiles))

    @abstractmethod
    def copy(self, pixels: View, strip: Value, slot: Value, first: Value) -> None:
        """Put pixels[pixel, channel] of a strip into a line of the ring, from its pixel `first` on."""

    @abstractmethod
    def clear(self, slot: Value, pixel: Value) -> None:
        """Let a pixel of the ring count as zeros."""

    @abstractmethod
    def tile_sums(self, tile: _Tile, ahead: Lookahead) -> list[list[Value]]:
        """A tile's sums, as [vector][pixel]."""

    def _used_lanes(self, first: int) -> Value | None:
        left_over = self._options.width - first
        return self._k.index(left_over) if left_over < self._lanes else None

    def _by_group(self, first: int, groups: View, read: Callable[[View], Value]) -> Value:
        """The vector from the output channel `first` on, in which each lane has `read(groups[its group])`."""
        k = self._k
        lowest, *others = self._options.groups_under(first, self._lanes)
        value = read(groups[lowest])
        for group in others:
            is_in_group = k.lane_numbers(self._lanes) >= group * self._options.out_channels - first
            value = k.select(is_in_group, read(groups[group]), value)
        return value


class _FloatProducts(_Products):
    """The fields are weights[strip, line of taps, channel, tap, out channel] and ring[slot, pixel, channel]."""

    def __init__(self, k: Builder, options: StripOptions) -> None:
        super().__init__(k, options)
        weights = k.tensor("weights", options.dtype, 5)
        ring = k.scratch("ring", options.dtype, 3)

        self._pitch = options.pitch(self._lanes)
        strides = (*weights.strides[:2], options.taps * options.width, options.width, 1)
        self._weights = weights.restrided(weights.shape, strides)
        self._ring = ring.restrided(ring.shape, (ring.strides[0], self._pitch, 1))
        self.slots = ring.shape[0]

    def copy(self, pixels: View, strip: Value, slot: Value, first: Value) -> None:
        length, channels = pixels.shape
        count = None if isinstance(channels, int) and channels == self._pitch else self._k.index(channels)
        with self._k.loop(length) as pixel:
            for c in range(0, self._pitch, self._lanes):
                self._ring.store(slot, first + pixel, c, value=pixels.vector(pixel, c, count=lanes_left(count, c)))

    def clear(self, slot: Value, pixel: Value) -> None:
        for c in range(0, self._pitch, self._lanes):
            self._ring.store(slot, pixel, c, value=self._k.zeros(self._ring.dtype))

    def tile_sums(self, tile: _Tile, ahead: Lookahead) -> list[list[Value]]:
        k = self._k
        options = self._options
        firsts = range(0, options.width, self._lanes)
        sums = [[k.variable(k.zeros(options.dtype)) for _ in range(options.pixels)] for _ in firsts]
        with tile.lines(fetches=True) as (tap, slot), k.loop(options.channels, is_hot=True) as c:
            for first, totals in zip(firsts, sums):
                ahead.advance()
                pixels = self._ring[slot].shifted(tile.pixel, c)
                self._add_taps(totals, pixels, self._weights[tile.strip, tap, c], first)
        return [[total.value for total in totals] for totals in sums]

    def _add_taps(self, totals: list[Variable], pixels: View, weights: View, first: int) -> None:
        """Add one line of taps, for one input channel of each group, to the vector of outputs from `first` on."""
        options = self._options
        factors = [weights.vector(tap, first, count=self._used_lanes(first)) for tap in range(options.taps)]
        # Were it to see that two vectors read one group, LLVM would keep the inputs for the second, and spill sums.
        pixels = pixels.moved(first).in_register().moved(-first)
        for column, users in options.users_by_column():
            groups = pixels[column].restrided((options.groups,), (options.channels,))
            value = self._by_group(first, groups, View.broadcast)
            for step, tap in users:
                totals[step].value = self._k.fma(value, factors[tap], totals[step].value)


class _ScaledProducts(_Products):
    """In int16, as `products/int16.py` describes. A row is one group of one pixel, so each tap has a sum of its own.

    The fields are weights[strip, pair of terms, out channel and term], whose last pair holds the filters' scales;
    balance[group, channel]; ring[slot, pixel, group, channel]; and scales[slot, group, pixel].
    """

    def __init__(self, k: Builder, options: StripOptions) -> None:
        super().__init__(k, options)
        weights = k.tensor("weights", INT16, 3)
        self._balance = k.tensor("balance", FLOAT32, 2)
        ring = k.scratch("ring", INT16, 4)
        self._scales = k.scratch("scales", FLOAT32, 3)

        room = options.group_pitch(self._lanes)
        self._weights = with_row_length(weights, _PAIR * options.width)
        self._ring = ring.restrided(ring.shape, (ring.strides[0], options.groups * room, room, 1))
        self.slots = ring.shape[0]

    def copy(self, pixels: View, strip: Value, slot: Value, first: Value) -> None:
        k = self._k
        options = self._options
        length, channels = pixels.shape
        with k.loop(channels // options.channels) as group:
            rows = pixels.shifted(0, group * options.channels).restrided((length, options.channels), pixels.strides)
            out = self._ring[slot, first, group].restrided(rows.shape, (self._ring.strides[1], 1))
            balance = self._balance[strip * options.groups + group]
            scale_few_rows(k, rows, length, balance, out, self._scales[slot, group].shifted(first))

    def clear(self, slot: Value, pixel: Value) -> None:
        for group in range(self._options.groups):
            self._scales.store(slot, group, pixel, value=0.0)

    def tile_sums(self, tile: _Tile, ahead: Lookahead) -> list[list[Value]]:
        return [self._vector_sums(tile, first, ahead) for first in range(0, self._options.width, self._lanes)]

    def _vector_sums(self, tile: _Tile, first: int, ahead: Lookahead) -> list[Value]:
        """Each pixel's sums for the vector of output channels from `first` on."""
        k = self._k
        options = self._options
        weights = self._weights[tile.strip]
        totals = [k.variable(k.zeros(FLOAT32)) for _ in range(options.pixels)]
        with tile.lines(fetches=first == 0) as (line, slot):
            own_weights = weights.shifted(line * (options.taps * options.channels // _PAIR))
            sums = self._tap_sums(self._ring[slot].shifted(tile.pixel), own_weights, first, ahead)
            scales = self._scales[slot]
            for column, users in options.users_by_column():
                groups = scales.shifted(0, tile.pixel + column).restrided(scales.shape[:1], scales.strides[:1])
                scale = self._by_group(first, groups, View.broadcast)
                for step, tap in users:
                    totals[step].value = k.fma(sums[step][tap].value.astype(FLOAT32), scale, totals[step].value)
        filter_scales = self._words(weights[weights.shape[0] - 1], first).reinterpret(FLOAT32)
        return [total.value * filter_scales for total in totals]

    def _tap_sums(self, pixels: View, weights: View, first: int, ahead: Lookahead) -> list[list[Variable]]:
        """The sums over channels of one line of taps, as [pixel][tap]."""
        k = self._k
        options = self._options
        pairs = options.channels // _PAIR
        sums = [[k.variable(k.zeros(INT32)) for _ in range(options.taps)] for _ in range(options.pixels)]
        with k.loop(pairs, is_hot=True) as pair:
            ahead.advance()
            factors = [self._words(weights[tap * pairs + pair], first) for tap in range(options.taps)]
            for column, users in options.users_by_column():
                groups = pixels[column].shifted(0, _PAIR * pair)
                value = self._by_group(first, groups, self._repeated_pair).reinterpret(INT16)
                for step, tap in users:
                    sums[step][tap].value = add_products(k, sums[step][tap].value, value, factors[tap])
        return sums

    def _repeated_pair(self, channels: View) -> Value:
        return channels.vector(0, lanes=_PAIR).reinterpret(INT32).splat(self._lanes)

    def _words(self, row: View, first: int) -> Value:
        """One vector of a row of weights, from the output channel `first` on."""
        used = self._used_lanes(first)
        return row.vector(_PAIR * first, count=None if used is None else _PAIR * used)
