"""Direct convolution: the register tile reads each window where it lies in the input."""

from tilewright.jit import INT64, Builder, Value, View
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Block, Gemm, Lookahead, Split, Sums, multiply_block, panels_argument
from tilewright.kernels.loops import dot, nest, product, walk
from tilewright.kernels.window import RowMap, Sliding, inside

OUT_ROW, OFFSET, CORNER = range(3)
"""The columns of the table that a task keeps about its pixels. The corner takes one for each axis."""


def direct(k: Builder, gemm: Gemm, rank: int) -> None:
    """out[pixel, o] = epilogue(sum over taps t and channels c of x[pixel's window at t, c] * weights[t, c, o]).

    `x` is channels-last. `joins` says that the taps of a line lie end to end in memory.
    """
    x, zeros = k.tensor("x", gemm.dtype, rank + 2), k.tensor("zeros", gemm.dtype, 1)
    weights, out = panels_argument(k, "weights", gemm, 4), Output(k, gemm.dtype, gemm.epilogue)
    window, joins = Sliding(k, rank), k.size("joins") > 0
    channels, out_channels = k.size("channels"), k.size("out_channels")
    out_rows = RowMap(k, rank)
    table = k.scratch("table", INT64, 2).restrided((0, CORNER + rank), (CORNER + rank, 1))
    size, grid = x.shape[1:-1], (x.shape[0], *window.out_size)
    split = Split(k, product(grid), weights)

    with walk(k, split.start, split.stop, grid) as (pixel, number):
        corner = window.corner(pixel[1:])
        offset = dot([pixel[0], *corner], x.strides) + split.group * channels
        for column, fact in enumerate([out_rows.row(pixel), offset, *corner]):
            table.store(number - split.start, column, value=fact)

    def source(row: Value, reach: list[Value]) -> View:
        """The channels under one tap of a row's window."""
        position = [table.load(row, CORNER + axis) + reach[axis] for axis in range(rank)]
        line = x.moved(table.load(row, OFFSET) + dot(reach, x.strides[1:])).restrided((channels,), (1,))
        return line.where(inside(position, size), zeros)

    def accumulate(sums: Sums, rows: list[Value], panel: View, ahead: Lookahead) -> None:
        # Away from the left and right edges, a line of taps is one long run of channels. With few channels, as in a
        # network's first layer, that is what keeps the inner loop long.
        whole_lines, line_taps = joins, window.taps[-1]
        for row in rows:
            left = table.load(row, CORNER + rank - 1)
            whole_lines &= (left >= 0) & (left + line_taps <= size[-1])
        run = k.select(whole_lines, line_taps, 1)
        depth = k.variable(0)
        with nest(k, window.taps[:-1]) as line, k.loop(0, line_taps, run) as tap:
            reach = window.reach([*line, tap])
            sums.add_products([source(row, reach) for row in rows], panel.shifted(depth.value), run * channels, ahead)
            depth.value += run * channels

    block = Block(
        split.count, lambda row: table.load(row, OUT_ROW), split.panels, split.group * out_channels, out_channels
    )
    multiply_block(k, gemm, block, weights[split.group], out, accumulate)
