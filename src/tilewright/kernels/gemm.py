"""The register-tile matrix product, under pointwise, direct, im2col and Winograd convolution, and MatMul.

Weights are packed in panels: `weights[panel, depth, column]`, each as wide as the tile. Pixels are read where they
lie, one number at a time, so they need no packing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, RegisterTile, Value, View
from tilewright.kernels.epilogue import Epilogue, Output
from tilewright.kernels.loops import lanes_left, pieces, share


class Gemm(NamedTuple):
    """The options of any kernel that is built on the register tile."""

    dtype: np.dtype
    tile: RegisterTile
    ragged: bool
    """Whether the last panel is only partly used, so that stores need masks."""
    epilogue: Epilogue
    part: int = 0
    """If not 0, sums are made this many terms at a time: a large total would lose the terms' low bits."""


class Sums:
    """One tile of sums, in registers."""

    def __init__(self, k: Builder, dtype: np.dtype, tile: RegisterTile) -> None:
        self.k, self.lanes = k, k.target.lanes(dtype)
        self.rows = [[k.variable(k.zeros(dtype)) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def add_products(self, pixels: Sequence[View], weights: View, depth: Value, ahead: "Lookahead") -> None:
        """Add pixels[row][c] * weights[c, :] to each row, over all c below `depth`."""
        k = self.k
        with k.loop(depth) as c:
            panel = [weights.vector(c, j * self.lanes) for j in range(len(self.rows[0]))]
            ahead.advance()
            for sums, line in zip(self.rows, pixels):
                pixel = line.broadcast(c)
                for total, weight in zip(sums, panel):
                    total.value = k.fma(pixel, weight, total.value)

    def finish(self) -> None:
        """Call this after the last products, before `rows` is read."""


class LongSums(Sums):
    """Sums that are made `length` terms at a time."""

    def __init__(self, k: Builder, dtype: np.dtype, tile: RegisterTile, length: int) -> None:
        super().__init__(k, dtype, tile)
        self._part, self._terms, self._length = Sums(k, dtype, tile), k.variable(0), length

    def add_products(self, pixels: Sequence[View], weights: View, depth: Value, ahead: "Lookahead") -> None:
        k = self.k
        with k.loop(0, depth, self._length) as first:
            terms = k.minimum(depth - first, self._length)
            self._part.add_products([line.shifted(first) for line in pixels], weights.shifted(first), terms, ahead)
            self._terms.value += terms
            with k.when(self._terms.value >= self._length):
                self.finish()

    def finish(self) -> None:
        self._terms.value = 0
        for totals, parts in zip(self.rows, self._part.rows):
            for total, part in zip(totals, parts):
                total.value, part.value = total.value + part.value, 0


class Lookahead:
    """Fetches the memory from `start` on, `pace` elements in each step of a sum, so that it is there when needed."""

    def __init__(self, k: Builder, start: View, pace: Value, lines: int = 1) -> None:
        self._start, self._lines, self._line = start.restrided((0,), (1,)), lines, 64 // start.dtype.itemsize
        self._pace, self._position = k.minimum(pace, lines * self._line), k.variable(0)

    def advance(self) -> None:
        for line in range(self._lines):
            self._start.prefetch(self._position.value + line * self._line)
        self._position.value += self._pace


def next_panel(panel: View, tiles: Value) -> tuple[View, Value]:
    """A lookahead's start and pace that fetch the next panel of weights while `tiles` tiles use this one.

    Large layers read their weights from main memory. Without this, a panel's first tile waits for all of it.
    """
    depth, width = panel.shape
    return panel.moved(depth * width), pieces(width, tiles)


class Upcoming(NamedTuple):
    """The `length` elements of input that the next block will read. With a length of 0, weights are fetched instead."""

    start: View
    length: Value


def panels_argument(k: Builder, name: str, gemm: Gemm, rank: int) -> View:
    """Declare packed weights, whose last two axes are a dense panel."""
    view, width = k.tensor(name, gemm.dtype, rank), gemm.tile.vectors * k.target.lanes(gemm.dtype)
    return view.restrided((*view.shape[:-1], width), (*view.strides[:-2], width, 1))


@contextmanager
def tiles(k: Builder, tile: RegisterTile, count: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Cover `count` rows with tiles, giving each one's first row and its rows. Rows past the end repeat the last."""
    with k.loop(0, count, tile.rows) as first:
        yield first, [first, *(k.minimum(first + row, count - 1) for row in range(1, tile.rows))]


class Block(NamedTuple):
    """The part of an output that one task computes."""

    rows: Value
    row_of: Callable[[Value], Index]
    """Where each of the block's rows lies in the output."""
    panels: tuple[Index, Index]
    first_channel: Index
    channels: Index
    """The channels that all the panels make together, from `first_channel` on."""
    upcoming: Upcoming | None = None


Accumulate = Callable[[Sums, list[Value], View, Lookahead], None]


def multiply_block(k: Builder, gemm: Gemm, block: Block, weights: View, out: Output, accumulate: Accumulate) -> None:
    """For each panel and tile of a block, let `accumulate(sums, rows, panel, lookahead)` make sums, and write them."""
    width = weights.shape[-1]
    assert isinstance(width, int)
    count_of_tiles, upcoming = pieces(block.rows, gemm.tile.rows), block.upcoming
    if upcoming:
        steps = count_of_tiles * weights.shape[1]
        input_pace = pieces(upcoming.length, k.maximum(steps * (block.panels[1] - block.panels[0]), 1))
    with k.loop(*block.panels) as number:
        channel = block.first_channel + number * width
        count = block.channels - number * width if gemm.ragged else None
        start, pace = next_panel(weights[number], count_of_tiles)
        if upcoming:
            part = upcoming.start.moved((number - block.panels[0]) * steps * input_pace)
            start, pace = part.where(upcoming.length > 0, start), k.select(upcoming.length > 0, input_pace, pace)
        ahead = Lookahead(k, start, pace)
        with tiles(k, gemm.tile, block.rows) as (first, rows):
            # A short sum is over before its lines arrive, so these lie one tile further on.
            for row in rows:
                out.prefetch(block.row_of(row) + gemm.tile.rows, channel, width)
            sums = LongSums(k, gemm.dtype, gemm.tile, gemm.part) if gemm.part else Sums(k, gemm.dtype, gemm.tile)
            accumulate(sums, rows, weights[number], ahead)
            sums.finish()
            for step, totals in enumerate(sums.rows):
                with k.when(first + step < block.rows):
                    row_number = block.row_of(first + step)
                    for j, total in enumerate(totals):
                        skip = j * sums.lanes
                        out.write(row_number, channel + skip, total.value, lanes_left(count, skip))


def from_matrix(pixels: View) -> Accumulate:
    """Sums whose rows are those of a matrix."""

    def accumulate(sums: Sums, rows: list[Value], panel: View, ahead: Lookahead) -> None:
        sums.add_products([pixels[row] for row in rows], panel, sums.k.index(panel.shape[0]), ahead)

    return accumulate


class Split:
    """How a product is dealt out: a task takes `block` rows and `panels` panels, of one matrix or group."""

    def __init__(self, k: Builder, rows: Index, weights: View) -> None:
        block, panels = k.size("block"), k.size("panels")
        total_panels = weights.shape[1]
        grid = (0, pieces(rows, block), pieces(total_panels, panels))
        self.group, row_piece, panel_piece = k.unravel(k.task, grid)
        self.start, self.stop = share(k, row_piece, block, rows)
        self.count = self.stop - self.start
        self.panels = share(k, panel_piece, panels, total_panels)


def matmul(k: Builder, gemm: Gemm) -> None:
    """out[b * M + m, n] = epilogue(sum over c of x[b, m, c] * weights[b, c, n]), where x has M rows.

    `streamed` is how much input to fetch ahead for each row, as in `Upcoming`.
    """
    x, weights = k.tensor("x", gemm.dtype, 3), panels_argument(k, "weights", gemm, 4)
    out = k.record("out", Output, gemm.dtype, gemm.epilogue)
    split = Split(k, x.shape[1], weights)
    first_row = split.group * x.shape[1] + split.start
    upcoming = Upcoming(x[split.group, split.stop], split.count * k.size("streamed"))
    block = Block(split.count, lambda row: first_row + row, split.panels, 0, out.channels, upcoming)
    multiply_block(k, gemm, block, weights[split.group], out, from_matrix(x[split.group].shifted(split.start)))
