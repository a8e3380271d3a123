"""The matrix product under pointwise, direct, im2col and Winograd convolution, bands, and MatMul.

Weights are packed in panels, `weights[panel, depth, column]`, each as wide as the register tile. Pixels are read where
they lie, one step at a time, so they need no packing unless they have to become int16 first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, INT16, INT32, INT64, UINT8, Builder, Index, RegisterTile, Value, View, products
from tilewright.jit.products import INT16_PRODUCTS, OperandTypes
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.loops import pieces, share
from tilewright.kernels.products.guarded_sums import Guard, GuardedSums
from tilewright.kernels.products.int16 import scale_rows, widen_rows
from tilewright.kernels.products.prefetch import Lookahead, NextInput, next_panel
from tilewright.kernels.products.sums import LongSums, Sums


class Gemm(NamedTuple):
    """The options of any kernel that is built on the register tile."""

    dtype: np.dtype
    """That of the pixels in memory."""
    types: OperandTypes
    tile: RegisterTile
    ragged: bool
    """Whether the last panel is only partly used, so that stores need masks."""
    epilogue: EpilogueOptions
    part: int = 0
    """If not 0, sums are made this many terms at a time, as `LongSums`."""
    guard: Guard = Guard.PIXELS
    """It matters only for bytes, on a CPU where they `may_saturate`."""

    @property
    def is_quantised(self) -> bool:
        """Whether the pixels are bytes with a zero point. The sums are then exact, and reach the epilogue as int32."""
        return self.types.terms > 1 and self.dtype == UINT8

    @property
    def is_scaled(self) -> bool:
        """Whether the pixels are floats that are rounded to int16. The sums reach the epilogue as floats."""
        return self.types.terms > 1 and self.dtype == FLOAT32

    @property
    def sums_type(self) -> np.dtype:
        """The type that the epilogue is given."""
        return FLOAT32 if self.is_scaled else self.types.sums


def panels_argument(k: Builder, name: str, gemm: Gemm, rank: int) -> View:
    """Declare packed weights, whose last two axes are a dense panel. The view leaves out an integer panel's trailer."""
    view = k.tensor(name, gemm.types.weights, rank)
    width = gemm.tile.vectors * k.target.lanes(gemm.types.sums)
    depth = view.shape[-2] - gemm.types.terms if gemm.types.terms > 1 else view.shape[-2]
    return view.restrided((*view.shape[:-2], depth, width), (*view.strides[:-2], width, 1))


def trailer(sums: Sums, panel: View, dtype: np.dtype) -> list[Value]:
    """The row that ends an integer panel, as one vector for each of the tile's. `pack_integers` writes it."""
    step = sums.lanes * sums.types.terms
    return [panel.vector(panel.shape[0], j * step).reinterpret(dtype) for j in range(sums.tile.vectors)]


def scale_back(sums: Sums, panel: View, pixel_steps: list[Value]) -> list[list[Value]]:
    """A tile of int16 products as floats: each sum times its filter's step and its pixel's."""
    filter_steps = trailer(sums, panel, FLOAT32)
    return [
        [total.value.astype(FLOAT32) * filter_step * pixel_step for total, filter_step in zip(row, filter_steps)]
        for row, pixel_step in zip(sums.rows, pixel_steps)
    ]


class Conversion:
    """A record: how pixels become the tile's operands, and its sums the epilogue's input.

    It has no fields for plain products. Quantised pixels have a `zero_point`. For int16 products there is a scratch
    of `rows`, and scaled ones also have `balance` and `steps`, as in `kernels.products.int16`. `Guard.WEIGHTS` has its
    table, `large_weights[panel, part]`.
    """

    def __init__(self, k: Builder, gemm: Gemm) -> None:
        self._k = k
        self._gemm = gemm
        if gemm.is_quantised:
            self._zero_point = k.tensor("zero_point", UINT8, 1).load(0)
        if gemm.types == INT16_PRODUCTS:
            self._rows = k.scratch("rows", INT16, 2)
        if gemm.guard is Guard.WEIGHTS:
            self._large_weights = k.tensor("large_weights", INT64, 2)
        if gemm.is_scaled:
            self._balance = k.tensor("balance", FLOAT32, 2)
            self._steps = k.scratch("steps", FLOAT32, 1)

    def operands(self, pixels: View, count: Value, group: Index = 0) -> View:
        """The first `count` rows of `pixels`, in the type that the tile multiplies."""
        if self._gemm.types != INT16_PRODUCTS:
            return pixels
        if self._gemm.is_scaled:
            scale_rows(self._k, pixels, count, self._balance[group], self._rows, self._steps)
        else:
            widen_rows(self._k, pixels, count, self._zero_point, self._rows)
        return self._rows

    def start(self, panel: View, number: Value) -> Sums:
        """A tile of sums for the panel of this number, that no product has been added to."""
        k = self._k
        gemm = self._gemm
        if gemm.types.terms < 4:
            return LongSums(k, gemm.types, gemm.tile, gemm.part) if gemm.part else Sums(k, gemm.types, gemm.tile)
        if not products.may_saturate(k.target) or gemm.types != products.BYTE_PRODUCTS:
            sums = Sums(k, gemm.types, gemm.tile)
        elif gemm.guard is Guard.NONE:
            sums = Sums(k, gemm.types, gemm.tile, products.add_small_byte_products)
        else:
            sums = GuardedSums(k, gemm.tile, self._large_weights[number] if gemm.guard is Guard.WEIGHTS else None)
        # Bytes are multiplied as they lie, so the zero point's share of each sum is taken off beforehand.
        zero_point = self._zero_point.astype(INT32) - (0 if gemm.types.pixels == UINT8 else 128)
        offsets = [-zero_point * column_sums for column_sums in trailer(sums, panel, INT32)]
        for row in sums.rows:
            for total, offset in zip(row, offsets):
                total.value = offset
        return sums

    def finish(self, sums: Sums, panel: View, rows: list[Value]) -> list[list[Value]]:
        """The finished sums of these rows of the block."""
        sums.finish()
        if self._gemm.is_scaled:
            return scale_back(sums, panel, [self._steps.load(row) for row in rows])
        return sums.values()


