"""Direct convolution: the register tile reads each window where it lies in the input."""

from functools import reduce
from operator import and_

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.kernels.elementwise.epilogue import Output
from tilewright.kernels.loops import pieces, product, runs
from tilewright.kernels.products.gemm import (
    Accumulate,
    Block,
    Conversion,
    Gemm,
    TaskShare,
    multiply_block,
    panels_argument,
    tiles,
    write_tile,
)
from tilewright.kernels.products.prefetch import Lookahead, NextInput, next_panel
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import RowMap, Windows

OUT_ROW, OFFSET, IS_INTERIOR, CORNER = range(4)
"""The facts in the table that a task keeps, [fact, pixel]. The corner takes one for each axis."""


def direct(k: Builder, gemm: Gemm, rank: int, in_passes: bool = False) -> None:
    """out[pixel, o] = epilogue(sum over taps t and channels c of x[pixel's window at t, c] * weights[t, c, o]).

    `streamed` is how many elements of input to fetch ahead for each pixel, as in `NextInput`.
    """
    windows = k.record("windows", Windows, gemm.dtype, rank)
    weights = panels_argument(k, "weights", gemm, 4)
    out = k.record("out", Output, gemm.sums_type, gemm.epilogue)
    out_rows = k.record("out_rows", RowMap, rank)
    out_channels = k.size("out_channels")
    conversion = k.record("conversion", Conversion, gemm)
    table = k.scratch("table", INT64, 2)
    task = k.record("task", TaskShare, product(windows.grid), weights)
    streamed = k.size("streamed")
    passes = k.record("passes", _Passes, gemm) if in_passes else None

    locate_pixels(k, windows, out_rows, task.group, task.start, task.stop, table)
    next_input = NextInput(windows.last_under(k.unravel(task.stop, windows.grid)), task.count * streamed)
    first_channel = task.group * out_channels
    block = Block(task.count, table[OUT_ROW].load, task.panels, first_channel, out_channels, next_input)
    if passes is None:
        accumulate = from_windows(k, windows, table, rank, (0, windows.taps))
        multiply_block(k, gemm, block, conversion, weights[task.group], out, accumulate)
    else:
        passes.multiply_block(block, windows, table, rank, weights[task.group], out)


class _Passes:
    """A record: how to go through a panel of floats that the cache cannot hold, so many `taps` in each pass.

    All the block's tiles take one pass before the next begins. Their sums wait in the scratch `sums[row, column]`, and
    go on from there, so a result has the same bits as without passes.
    """

    def __init__(self, k: Builder, gemm: Gemm) -> None:
        self._taps = k.size("taps")
        self._sums = k.scratch("sums", gemm.dtype, 2)
        self._k = k
        self._gemm = gemm

    def multiply_block(
        self, block: Block, windows: Windows, table: View, rank: int, weights: View, out: Output
    ) -> None:
        k = self._k
        gemm = self._gemm
        with k.loop(*block.panels) as number, k.loop(0, windows.taps, self._taps) as start:
            panel = weights[number]
            stop = k.minimum(start + self._taps, windows.taps)
            this_pass = panel.restrided(((stop - start) * windows.channels, panel.shape[1]), panel.strides)
            next_pass = next_panel(this_pass.shifted(start * windows.channels), pieces(block.rows, gemm.tile.rows))
            ahead = Lookahead(k, next_pass)
            accumulate = from_windows(k, windows, table, rank, (start, stop))
            with tiles(k, gemm.tile, block.rows) as (first, rows):
                sums = Sums(k, gemm.types, gemm.tile)
                places = [
                    (total, (first + i, j * sums.lanes))
                    for i, row in enumerate(sums.rows)
                    for j, total in enumerate(row)
                ]
                with k.when(start > 0):
                    for total, place in places:
                        total.value = self._sums.vector(*place)
                accumulate(sums, rows, panel, ahead)
                with k.when(stop < windows.taps):
                    for total, place in places:
                        self._sums.store(*place, value=total.value)
                with k.when(stop >= windows.taps):
                    write_tile(block, number, rows, sums.values(), out, gemm.ragged)


def locate_pixels(
    k: Builder, windows: Windows, out_rows: RowMap, group: Value, start: Value, stop: Value, table: View
) -> None:
    """Fill the table for the output pixels from `start` to `stop`, a vector of them at a time."""
    lanes = k.target.lanes(INT64)
    # A run's last vector may pass its end. The next run overwrites that, and each fact has a spare vector at its end.
    with runs(k, start, stop, windows.grid) as (index, first, length), k.loop(0, length, lanes) as step:
        pixels = [*index[:-1], index[-1] + step + k.lane_numbers(lanes).astype(INT64)]
        offset, is_interior, corner = windows.locate(pixels, group)
        for number, fact in enumerate([out_rows.row(pixels), offset, is_interior.astype(INT64), *corner]):
            table.store(number, first - start + step, value=fact.splat(lanes))


def from_windows(k: Builder, windows: Windows, table: View, rank: int, taps: tuple[Index, Index]) -> Accumulate:
    """Sums whose rows are windows, over a range of taps. Only a tile that touches the padding tests each tap."""
    channels: Index = windows.channels

    def accumulate(sums: Sums, rows: list[Value], panel: View, ahead: Lookahead | None) -> None:
        offsets = [table.load(OFFSET, row) for row in rows]
        is_interior = reduce(and_, (table.load(IS_INTERIOR, row) for row in rows)) > 0
        with k.when(is_interior), k.loop(*taps, windows.run) as tap:
            sources = [windows.under(offset, tap) for offset in offsets]
            sums.add_products(sources, panel.shifted(tap * channels), windows.run * channels, ahead)
        with k.when(~is_interior), k.loop(*taps) as tap:
            corners = [[table.load(CORNER + axis, row) for axis in range(rank)] for row in rows]
            sources = [windows.under_or_padding(offset, corner, tap) for offset, corner in zip(offsets, corners)]
            sums.add_products(sources, panel.shifted(tap * channels), channels, ahead)

    return accumulate
