"""Keeps the upper or the lower triangle of matrices."""

import numpy as np

from tilewright.jit import INT64, Builder, Value, View
from tilewright.kernels.loops import copy_row, product, share, walk, whole_and_ragged


def triangle(k: Builder, dtype: np.dtype, upper: bool) -> None:
    """out[m, i, j] = x[m, i, j] where j >= i + diagonal (or <=, if not `upper`), else 0. A task takes `each` rows."""
    x = k.tensor("x", dtype, 3)
    out = k.tensor("out", dtype, 3)
    diagonal = k.tensor("diagonal", INT64, 0).load()
    each = k.size("each")
    _, rows, columns = out.shape
    # Any int64 is a valid diagonal, so it is clamped before anything is added to it.
    diagonal = k.minimum(k.maximum(diagonal, -rows), columns)
    grid = out.shape[:2]
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((matrix, row), _):
        source = x[matrix, row]
        line = out[matrix, row]
        # The column at which the zeros end in an upper triangle, or start in a lower one.
        edge = k.minimum(k.maximum(row + diagonal + (0 if upper else 1), 0), columns)
        if upper:
            _zero_row(k, line, edge)
            copy_row(k, source.shifted(edge), line.shifted(edge), columns - edge)
        else:
            copy_row(k, source, line, edge)
            _zero_row(k, line.shifted(edge), columns - edge)


def _zero_row(k: Builder, out: View, length: Value) -> None:
    for strip_loop in whole_and_ragged(k, length, k.target.lanes(out.dtype)):
        with strip_loop as (start, count):
            out.store(start, value=k.zeros(out.dtype), count=count)
