"""Direct convolution: the register tile reads each window where it lies in the input."""

from functools import reduce
from operator import and_

from tilewright.jit import INT64, Builder, Value, View
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Block, Gemm, Lookahead, Split, Sums, Upcoming, multiply_block, panels_argument
from tilewright.kernels.loops import product, runs
from tilewright.kernels.window import RowMap, Windows

OUT_ROW, OFFSET, IS_INTERIOR, CORNER = range(4)
"""The facts in the table that a task keeps, [fact, pixel]. The corner takes one for each axis."""


def direct(k: Builder, gemm: Gemm, rank: int) -> None:
    """out[pixel, o] = epilogue(sum over taps t and channels c of x[pixel's window at t, c] * weights[t, c, o]).

    `streamed` is how much input to fetch ahead for each pixel, as in `Upcoming`.
    """
    windows, out_rows, out_channels = Windows(k, gemm.dtype, rank), RowMap(k, rank), k.size("out_channels")
    weights, out = panels_argument(k, "weights", gemm, 4), k.record("out", Output, gemm.dtype, gemm.epilogue)
    table, lanes = k.scratch("table", INT64, 2), k.target.lanes(INT64)
    split, channels, streamed = Split(k, product(windows.grid), weights), windows.channels, k.size("streamed")

    # A run's last vector may pass its end. The next run overwrites that, and each fact has a spare vector at its end.
    with runs(k, split.start, split.stop, windows.grid) as (index, first, length), k.loop(0, length, lanes) as step:
        pixels = [*index[:-1], index[-1] + step + k.lane_numbers(lanes).astype(INT64)]
        offset, is_interior, corner = windows.locate(pixels, split.group)
        for number, fact in enumerate([out_rows.row(pixels), offset, is_interior.astype(INT64), *corner]):
            table.store(number, first - split.start + step, value=fact.splat(lanes))

    def accumulate(sums: Sums, rows: list[Value], panel: View, ahead: Lookahead) -> None:
        offsets = [table.load(OFFSET, row) for row in rows]
        is_interior = reduce(and_, (table.load(IS_INTERIOR, row) for row in rows)) > 0
        with k.when(is_interior), k.loop(0, windows.taps, windows.run) as tap:
            sources = [windows.under(offset, tap) for offset in offsets]
            sums.add_products(sources, panel.shifted(tap * channels), windows.run * channels, ahead)
        with k.when(~is_interior), k.loop(windows.taps) as tap:
            corners = [[table.load(CORNER + axis, row) for axis in range(rank)] for row in rows]
            sources = [windows.under_or_padding(offset, corner, tap) for offset, corner in zip(offsets, corners)]
            sums.add_products(sources, panel.shifted(tap * channels), channels, ahead)

    upcoming = Upcoming(windows.last_under(k.unravel(split.stop, windows.grid)), split.count * streamed)
    channel = split.group * out_channels
    block = Block(split.count, lambda row: table.load(OUT_ROW, row), split.panels, channel, out_channels, upcoming)
    multiply_block(k, gemm, block, weights[split.group], out, accumulate)
