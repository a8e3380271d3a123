"""Convolution that skips zero weights: pixels run along the vector, and only the other weights are visited.

A task turns a strip of channels-last pixels on its side, one L1-sized block of its depth at a time. Each output channel
then adds up the rows that its weights name. The sums are turned back as they are stored, so the layers on either side
see channels-last tensors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.jit.value import UINT8
from tilewright.kernels.epilogue import Epilogue, Output
from tilewright.kernels.loops import pieces, product, runs, share, whole_and_ragged
from tilewright.kernels.window import RowMap, Windows

OUT_ROW, OFFSET, CORNER = range(3)
"""The columns of the table that a task keeps about its pixels. The corner takes one for each axis."""
QUAD_BYTES = 16
"""Shuffles are cheap within this many bytes of a vector on every CPU. The numbers in them make a quad."""


class Strip(NamedTuple):
    """The options of the kernel."""

    dtype: np.dtype
    rank: int
    vectors: int
    """Of pixels."""
    height: int
    """The neighbouring output channels that share one list of weights, and so each loaded row."""
    chains: int
    """Sets of sums that take the weights in turn, where one set is too few to hide the latency."""
    padded: bool
    ragged: bool
    """Whether the output channels do not fill their last vector."""
    epilogue: Epilogue = Epilogue()


def turned(k: Builder, rows: Sequence[View], column: Index, count: Value | None = None) -> list[Value]:
    """One vector for each of a quad of columns, with a lane from each row. Loads do the moves between quads."""
    quad = QUAD_BYTES // rows[0].dtype.itemsize
    vectors = []
    for first in range(quad):
        parts = [row.vector(column, count=count, lanes=quad) for row in rows[first::quad]]
        while len(parts) > 1:
            parts = [a.shuffle(list(range(2 * a.lanes)), b) for a, b in zip(parts[::2], parts[1::2])]
        vectors += parts
    lanes, half = len(rows), quad // 2
    low = [lane // quad * quad + lane % quad // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(order, vectors[i + half]) for i in range(half) for order in (low, high)]
    return vectors


class _Task:
    """Declares the arguments. A task takes one strip of pixels, and `each` parts of one group's output channels."""

    def __init__(self, k: Builder, strip: Strip) -> None:
        self.k, self.strip, dtype = k, strip, strip.dtype
        self.lanes, self.quad = k.target.lanes(dtype), QUAD_BYTES // dtype.itemsize
        self.width = width = strip.vectors * self.lanes
        self.windows, self.out_rows = (
            k.record("windows", Windows, dtype, strip.rank),
            k.record("out_rows", RowMap, strip.rank),
        )
        self.out_channels, self.out, each = (
            k.size("out_channels"),
            k.record("out", Output, dtype, strip.epilogue),
            k.size("each"),
        )
        self.starts, self.lists = k.tensor("starts", INT64, 3), k.tensor("lists", UINT8, 4)
        self.places = k.tensor("places", UINT8, 1)
        self.values = k.tensor("values", dtype, 2).restrided((0, strip.height), (strip.height, 1))
        self.table = k.scratch("table", INT64, 2).restrided((width, CORNER + strip.rank), (CORNER + strip.rank, 1))
        block, sums = k.scratch("block", dtype, 2), k.scratch("sums", dtype, 3)
        self.block = block.restrided((block.shape[0], width), (width, 1))
        self.sums = sums.restrided((*sums.shape[:2], width), (sums.strides[0], width, 1))
        """[part of this task, out channel, pixel]"""

        pixels, parts = product(self.windows.grid), self.starts.shape[1]
        self.group, number, piece = k.unravel(k.task, (0, pieces(pixels, width), pieces(parts, each)))
        self.start, stop = share(k, number, k.index(width), pixels)
        self.count, self.parts = stop - self.start, share(k, piece, each, parts)

    def locate(self) -> None:
        """Fill the table. Pixels past the end repeat the first."""
        k, table, windows = self.k, self.table, self.windows
        with runs(k, self.start, self.start + self.count, windows.grid) as (index, first, length):
            with k.loop(length) as step:
                pixel = [*index[:-1], index[-1] + step]
                offset, _, corner = windows.locate(pixel, self.group)
                for column, fact in enumerate([self.out_rows.row(pixel), offset, *corner]):
                    table.store(first + step - self.start, column, value=fact)
        with k.loop(self.count, self.width) as row:
            for column in range(CORNER + self.strip.rank):
                table.store(row, column, value=table.load(0, column))

    def _under(self, pixel: Value, tap: Value) -> View:
        offset = self.table.load(pixel, OFFSET)
        if not self.strip.padded:
            return self.windows.under(offset, tap)
        corner = [self.table.load(pixel, CORNER + axis) for axis in range(self.strip.rank)]
        return self.windows.under_or_padding(offset, corner, tap)

    def fill_block(self, number: Value) -> None:
        """block[depth, pixel] = x under the pixel's window. The depth goes through each tap's channels, in quads."""
        k, quad, channels = self.k, self.quad, self.windows.channels
        quads = pieces(channels, quad)
        start, stop = share(k, number, k.index(self.block.shape[0]) // quad, self.windows.taps * quads)
        with runs(k, start, stop, (0, quads)) as ((tap, first), position, length):
            taken = k.minimum(length * quad, channels - first * quad)
            with k.loop(0, self.width, self.lanes) as pixel:
                rows = [self._under(pixel + lane, tap).shifted(first * quad) for lane in range(self.lanes)]
                destination = self.block.shifted((position - start) * quad, pixel)
                for strip_loop in whole_and_ragged(k, taken, quad):
                    with strip_loop as (channel, count):
                        for step, vector in enumerate(turned(k, rows, channel, count)):
                            destination.store(channel + step, 0, value=vector)

    def add_block(self, number: Value, part: Value) -> None:
        """Add a block's products to a part's sums. Its lists come longest first, so their loops' ends are predicted."""
        k, strip, lists = self.k, self.strip, self.lists[self.group, part, number]
        position, entry = k.variable(self.starts.load(self.group, part, number)), k.variable(0)
        with k.repeat() as leave_if:
            leave_if(entry.value >= lists.shape[0])
            channel, length = (lists.load(entry.value + field).astype(INT64) for field in (0, 1))
            leave_if(length.equals(0) & (number > 0))
            totals = self._products(position.value, position.value + length)
            sums = self.sums[part - self.parts[0]].shifted(channel)
            places = [(row, j * self.lanes) for row in range(strip.height) for j in range(strip.vectors)]
            with k.when(number.equals(0)):
                for place, total in zip(places, totals):
                    sums.store(*place, value=total)
            with k.when(number > 0):
                for place, total in zip(places, totals):
                    sums.store(*place, value=total + sums.vector(*place))
            position.value += length
            entry.value += 2

    def _products(self, start: Value, stop: Value) -> list[Value]:
        """Sum values[n, row] * block[places[n], :] over the weights n from `start` to `stop`."""
        k, strip = self.k, self.strip
        size = strip.height * strip.vectors
        chains = [[k.variable(k.zeros(strip.dtype)) for _ in range(size)] for _ in range(strip.chains)]

        def add(chain: int, n: Value) -> None:
            line = self.block[self.places.load(n).astype(INT64)]
            pixels = [line.vector(j * self.lanes) for j in range(strip.vectors)]
            for row in range(strip.height):
                weight = self.values.broadcast(n, row)
                for total, pixel in zip(chains[chain][row * strip.vectors :], pixels):
                    total.value = k.fma(weight, pixel, total.value)

        whole = stop - ((stop - start) & (strip.chains - 1))
        with k.loop(start, whole, strip.chains) as n:
            for chain in range(strip.chains):
                add(chain, n + chain)
        if strip.chains > 1:
            with k.when(whole < stop):
                add(0, whole)
        return [sum((total.value for total in others), first.value) for first, *others in zip(*chains)]

    def write(self, part: Value) -> None:
        """Turn a part's sums back to channels-last, and pass them through the epilogue."""
        k, sums, size = self.k, self.sums[part - self.parts[0]], self.sums.shape[1]
        channels = k.minimum(self.out_channels - part * size, size)
        first = self.group * self.out_channels + part * size
        with k.loop(0, self.count, self.quad) as pixel:
            out_rows = [self.table.load(pixel + step, OUT_ROW) for step in range(self.quad)]
            with k.loop(0, channels, self.lanes) as channel:
                corner = sums.shifted(channel, pixel)
                vectors = turned(k, [corner[lane] for lane in range(self.lanes)], 0)
                count = channels - channel if self.strip.ragged else None
                for step, (row, vector) in enumerate(zip(out_rows, vectors)):
                    with k.when(pixel + step < self.count):
                        self.out.prefetch(row + 2 * self.quad, first + channel, self.lanes)
                        self.out.write(row, first + channel, vector, count)


def pruned(k: Builder, strip: Strip) -> None:
    """out[pixel, o] = epilogue(sum over the weights of channel o that are not zero of weight * x under it)."""
    task = _Task(k, strip)
    task.locate()
    blocks = task.starts.shape[2]
    with k.loop(blocks) as number:
        task.fill_block(number)
        with k.loop(*task.parts) as part:
            task.add_block(number, part)
            with k.when((number + 1).equals(blocks)):
                task.write(part)
