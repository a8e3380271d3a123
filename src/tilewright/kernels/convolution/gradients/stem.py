"""The weights' gradient of a layer with few input channels, whose operands are read where they lie.

The register tile's rows are a filter's taps and channels, its columns are filters, and its steps are a line's pixels.
"""

import numpy as np

from tilewright.jit import INT64, Builder, RegisterTile
from tilewright.jit.products import OperandTypes
from tilewright.kernels.convolution.gradients.blocks import pixel_blocks
from tilewright.kernels.loops import dot, pieces, runs
from tilewright.kernels.products.prefetch import Lookahead, Stream
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import Sliding


def stem_gradient(k: Builder, dtype: np.dtype, rank: int, tile: RegisterTile) -> None:
    """out[part, (t, c), o] = the sum over the part's pixels of x[pixel's window at t, c] * dy[pixel, o].

    `x` holds its padding. A task takes one part. The rows and the columns of `out` are whole tiles.
    """
    x = k.tensor("x", dtype, rank + 2)
    dy = k.tensor("dy", dtype, 2)
    window = k.record("window", Sliding, rank)
    out = k.tensor("out", dtype, 3)
    most_pixels = k.size("most_pixels")
    offsets = k.scratch("offsets", INT64, 1)

    parts, rows, filters = out.shape
    own = out[k.task]
    lanes = k.target.lanes(dtype)
    width = tile.vectors * lanes
    with k.loop(rows) as row:
        *tap, channel = k.unravel(row, (*window.taps, x.shape[-1]))
        # The spare rows of the last tile read the first tap.
        offsets.store(row, value=k.select(tap[0] < window.taps[0], dot(window.reach(tap), x.strides[1:]) + channel, 0))
        with k.loop(0, filters, lanes) as column:
            own.store(row, column, value=k.zeros(dtype))

    tiles = pieces(rows, tile.rows) * pieces(filters, width)
    with (
        pixel_blocks(k, k.task, parts, dy.shape[0], most_pixels) as block,
        runs(k, block.start, block.stop, (x.shape[0], *window.out_size)) as ((image, *position), first, length),
    ):
        line = x[(image, *window.corner(position))].restrided((length,), (x.strides[-2] * window.strides[-1],))
        ahead = Lookahead(k, Stream(dy[first + most_pixels], pieces(dy.strides[0] * dtype.itemsize, tiles)))
        with k.loop(0, filters, width) as column, k.loop(0, rows, tile.rows) as row:
            sums = Sums(k, OperandTypes.plain(dtype), tile)
            under_taps = [line.moved(offsets.load(row + step)) for step in range(tile.rows)]
            sums.add_products(under_taps, dy.shifted(first, column), length, ahead)
            corner = own.shifted(row, column).in_register()
            for i, totals in enumerate(sums.values()):
                for j, total in enumerate(totals):
                    corner.store(i, j * lanes, value=corner.vector(i, j * lanes) + total)
