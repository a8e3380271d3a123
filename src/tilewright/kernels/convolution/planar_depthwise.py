"""Depthwise convolution on planes, as in NCHW: a vector holds neighbouring pixels of one channel.

A block of one plane is first copied to scratch, with its padding, and with its columns sorted by their phase of the
stride. Each tap of a vector of windows is then one plain load.
"""

from tilewright.jit import Builder, Index, Value, Variable, View
from tilewright.kernels.convolution.planar import PlanarOptions, copy_lines
from tilewright.kernels.elementwise.epilogue import Output
from tilewright.kernels.loops import pieces, product, share, walk
from tilewright.kernels.window import Sliding


def planar_depthwise(k: Builder, options: PlanarOptions) -> None:
    """out[(image, channel, filter), pixel] = epilogue(x[image, channel] convolved with weights[channel, filter]).

    A task takes `each` blocks of the size `block`. The tile's rows are lines of the output.
    """
    dtype = options.dtype
    tile = options.tile
    x = k.tensor("x", dtype, 4)
    window = k.record("window", Sliding, 2)
    weights = k.tensor("weights", dtype, 4)
    out = k.record("out", Output, dtype, options.epilogue)
    each = k.size("each")
    block = k.sizes("block", 2)
    padded = k.scratch("padded", dtype, 3)

    channels, filters = weights.shape[:2]
    height, width = window.out_size
    lanes = k.target.lanes(dtype)
    grid = (x.shape[0], pieces(height, block[0]), pieces(width, block[1]), channels)
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((image, down, across, channel), _):
        top, bottom = share(k, down, block[0], height)
        left, right = share(k, across, block[1], width)
        corner = window.corner([top, left])
        far_corner = window.far_corner([bottom - 1, right - 1])
        _copy_padded(k, x[image, channel], corner, far_corner, options.stride, padded)
        with (
            k.loop(filters) as number,
            k.loop(top, bottom, tile.rows) as row,
            k.loop(left, right, tile.vectors * lanes) as column,
        ):
            # Rows past the end repeat the last, and are not stored.
            rows = [(k.minimum(row + i, bottom - 1) - top) * window.strides[0] for i in range(tile.rows)]
            sums = _sum_tile(k, options, window, weights[channel, number], padded.shifted(0, 0, column - left), rows)
            plane = (image * channels + channel) * filters + number
            for i, totals in enumerate(sums):
                with k.when(row + i < bottom):
                    for j, total in enumerate(totals):
                        first = column + j * lanes
                        out.write(plane, (row + i) * width + first, total.value, right - first)


def _copy_padded(
    k: Builder, plane: View, corner: list[Value], far_corner: list[Value], stride: int, padded: View
) -> None:
    """padded[phase, i, j] = plane[top + i, left + j * stride + phase], or 0 outside the plane."""
    top, left = corner
    height, width = plane.shape
    rows = far_corner[0] + 1 - top
    length = pieces(far_corner[1] + 1 - left, stride)
    first = k.minimum(k.maximum(-top, 0), rows)
    stop = k.maximum(k.minimum(height - top, rows), first)

    def copy_rows(phase: Value, start: Index, stop: Value, columns: Index) -> None:
        source = plane.shifted(top + start).restrided((stop - start, columns), plane.strides)
        lines = padded[phase].shifted(start).restrided((stop - start, length), padded.strides[1:])
        copy_lines(k, source, left + phase, stride, lines)

    with k.loop(stride) as phase:
        copy_rows(phase, 0, first, 0)
        copy_rows(phase, first, stop, width)
        copy_rows(phase, stop, rows, 0)


def _sum_tile(
    k: Builder, options: PlanarOptions, window: Sliding, weights: View, padded: View, rows: list[Value]
) -> list[list[Variable]]:
    dtype = padded.dtype
    stride = options.stride
    lanes = k.target.lanes(padded.dtype)
    sums = [[k.variable(k.zeros(dtype)) for _ in range(options.tile.vectors)] for _ in rows]
    with k.loop(window.taps[0]) as down, k.loop(window.taps[1]) as across:
        row_reach, column_reach = window.reach([down, across])
        under_tap = padded[column_reach % stride].shifted(row_reach, column_reach // stride)
        weight = weights.broadcast(down, across)
        for row, totals in zip(rows, sums):
            for j, total in enumerate(totals):
                total.value = k.fma(under_tap.vector(row, j * lanes), weight, total.value)
    return sums
