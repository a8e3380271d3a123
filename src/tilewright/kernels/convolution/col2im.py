"""Adds overlapping blocks into an image: the transpose of im2col."""

import numpy as np

from tilewright.jit import Builder, Value
from tilewright.kernels.loops import nest, product, share, whole_and_ragged


def col2im(k: Builder, dtype: np.dtype, rank: int) -> None:
    """image[plane, *(block * strides + tap * dilations)] sums x[plane, tap, *block]. A task takes `each` planes.

    The image has no gaps. Its last axis is stored as [position % stride, position // stride], so that the blocks of one
    tap are contiguous there.
    """
    x = k.tensor("x", dtype, rank + 2)
    image = k.tensor("image", dtype, rank + 2)
    taps, strides, dilations = (k.sizes(name, rank) for name in ("taps", "strides", "dilations"))
    each = k.size("each")
    lanes = k.target.lanes(dtype)
    plane_size = k.index(product(image.shape[1:]))

    def add_tap(plane: Value, tap: Value) -> None:
        *starts, start = (step * dilation for step, dilation in zip(k.unravel(tap, taps), dilations))
        phase = start % strides[-1]
        skipped = start // strides[-1]
        with nest(k, x.shape[2:-1]) as blocks:
            row = [block * stride + first for block, stride, first in zip(blocks, strides, starts)]
            source = x[(plane, tap, *blocks)]
            sums = image[(plane, *row, phase)].shifted(skipped)
            for strip_loop in whole_and_ragged(k, k.index(x.shape[-1]), lanes):
                with strip_loop as (block, count):
                    total = sums.vector(block, count=count) + source.vector(block, count=count)
                    sums.store(block, value=total, count=count)

    with k.loop(*share(k, k.task, each, x.shape[0])) as plane:
        pixels = image[plane].restrided((plane_size,), (1,))
        with k.loop(0, plane_size, lanes) as pixel:
            pixels.store(pixel, value=k.zeros(dtype), count=plane_size - pixel)
        with k.loop(x.shape[1]) as tap:
            add_tap(plane, tap)
