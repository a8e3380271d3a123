"""The weights' gradient by direct sums: the transpose of `dy` times the patch matrix.

The register tile's rows are filters, its columns are a filter's taps and channels, and its steps are pixels. Both
operands are copied a block of pixels at a time, since pixels that lie a power of two apart would evict each other.
"""

import numpy as np

from tilewright.jit import Builder, Index, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.convolution.gradients.blocks import GradientShare, PixelBlock, pixel_blocks
from tilewright.kernels.loops import copy_row, pieces, runs
from tilewright.kernels.products.prefetch import Lookahead, NextInput, Stream
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import Windows

# Up to here, starting a loop along a row takes longer than copying it.
_MOST_VECTORS_OF_A_SHORT_ROW = 4


def direct_gradient(k: Builder, dtype: np.dtype, rank: int, tile: RegisterTile) -> None:
    """out[part, group, o, (t, c)] = the sum over the part's pixels of dy[pixel, o] * x[pixel's window at t, c].

    `streamed` is how many elements of `x` and of `dy` to fetch ahead for each pixel.
    """
    windows = k.record("windows", Windows, dtype, rank)
    dy = k.tensor("dy", dtype, 2)
    out = k.tensor("out", dtype, 4)
    parts, groups, filters, columns = out.shape
    task = k.record("task", GradientShare, groups, filters, columns)
    patches = k.scratch("patches", dtype, 2)
    upstream = k.scratch("upstream", dtype, 2)
    streamed = k.sizes("streamed", 2)

    own = out[task.part, task.matrix].shifted(task.first_filter, task.first_column)
    own = own.restrided((task.filters, task.columns), own.strides)
    with pixel_blocks(k, task.part, parts, dy.shape[0], patches.shape[0]) as block:
        with k.subroutine():
            _gather_patches(k, windows, task, block, patches)
            own_dy = dy.shifted(block.start, task.matrix * filters + task.first_filter)
            _copy_rows(k, own_dy, upstream, block.length, task.filters)
        following = (windows.last_under(k.unravel(block.stop, windows.grid)), dy[block.stop])
        next_x, next_dy = (NextInput(start, block.length * length) for start, length in zip(following, streamed))
        with k.subroutine():
            _multiply(k, tile, block, upstream, patches, own, (next_x, next_dy))


def _copy_rows(k: Builder, source: View, out: View, rows: Index, length: Value) -> None:
    """out[:rows, :length] = source[:rows, :length]. The rest of each row's last vector is overwritten too."""
    lanes = k.target.lanes(out.dtype)
    # Short rows go a column of vectors at a time, so that the mask is made once and the inner loop is long.
    is_short = length <= _MOST_VECTORS_OF_A_SHORT_ROW * lanes
    with k.when(is_short), k.loop(0, length, lanes) as column, k.loop(rows) as row:
        out.store(row, column, value=source.vector(row, column, count=length - column))
    with k.when(~is_short), k.loop(rows) as row:
        copy_row(k, source[row], out[row], length)


def _gather_patches(k: Builder, windows: Windows, task: GradientShare, block: PixelBlock, patches: View) -> None:
    """Fill patches[pixel, column] with the task's columns of the block's windows."""
    channels = windows.channels
    stop_column = task.first_column + task.columns
    first_tap = task.first_column // channels
    stop_tap = pieces(stop_column, channels)

    def copy_taps(source: View, rows: View, pixels: Index, tap: Value, taps: Index) -> None:
        start = k.maximum(tap * channels, task.first_column)
        length = k.minimum((tap + taps) * channels, stop_column) - start
        line = source.shifted(start - tap * channels).restrided((pixels, length), (windows.spacing, 1))
        _copy_rows(k, line, rows.shifted(0, start - task.first_column), pixels, length)

    with runs(k, block.start, block.stop, windows.grid) as (index, first, length):
        rows = patches.shifted(first - block.start)
        line_offset, _, _ = windows.locate(index, task.matrix)
        start, stop = windows.interior(index, length)
        with k.loop(first_tap - first_tap % windows.run, stop_tap, windows.run) as tap:
            under_first = windows.under(line_offset + start * windows.spacing, tap)
            copy_taps(under_first, rows.shifted(start), stop - start, tap, windows.run)
        with k.loop(length - (stop - start)) as border:
            step = k.select(border < start, border, border + (stop - start))
            offset, _, corner = windows.locate([*index[:-1], index[-1] + step], task.matrix)
            with k.loop(first_tap, stop_tap) as tap:
                copy_taps(windows.under_or_padding(offset, corner, tap), rows.shifted(step), 1, tap, 1)


