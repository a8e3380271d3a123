"""The blocks of a convolution on planes: how their input is copied, how their windows are summed, and their output.

Every layer has three spatial axes here. A block's input is first copied to scratch, as `padded[plane, *position]`,
with its padding. A stride splits each channel into one plane for each of its phases. Any tap of a vector of windows
is then one plain load, at an offset that a table lists.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.kernels.convolution.planes.copying import RANK, Boxes, copy_boxes
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import dot, product
from tilewright.kernels.window import RowMap, Sliding

INPUT_OFFSET, WEIGHT_OFFSET, TERM_COLUMNS = range(3)
"""The columns of the table of terms."""


class BlockOptions(NamedTuple):
    dtype: np.dtype
    stride: int | None
    """The window's stride on the last axis, or None if it is too long for shuffles."""
    is_interleaved: bool
    """Whether the output is channels-last, and is one phase of a transposed convolution."""
    epilogue: EpilogueOptions


class Block(NamedTuple):
    """A box of outputs, in every filter of one group."""

    image: Value
    group: Value
    first: list[Value]
    counts: list[Value]


class Blocks:
    """A record: the blocks of `x[image, channel, *position]`, which have up to `outputs` outputs on each axis.

    On each axis, a stride has `phases` that some tap reads, and a window reaches `halo` points past its first.
    """

    def __init__(self, k: Builder, options: BlockOptions) -> None:
        self._x = k.tensor("x", options.dtype, RANK + 2)
        self.window = k.record("window", Sliding, RANK)
        self._channels = k.size("channels")
        self._phases = k.sizes("phases", RANK)
        self.halo = k.sizes("halo", RANK)
        self.outputs = k.sizes("outputs", RANK)
        self.grid = k.sizes("grid", RANK)

        self._k = k
        self._stride = options.stride
        self.images = self._x.shape[0]

    def at(self, image: Value, group: Value, place: Sequence[Value]) -> Block:
        """The block at a place of the `grid`."""
        first = [number * outputs for number, outputs in zip(place, self.outputs)]
        axes = zip(self.window.out_size, first, self.outputs)
        return Block(image, group, first, [self._k.minimum(size - start, outputs) for size, start, outputs in axes])

    def copy(self, block: Block, lengths: Sequence[Index], padded: View) -> None:
        """padded[(channel, *phase), *i] = the input at corner + phase + i * stride, or 0 outside, for i < lengths."""
        x = self._x[block.image].shifted(block.group * self._channels)
        planes = x.restrided((self._channels, *x.shape[1:]), x.strides)
        boxes = Boxes(self.window.corner(block.first), self._phases, (1,) * RANK, lengths, self.window.strides)
        copy_boxes(self._k, planes, boxes, padded, self._stride, has_room=True)


class Terms:
    """A record: the terms of a window, which a `table` lists, and `weights[group, *taps, channel, filter]`.

    The weights are read where they lie, in any layout. A long sum is made in parts of `unbroken` terms.
    """

    def __init__(self, k: Builder, dtype: np.dtype) -> None:
        self._weights = k.tensor("weights", dtype, RANK + 3, contiguous=False)
        table = k.tensor("table", INT64, 2)
        self._unbroken = k.size("unbroken")

        self._k = k
        self._table = table.restrided(table.shape, (TERM_COLUMNS, 1))
        self.count = k.index(table.shape[0])
        self.groups = self._weights.shape[0]
        self.filters = k.index(self._weights.shape[-1])

    def filter(self, group: Value, number: Value) -> View:
        """Where a filter's weights start, for `weight`."""
        return self._weights[group, 0, 0, 0, 0, number]

    def weight(self, start: View, term: Value) -> Value:
        return start.moved(self._table.load(term, WEIGHT_OFFSET)).load()

    def input_offset(self, term: Value) -> Value:
        """How far a term's input lies from its window's corner, in `padded`."""
        return self._table.load(term, INPUT_OFFSET)

    def sum(self, filters: Sequence[View], corners: Sequence[View]) -> View:
        """The sums[filter, vector, lane] of one register tile. A corner is the start of a vector of windows."""
        k = self._k
        dtype = self._weights.dtype
        lanes = k.target.lanes(dtype)
        result = k.local(dtype, len(filters), len(corners), lanes)
        with k.loop(0, self.count, self._unbroken) as first:
            sums = [[k.variable(k.zeros(dtype)) for _ in corners] for _ in filters]
            with k.loop(first, k.minimum(first + self._unbroken, self.count), is_hot=True) as term:
                offset = self.input_offset(term)
                weights = [self.weight(start, term).splat(lanes) for start in filters]
                for number, corner in enumerate(corners):
                    pixels = corner.vector(offset)
                    for totals, weight in zip(sums, weights):
                        totals[number].value = k.fma(pixels, weight, totals[number].value)
            places = [(result[i, j], total) for i, totals in enumerate(sums) for j, total in enumerate(totals)]
            with k.when(first > 0):
                for place, total in places:
                    total.value += place.vector(0)
            for place, total in places:
                place.store(0, value=total.value)
        return result


class BlockOutput:
    """A record: the `out` of a kernel on planes, with a row for each plane. Interleaved, each pixel has one."""

    def __init__(self, k: Builder, options: BlockOptions, out_size: Sequence[Value], terms: Terms) -> None:
        self._out = k.record("out", Output, options.dtype, options.epilogue)
        self._rows = k.record("out_rows", RowMap, RANK) if options.is_interleaved else None

        self._k = k
        self._out_size = out_size
        self._terms = terms

    def write(self, block: Block, number: Value, place: Sequence[Value], sums: View) -> None:
        """Finish the vector of `sums` that starts at a place of the block, in the group's filter `number`."""
        k = self._k
        position = [first + step for first, step in zip(block.first, place)]
        channel = block.group * self._terms.filters + number
        count = block.counts[-1] - place[-1]
        if self._rows is None:
            plane = block.image * self._terms.groups * self._terms.filters + channel
            pixel = dot(position, [product(self._out_size[axis + 1 :]) for axis in range(RANK)])
            self._out.write(plane, pixel, sums.vector(0), count)
        else:
            first_row = self._rows.row([block.image, *position])
            with k.loop(k.minimum(count, k.target.lanes(sums.dtype))) as lane:
                self._out.write(first_row + lane * self._rows.steps[-1], channel, sums.load(lane))
