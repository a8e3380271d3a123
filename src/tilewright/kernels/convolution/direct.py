"""Direct convolution: the register tile reads each window where it lies in the input."""

from contextlib import nullcontext
from functools import reduce
from operator import and_, or_

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.kernels.elementwise.epilogue import Output
from tilewright.kernels.loops import pieces, product, runs
from tilewright.kernels.products.depth_blocks import DepthBlocks
from tilewright.kernels.products.gemm import (
    Accumulate,
    Block,
    BlockProduct,
    Gemm,
    LeftOperand,
    TaskShare,
    conversion_record,
    panels_argument,
)
from tilewright.kernels.products.nonzeros import Lines
from tilewright.kernels.products.prefetch import Lookahead, NextInput, next_panel
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import RowMap, Windows

OUT_ROW, OFFSET, IS_INTERIOR, CORNER = range(4)
"""The facts in the table that a task keeps, [fact, pixel]. The corner takes one for each axis."""


def direct(k: Builder, gemm: Gemm, rank: int, has_depth_blocks: bool = False, skips_padding: bool = False) -> None:
    """out[pixel, o] = epilogue(sum over taps t and channels c of x[pixel's window at t, c] * weights[t, c, o]).

    `streamed` is how many elements of input to fetch ahead for each pixel, as in `NextInput`. Depth blocks are counted
    in taps, and leave the bits of the result as they are.

    Where the padding adds nothing to a sum, a kernel that `skips_padding` takes each block's pixels in the given
    `order`, and a tile leaves out the taps that lie on the padding for all its rows.
    """
    windows = k.record("windows", Windows, gemm.dtype, rank)
    weights = panels_argument(k, "weights", gemm, 4)
    out = k.record("out", Output, gemm.result_type, gemm.epilogue)
    out_rows = k.record("out_rows", RowMap, rank)
    out_channels = k.size("out_channels")
    conversion = k.record("conversion", conversion_record, gemm)
    table = k.scratch("table", INT64, 2)
    task = k.record("task", TaskShare, product(windows.grid), weights)
    streamed = k.size("streamed")
    depth_blocks = k.record("depth_blocks", DepthBlocks, gemm.result_type, resumes=True) if has_depth_blocks else None
    order = k.record("order", _PixelOrder) if skips_padding else None

    locate_pixels(k, windows, out_rows, task.group, task.start, task.stop, order.unordered if order else table)
    if order:
        with k.loop(task.count) as row:
            for fact in range(CORNER + rank):
                table.store(fact, row, value=order.unordered.load(fact, order.pixels.load(task.start + row)))
    next_input = NextInput(windows.last_under(k.unravel(task.stop, windows.grid)), task.count * streamed)
    first_channel = task.group * out_channels
    block = Block(task.count, table[OUT_ROW].load, task.panels, first_channel, out_channels, next_input, has_table=True)
    if order:
        block = block._replace(taken_percent=order.taken_percent)
    conversion = conversion._replace(group=task.group)
    panels = weights[task.group]
    all_taps = from_windows(k, windows, table, rank, (0, windows.taps), skips_padding)
    whole = BlockProduct(gemm, block, conversion, all_taps, out)
    if depth_blocks is None:
        whole.multiply(panels)
        return

    # A panel's depth blocks follow each other, so only one panel's sums wait, and the weights are read in order.
    with whole.dense_panels(panels) as (number, first_row), depth_blocks.loop(windows.taps) as taps:
        panel = panels[number]
        terms = (taps.stop - taps.start) * windows.channels
        in_use = panel.shifted(taps.start * windows.channels).restrided((terms, panel.shape[1]), panel.strides)
        ahead = Lookahead(k, next_panel(in_use, pieces(task.count, gemm.tile.rows)))
        accumulate = from_windows(k, windows, table, rank, (taps.start, taps.stop))
        whole._replace(accumulate=accumulate).multiply_panel(panel, number, ahead, taps, first_row)


class _PixelOrder:
    """A record: the `pixels` of its block that each row takes, and a scratch for the table in their natural order."""

    def __init__(self, k: Builder) -> None:
        self.pixels = k.tensor("pixels", INT64, 1)
        self.unordered = k.scratch("unordered", INT64, 2)
        self.taken_percent = k.size("taken_percent")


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


def from_windows(
    k: Builder, windows: Windows, table: View, rank: int, taps: tuple[Index, Index], skips_padding: bool = False
) -> Accumulate:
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
            are_inside = (windows.is_inside(corner, tap) for corner in corners)
            with k.when(reduce(or_, are_inside)) if skips_padding else nullcontext():
                sums.add_products(sources, panel.shifted(tap * channels), channels, ahead)

    def line(row: Value, tap: Value) -> View:
        corner = [table.load(CORNER + axis, row) for axis in range(rank)]
        return windows.under_or_padding(table.load(OFFSET, row), corner, tap)

    return LeftOperand(accumulate, Lines(windows.taps, channels, line))