def _multiply(
    k: Builder,
    tile: RegisterTile,
    block: PixelBlock,
    upstream: View,
    patches: View,
    out: View,
    following: tuple[NextInput, NextInput],
) -> None:
    """Add upstreamᵀ @ patches to `out`. Spare rows and lanes of a tile read anything, and are not stored."""
    lanes = k.target.lanes(out.dtype)
    width = tile.vectors * lanes
    filters, columns = out.shape
    next_x, next_dy = following
    # The tiles fetch the next block between them: the first ones its input, and the others its `dy`.
    tiles = pieces(k.index(columns), width) * pieces(k.index(filters), tile.rows)
    tile_length = k.maximum(pieces(next_x.length + next_dy.length, k.maximum(tiles - 1, 1)), 1)
    x_tiles = pieces(next_x.length, tile_length)
    pace = pieces(tile_length * out.dtype.itemsize, k.maximum(block.length, 1))
    number = k.variable(0)
    with k.loop(0, columns, width) as column, k.loop(0, filters, tile.rows) as first:
        in_x = next_x.start.moved(number.value * tile_length)
        in_dy = next_dy.start.moved((number.value - x_tiles) * tile_length)
        ahead = Lookahead(k, Stream(in_x.where(number.value < x_tiles, in_dy), pace))
        number.value += 1
        corner = out.shifted(first, column)
        for row in range(tile.rows):
            for skip in range(0, width, k.target.line_bytes // out.dtype.itemsize):
                corner.prefetch(row, skip, write=True)
        sums = Sums(k, OperandTypes.plain(out.dtype), tile)
        rows = columns_of(upstream.shifted(0, first), tile.rows)
        sums.add_products(rows, patches.shifted(0, column), block.length, ahead)
        _add_tile(k, sums, corner, (filters - first, columns - column), block.is_first)


def columns_of(matrix: View, count: int) -> list[View]:
    """The first columns of a matrix, which are the rows of a tile that multiplies by its transpose."""
    return [matrix.shifted(0, column).restrided(matrix.shape[:1], matrix.strides[:1]) for column in range(count)]


def _add_tile(k: Builder, sums: Sums, corner: View, room: tuple[Value, Value], is_first: Value) -> None:
    """Add a tile to the sums of earlier blocks. A ragged one goes by way of the stack, which keeps the code short."""
    lanes = sums.lanes
    height, vectors = sums.tile
    places = [((i, j * lanes), total) for i, row in enumerate(sums.values()) for j, total in enumerate(row)]
    is_whole = (room[0] >= height) & (room[1] >= vectors * lanes)
    spare = k.local(corner.dtype, height, vectors * lanes)
    with k.when(is_whole & is_first):
        for place, total in places:
            corner.store(*place, value=total)
    with k.when(is_whole & ~is_first):
        for place, total in places:
            corner.store(*place, value=corner.vector(*place) + total)
    with k.when(~is_whole):
        for place, total in places:
            spare.store(*place, value=total)
        columns = k.minimum(room[1], vectors * lanes)
        with k.loop(k.minimum(room[0], height)) as row, k.loop(0, columns, lanes) as column:
            earlier = corner.vector(row, column, count=k.select(is_first, 0, columns - column))
            corner.store(row, column, value=earlier + spare.vector(row, column), count=columns - column)
