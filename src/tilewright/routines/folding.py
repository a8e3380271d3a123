"""Adds overlapping blocks into images, for `Col2Im` and for transposed convolution."""

import math

from tilewright.kernels.convolution.col2im import col2im
from tilewright.routines.elementwise import as_rows, reshaped
from tilewright.runtime.array import Array, Shape, dense_strides
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical


def fold(planner: Planner, x: Array, grid: Shape, taps: Shape, strides: Shape, dilations: Shape, size: Shape) -> Array:
    """Sum x[image, (channel, *tap), (*block)] into images[image, channel, *(block * strides + tap * dilations)].

    The blocks lie on a `grid`. The images have at least this `size`, which must hold all the blocks.
    """
    batch, rows, blocks = x.shape
    channels = rows // math.prod(taps)
    planes = batch * channels
    # With a single block in a row, the stride means nothing, and it could be huge.
    phases = strides[-1] if grid[-1] > 1 else 1
    width = ceil_div(size[-1], phases)
    sums = planner.empty((planes, *size[:-1], phases, width), x.dtype)
    x = as_rows(planner, x, (planes, math.prod(taps), blocks))
    each = planner.share(planes, typical(math.prod(taps) * blocks) / 2)
    planner.call(
        planner.kernel(col2im, x.dtype, len(size)),
        ceil_div(planes, each),
        x=x.restrided((*x.shape[:2], *grid), (*x.strides[:2], *dense_strides(grid))),
        image=sums,
        taps=taps,
        strides=(*strides[:-1], phases),
        dilations=dilations,
        each=each,
    )
    interleaved = sums.transposed((*range(sums.rank - 2), sums.rank - 1, sums.rank - 2))
    return reshaped(planner, interleaved, (batch, channels, *size[:-1], width * phases))