class TaskShare:
    """A record: the running task's part of some products. It takes `block` rows and `panels` panels of one group."""

    def __init__(self, k: Builder, rows: Index, weights: View) -> None:
        block = k.size("block")
        panels = k.size("panels")
        total_panels = weights.shape[1]
        grid = (0, pieces(rows, block), pieces(total_panels, panels))
        self.group, row_piece, panel_piece = k.unravel(k.task, grid)
        self.start, self.stop = share(k, row_piece, block, rows)
        self.count = self.stop - self.start
        self.panels = share(k, panel_piece, panels, total_panels)


@contextmanager
def tiles(k: Builder, tile: RegisterTile, count: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Cover `count` rows with tiles, giving each one's first row and its rows. Rows past the end repeat the last."""
    with k.loop(0, count, tile.rows) as first:
        yield first, [first, *(k.minimum(first + row, count - 1) for row in range(1, tile.rows))]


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


Accumulate = Callable[[Sums, list[Value], View, Lookahead | None], None]
"""`accumulate(sums, rows, panel, lookahead)` adds the products of some rows of a block with a panel."""


def from_matrix(pixels: View) -> Accumulate:
    """Sums whose rows are those of a matrix."""

    def accumulate(sums: Sums, rows: list[Value], panel: View, ahead: Lookahead | None) -> None:
        sums.add_products([pixels[row] for row in rows], panel, panel.shape[0], ahead)

    return accumulate


def multiply_block(
    k: Builder, gemm: Gemm, block: Block, conversion: Conversion, weights: View, out: Output, accumulate: Accumulate
) -> None:
    """Compute a block of the output. Each panel stays in the cache while all the block's tiles pass over it."""
    width = gemm.tile.vectors * k.target.lanes(gemm.types.sums)
    with k.loop(*block.panels) as number:
        panel = weights[number]
        channel = block.first_channel + number * width
        ahead = _lookahead(k, gemm, block, panel, number)
        with tiles(k, gemm.tile, block.rows) as (_, rows):
            # A short sum is over before its lines arrive, so these lie one tile further on.
            for row in rows:
                out.prefetch(block.output_row(row) + gemm.tile.rows, channel, width)
            sums = conversion.start(panel, number)
            accumulate(sums, rows, panel, ahead)
            write_tile(block, number, rows, conversion.finish(sums, panel, rows), out, gemm.ragged)


def _lookahead(k: Builder, gemm: Gemm, block: Block, panel: View, number: Value) -> Lookahead:
    """What to fetch while a panel is in use: a share of the next block's input, or else the next panel."""
    tile_count = pieces(block.rows, gemm.tile.rows)
    stream = next_panel(panel, tile_count, gemm.types.terms)
    if block.next_input is not None:
        first, stop = block.panels
        steps = tile_count * panel.shape[0] // gemm.types.terms
        stream = block.next_input.share(k, number - first, stop - first, steps, otherwise=stream)
    return Lookahead(k, stream)


def write_tile(
    block: Block, panel: Value, rows: list[Value], sums: list[list[Value]], out: Output, is_ragged: bool
) -> None:
    """Finish the sums of some `rows` of a block, as `tiles` gives them, with the panel of this number."""
    skipped = panel * (len(sums[0]) * sums[0][0].lanes)
    exists = [None, *(rows[0] + step < block.rows for step in range(1, len(rows)))]
    tile = [TileRow(block.output_row(row), vectors, there) for row, vectors, there in zip(rows, sums, exists)]
    out.write_tile(tile, block.first_channel + skipped, block.channels - skipped if is_ragged else None)


def matmul(k: Builder, gemm: Gemm) -> None:
    """out[b * M + m, n] = epilogue(sum over c of x[b, m, c] * weights[b, c, n]), where x has M rows.

    `streamed` is how many elements of input to fetch ahead for each row, as in `NextInput`.
    """
    x = k.tensor("x", gemm.dtype, 3)
    weights = panels_argument(k, "weights", gemm, 4)
    out = k.record("out", Output, gemm.sums_type, gemm.epilogue)
    conversion = k.record("conversion", Conversion, gemm)
    task = k.record("task", TaskShare, x.shape[1], weights)
    streamed = k.size("streamed")

    first_row = task.group * x.shape[1] + task.start
    next_input = NextInput(x[task.group, task.stop], task.count * streamed)
    block = Block(task.count, lambda row: first_row + row, task.panels, 0, out.channels, next_input)
    pixels = conversion.operands(x[task.group].shifted(task.start), task.count, task.group)
    multiply_block(k, gemm, block, conversion, weights[task.group], out, from_matrix(pixels))
