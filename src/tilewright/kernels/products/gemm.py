"""The matrix product under MatMul, bands, and pointwise, direct, im2col and Winograd convolution.

Weights are packed in panels, `weights[panel, depth, column]`, each as wide as the register tile. The rows of the left
operand, which in a convolution are pixels, are read where they lie, unless the number format converts them first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, RegisterTile, Value, View
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.loops import pieces, share
from tilewright.kernels.products.depth_blocks import DepthBlock, DepthBlocks
from tilewright.kernels.products.nonzeros import Lines
from tilewright.kernels.products.prefetch import Lookahead, NextInput, next_panel
from tilewright.kernels.products.skipping import SPARE_ROWS, SkippingArguments, SkippingBlock
from tilewright.kernels.products.skipping_tile import SkippingTile
from tilewright.kernels.products.sums import LongSums, Sums
from tilewright.kernels.products.tile_format import Conversion, TileFormat


class Gemm(NamedTuple):
    """The options of any kernel that is built on the register tile."""

    number_format: TileFormat
    tile: RegisterTile
    ragged: bool
    """Whether the last panel is only partly used, so that stores need masks."""
    epilogue: EpilogueOptions
    part: int = 0
    """If not 0, sums are made this many terms at a time, as `LongSums`."""
    skipping: tuple[SkippingTile, ...] = ()
    """The tiles that a block may take in place of `tile`, to skip its zeros. They need plain float32."""

    @property
    def dtype(self) -> np.dtype:
        """The element type of the left operand in memory."""
        return self.number_format.dtype

    @property
    def result_type(self) -> np.dtype:
        """The type that the epilogue is given."""
        return self.number_format.result_type

    @property
    def spare_rows(self) -> int:
        """The rows after a block's whole tiles that a panel's waiting sums take."""
        return SPARE_ROWS if self.skipping else 0

    def width(self, k: Builder) -> int:
        """The columns of a tile, and of a panel."""
        return self.tile.vectors * k.target.lanes(self.number_format.types.sums)


def panels_argument(k: Builder, name: str, gemm: Gemm, rank: int) -> View:
    """Declare packed weights, whose last two axes are a dense panel."""
    packed = k.tensor(name, gemm.number_format.types.weights, rank)
    return gemm.number_format.panels_view(packed, gemm.width(k))


def conversion_record(k: Builder, gemm: Gemm) -> Conversion:
    """A record: the number format's own arguments, the scratch `rows` if it converts, and `skipping` if any."""
    number_format = gemm.number_format
    fields = number_format.declare(k)
    rows = k.scratch("rows", number_format.types.left, 2) if number_format.converts_rows else None
    skipping = k.record("skipping", SkippingArguments, gemm.skipping) if gemm.skipping else None
    return Conversion(k, gemm.tile, fields, rows, skipping=skipping)


