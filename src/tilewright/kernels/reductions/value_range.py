"""The least and the greatest element of a tensor, in one pass over it."""

import numpy as np

from tilewright.jit import Builder
from tilewright.kernels.loops import pieces, share, walk, whole_and_ragged

STRIP = 4096
"""The elements of a row that make one unit of work."""
VECTORS = 4
"""The number of independent maxima. Each takes four cycles, so four run side by side."""


def value_range(k: Builder, dtype: np.dtype) -> None:
    """out[0, task] and out[1, task] = how far below 0 and above 0 each lane reaches. A task takes `each` strips.

    NaN is left out, so that one bad element does not spoil the scale of all the others.
    """
    x = k.tensor("x", dtype, 2)
    out = k.tensor("out", dtype, 3)
    each = k.size("each")

    lanes = VECTORS * k.target.lanes(dtype)
    grid = (x.shape[0], pieces(x.shape[1], STRIP))
    least, greatest = (k.variable(k.constant(0, dtype, lanes)) for _ in range(2))
    with walk(k, *share(k, k.task, each, grid[0] * grid[1]), grid) as ((row, strip), _):
        first = strip * STRIP
        for strip_loop in whole_and_ragged(k, k.minimum(x.shape[1] - first, STRIP), lanes):
            with strip_loop as (column, count):
                # The lanes past `count` read as 0, which the range holds in any case.
                values = x.vector(row, first + column, count=count, lanes=lanes)
                least.value = k.minimum(least.value, values)
                greatest.value = k.maximum(greatest.value, values)
    out.store(0, k.task, 0, value=k.intrinsic("fabs", least.value))
    out.store(1, k.task, 0, value=greatest.value)
