"""Packs a matrix of any width into panels, in one call."""

import numpy as np

from tilewright.jit import Builder
from tilewright.kernels.loops import share, walk


def pack(k: Builder, dtype: np.dtype, rank: int, width: int) -> None:
    """out[group, panel, ..., column] = x[group, ..., panel * width + column], or 0 past the last column.

    A task takes `each` of the `total` rows of `out`.
    """
    x, out = k.tensor("x", dtype, rank), k.tensor("out", dtype, rank + 1)
    each, total = k.size("each"), k.size("total")
    lanes = min(width, k.target.vector_bytes // max(4, dtype.itemsize))

    with walk(k, *share(k, k.task, each, total), out.shape[:-1]) as ((group, panel, *middle), _):
        source, row = x[(group, *middle)], out[(group, panel, *middle)]
        for start in range(0, width, lanes):
            column = k.minimum(panel * width + start, x.shape[-1])
            row.store(start, value=source.vector(column, count=x.shape[-1] - column, lanes=lanes))