class TaskShare:
    """A record: the running task's part of some products: one block of rows and `panels` panels, of one group.

    The rows are cut into `blocks` of whole tiles, which have `height` rows. The longer blocks are spread among the
    shorter, so that threads with equal runs of tasks have equal work, and the same pixels in layer after layer.
    """

    def __init__(self, k: Builder, rows: Index, weights: View) -> None:
        blocks = k.size("blocks")
        height = k.size("height")
        panels = k.size("panels")
        total_panels = weights.shape[1]
        grid = (0, blocks, pieces(total_panels, panels))
        self.group, row_piece, panel_piece = k.unravel(k.task, grid)
        tile_count = pieces(rows, height)
        self.start = row_piece * tile_count // blocks * height
        self.stop = k.minimum((row_piece + 1) * tile_count // blocks * height, rows)
        self.count = self.stop - self.start
        self.panels = share(k, panel_piece, panels, total_panels)


Accumulate = Callable[[Sums, list[Value], View, Lookahead | None], None]
"""`accumulate(sums, rows, panel, lookahead)` adds the products of some rows of a block with a panel."""


@dataclass(frozen=True)
class LeftOperand:
    """An `Accumulate` that also says where its terms lie, so that zeros among them can be skipped."""

    accumulate: Accumulate
    lines: Lines

    def __call__(self, sums: Sums, rows: list[Value], panel: View, ahead: Lookahead | None) -> None:
        self.accumulate(sums, rows, panel, ahead)


def from_matrix(gemm: Gemm, conversion: Conversion, left: View, count: Value) -> Accumulate:
    """Sums whose left operand is the first `count` rows of a matrix. The format converts those rows here, once."""
    if conversion.rows is not None:
        gemm.number_format.convert_rows(conversion, left, count, conversion.rows)
        left = conversion.rows

    def accumulate(sums: Sums, rows: list[Value], panel: View, ahead: Lookahead | None) -> None:
        # Choosing among addresses takes no product for each row. That shows in sums of a few steps.
        first, *others = left[rows[0]].evenly_spaced(left.strides[0], len(rows))
        others = [line.where(count - rows[0] > step, first) for step, line in enumerate(others, 1)]
        sums.add_products([first, *others], panel, panel.shape[0], ahead)

    return LeftOperand(accumulate, Lines(1, left.shape[-1], lambda row, _: left[row]))


class Block(NamedTuple):
    """The part of an output that one task computes."""

    rows: Value
    output_row: Callable[[Value], Index]
    """Where each of the block's rows lies in the output."""
    panels: tuple[Index, Index]
    first_channel: Index
    channels: Index
    """The channels that all the panels make together, from `first_channel` on."""
    next_input: NextInput | None = None
    has_table: bool = False
    """Whether `output_row` reads a table, and so cannot be asked for a row past the block's end."""
    taken_percent: Value | None = None
    """The share of their steps that the tiles take, if they leave some out. The next panel has to arrive as soon."""

    def output_rows(self, rows: list[Value]) -> list[Index]:
        """Where a tile's rows go. Rows that do not stop at the last lie at fixed distances, which saves arithmetic."""
        return [self.output_row(row if self.has_table else rows[0] + step) for step, row in enumerate(rows)]


class BlockProduct(NamedTuple):
    """Computes a block of the output. Each panel stays in the cache while all the block's tiles pass over it."""

    gemm: Gemm
    block: Block
    conversion: Conversion
    accumulate: Accumulate
    out: Output

    def multiply(self, weights: View, depth_block: DepthBlock | None = None) -> None:
        """Multiply by each of the block's panels of weights[panel, depth, column]."""
        destination = _Destination(self.gemm, self.block, self.out, depth_block, self._panel_rows())
        with self.dense_panels(weights, depth_block) as (number, first_row):
            panel = weights[number]
            self._multiply_rows(panel, number, first_row, self._lookahead(panel, number), destination)

    @contextmanager
    def dense_panels(self, weights: View, depth_block: DepthBlock | None = None) -> Iterator[tuple[Value, Index]]:
        """Skip zeros where the kernel can and it gains. Then give each panel that is left, and its first row left."""
        k = self.conversion.k
        block = self.block
        if self.conversion.skipping is None:
            with k.loop(*block.panels) as number:
                yield number, 0
            return
        assert isinstance(self.accumulate, LeftOperand)
        progress = SkippingBlock(
            self.conversion.skipping,
            self.accumulate.lines,
            block.rows,
            weights,
            block.panels,
            block.channels,
            block.next_input,
        ).multiply(_Destination(self.gemm, block, self.out, depth_block, self._panel_rows()).finish_tile)
        with k.loop(progress.panel.value, block.panels[1]) as number:
            yield number, progress.finished_rows(number)

    def multiply_panel(
        self, panel: View, number: Value, ahead: Lookahead, depth_block: DepthBlock | None, first_row: Index = 0
    ) -> None:
        """Multiply by the panel of this number, whose sums are the only ones that wait for the next depth block."""
        destination = _Destination(self.gemm, self.block, self.out, depth_block, panel_rows=0)
        self._multiply_rows(panel, number, first_row, ahead, destination)

    def _panel_rows(self) -> Value:
        """The rows that each panel's waiting sums take."""
        height = self.gemm.tile.rows
        return pieces(self.block.rows, height) * height + self.gemm.spare_rows

    def _multiply_rows(
        self, panel: View, number: Value, first_row: Index, ahead: Lookahead, destination: "_Destination"
    ) -> None:
        with tiles(self.conversion.k, self.gemm.tile, self.block.rows, first_row) as (first, rows):
            destination.prefetch_output(number, rows)
            sums = self._start_sums(panel, number)
            if destination.depth_block is not None:
                destination.waiting_at(number, first).begin(sums.rows)
                sums.start()
            self.accumulate(sums, rows, panel, ahead)
            sums.finish()
            results = self.gemm.number_format.finish_sums(self.conversion, sums, panel, rows)
            destination.finish_tile(number, rows, results)

    def _lookahead(self, panel: View, number: Value) -> Lookahead:
        """What to fetch while a panel is in use: a share of the next block's input, or else the next panel."""
        k = self.conversion.k
        terms = self.gemm.number_format.types.terms
        tile_count = pieces(self.block.rows, self.gemm.tile.rows)
        if self.block.taken_percent is not None:
            tile_count = k.maximum(tile_count * self.block.taken_percent // 100, 1)
        stream = next_panel(panel, tile_count, terms)
        if self.block.next_input is not None:
            first, stop = self.block.panels
            steps = tile_count * panel.shape[0] // terms
            stream = self.block.next_input.share(k, number - first, stop - first, steps, otherwise=stream)
        return Lookahead(k, stream)

    def _start_sums(self, panel: View, number: Value) -> Sums:
        sums = self.gemm.number_format.start_sums(self.conversion, panel, number)
        return LongSums(sums, self.gemm.part) if self.gemm.part else sums


class _Destination(NamedTuple):
    """Where a tile's results go: through the epilogue, or before the last depth block, to the sums that wait."""

    gemm: Gemm
    block: Block
    out: Output
    depth_block: DepthBlock | None
    panel_rows: Index
    """How far each panel's sums wait below those of the panel before it."""

    def waiting_at(self, number: Value, row: Value) -> DepthBlock:
        assert self.depth_block is not None
        return self.depth_block.at((number - self.block.panels[0]) * self.panel_rows + row)

    def prefetch_output(self, number: Value, rows: list[Value]) -> None:
        """A short sum is over before its lines arrive, so the lines that are fetched lie one tile further on."""
        k = number.k
        width = self.gemm.width(k)
        channel = self.block.first_channel + number * width
        with nullcontext() if self.depth_block is None else k.when(self.depth_block.is_last):
            first, *others = (row + self.gemm.tile.rows for row in self.block.output_rows(rows))
            if self.block.has_table:
                for row in (first, *others):
                    self.out.prefetch(row, channel, width, self.gemm.ragged)
            else:
                step = self.block.output_row(k.index(1)) - self.block.output_row(k.index(0))
                self.out.prefetch(first, channel, width, self.gemm.ragged, len(rows), step)

    def finish_tile(self, number: Value, rows: list[Value], results: list[list[Value]]) -> None:
        if self.depth_block is None:
            return self._write_tile(number, rows, results)
        k = number.k
        own_block = self.waiting_at(number, rows[0])
        totals = own_block.totals(results)
        with k.when(~own_block.is_last):
            own_block.keep(totals)
        with k.when(own_block.is_last):
            self._write_tile(number, rows, totals)

    def _write_tile(self, number: Value, rows: list[Value], results: list[list[Value]]) -> None:
        block = self.block
        before = number * self.gemm.width(number.k)
        exists = [None, *(block.rows - rows[0] > step for step in range(1, len(rows)))]
        tile = [TileRow(*each) for each in zip(block.output_rows(rows), results, exists)]
        self.out.write_tile(tile, block.first_channel + before, block.channels - before if self.gemm.ragged else None)


@contextmanager
def tiles(k: Builder, tile: RegisterTile, count: Value, start: Index = 0) -> Iterator[tuple[Value, list[Value]]]:
    """Cover `count` rows with tiles, giving each one's first row and its rows. Rows past the end repeat the last."""
    with k.loop(start, count, tile.rows) as first:
        yield first, [first, *(k.minimum(first + row, count - 1) for row in range(1, tile.rows))]


def matmul(k: Builder, gemm: Gemm, has_depth_blocks: bool = False) -> None:
    """out[b * M + m, n] = epilogue(sum over c of x[b, m, c] * weights[b, c, n]), where x has M rows.

    `streamed` is how many elements of input to fetch ahead for each row, as in `NextInput`. With depth blocks, each
    block has panels of its own, and the first axis of the weights is [b, depth block].
    """
    x = k.tensor("x", gemm.dtype, 3)
    weights = panels_argument(k, "weights", gemm, 4)
    out = k.record("out", Output, gemm.result_type, gemm.epilogue)
    conversion = k.record("conversion", conversion_record, gemm)
    task = k.record("task", TaskShare, x.shape[1], weights)
    streamed = k.size("streamed")
    depth_blocks = k.record("depth_blocks", DepthBlocks, gemm.result_type) if has_depth_blocks else None

    first_row = task.group * x.shape[1] + task.start
    left = x[task.group].shifted(task.start)
    next_input = NextInput(x[task.group, task.stop], task.count * streamed)
    block = Block(task.count, lambda row: first_row + row, task.panels, 0, out.channels, next_input)
    conversion = conversion._replace(group=task.group)
    if depth_blocks is None:
        accumulate = from_matrix(gemm, conversion, left, task.count)
        BlockProduct(gemm, block, conversion, accumulate, out).multiply(weights[task.group])
        return

    depth = x.shape[2]
    count = pieces(depth, depth_blocks.length)
    with depth_blocks.loop(depth) as depth_block:
        number = depth_block.start // depth_blocks.length
        length = depth_block.stop - depth_block.start
        conversion = conversion._replace(first_term=depth_block.start)
        columns = left.shifted(0, depth_block.start).restrided((task.count, length), left.strides)
        accumulate = from_matrix(gemm, conversion, columns, task.count)
        panels = _with_depth(gemm, weights[task.group * count + number], length)
        block = block._replace(next_input=next_input.part(number, count))
        BlockProduct(gemm, block, conversion, accumulate, out).multiply(panels, depth_block)


def _with_depth(gemm: Gemm, panels: View, depth: Value) -> View:
    """panels[panel, depth, column] of a depth block that may not fill them. A panel holds whole steps."""
    terms = gemm.number_format.types.terms
    return panels.restrided((panels.shape[0], pieces(depth, terms) * terms, panels.shape[2]), panels.strides)
