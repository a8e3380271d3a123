"""The whole patch matrix of images on planes, as `im2col` gives it."""

import math

from tilewright.convolution.geometry import Window
from tilewright.convolution.planar import shuffled_stride
from tilewright.convolution.planes.blocks import on_three_axes
from tilewright.kernels.convolution.planes.copying import unfold
from tilewright.routines.elementwise import as_rows, copy
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

# Each tap passes over a block's input, which stays in L1 at this many rows and elements.
_BLOCK_ROWS = 16
_BLOCK_ELEMENTS = 4096
# With fewer positions in a block, finding each tap's box would take longer than copying it.
_LEAST_POSITIONS = 256


def unfold_patches(planner: Planner, x: Array, window: Window, out: Array) -> None:
    """Write the patches of x[image, channel, *position] to the dense out[image, (channel, *tap), (*position)]."""
    if shuffled_stride(window) is None and window.dilations[-1] == 1 and not any(window.padding + window.end_padding):
        # The kernel would move one element at a time. These patches are a view of `x`, and its copy is a transpose.
        steps = [
            step * stride for each in (window.dilations, window.strides) for step, stride in zip(each, x.strides[2:])
        ]
        patches = x.restrided((*x.shape[:2], *window.taps, *window.out_size), (*x.strides[:2], *steps))
        return copy(planner, patches, out.view(patches.shape))
    window = on_three_axes(window, range(window.rank))
    _, rows, columns = (max(size, 1) for size in typical(window.out_size))
    positions = max(_BLOCK_ELEMENTS // math.prod(window.strides), _LEAST_POSITIONS)
    block_rows = min(max(positions // columns, 1), _BLOCK_ROWS)
    block_channels = max(positions // (min(rows, block_rows) * columns), 1)
    block = (block_channels, 1, block_rows, positions)
    blocks = x.shape[0] * math.prod(map(ceil_div, (x.shape[1], *window.out_size), block))
    each = planner.share(blocks, typical(out.size) / max(typical(blocks), 1) / 2)
    planner.call(
        planner.kernel(unfold, x.dtype, shuffled_stride(window)),
        ceil_div(blocks, each),
        x=as_rows(planner, x, (*x.shape[:2], *window.size)),
        out=out.view((*out.shape[:2], *window.out_size)),
        window=window.arguments(),
        each=each,
        block=block,
    )
