"""Direct convolution: the register tile reads each window where it lies in the input."""

from functools import reduce
from operator import and_

from tilewright.jit import INT64, Builder, Value, View
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Block, Gemm, Lookahead, Split, Sums, Upcoming, multiply_block, panels_argument
from tilewright.kernels.loops import product, walk
from tilewright.kernels.window import RowMap, Windows

OUT_ROW, OFFSET, IS_INTERIOR, CORNER = range(4)
"""The columns of the table that a task keeps about its pixels. The corner takes one for each axis."""


def direct(k: Builder, gemm: Gemm, rank: int) -> None:
    """out[pixel, o] = epilogue(sum over taps t and channels c of x[pixel's window at t, c] * weights[t, c, o])."""
    windows, out_rows, out_channels = Windows(k, gemm.dtype, rank), RowMap(k, rank), k.size("out_channels")
    weights, out = panels_argument(k, "weights", gemm, 4), Output(k, gemm.dtype, gemm.epilogue)
    table = k.scratch("table", INT64, 2).restrided((0, CORNER + rank), (CORNER + rank, 1))
    split, channels, streamed = Split(k, product(windows.grid), weights), windows.channels, k.size("streamed")

    with walk(k, split.start, split.stop, windows.grid) as (pixel, number):
        offset, is_interior, corner = windows.locate(pixel, split.group)
        for column, fact in enumerate([out_rows.row(pixel), offset, is_interior.astype(INT64), *corner]):
            table.store(number - split.start, column, value=fact)

    def accumulate(sums: Sums, rows: list[Value], panel: View, ahead: Lookahead) -> None:
        offsets = [table.load(row, OFFSET) for row in rows]
        is_interior = reduce(and_, (table.load(row, IS_INTERIOR) for row in rows)) > 0
        with k.when(is_interior), k.loop(0, windows.taps, windows.run) as tap:
            sources = [windows.under(offset, tap) for offset in offsets]
            sums.add_products(sources, panel.shifted(tap * channels), windows.run * channels, ahead)
        with k.when(~is_interior), k.loop(windows.taps) as tap:
            corners = [[table.load(row, CORNER + axis) for axis in range(rank)] for row in rows]
            sources = [windows.under_or_padding(offset, corner, tap) for offset, corner in zip(offsets, corners)]
            sums.add_products(sources, panel.shifted(tap * channels), channels, ahead)

    upcoming = Upcoming(windows.last_under(k.unravel(split.stop, windows.grid)), split.count * streamed)
    channel = split.group * out_channels
    block = Block(split.count, lambda row: table.load(row, OUT_ROW), split.panels, channel, out_channels, upcoming)
    multiply_block(k, gemm, block, weights[split.group], out, accumulate)
