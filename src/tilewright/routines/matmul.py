"""Matrix products, and the packing of their weights."""

import math

from tilewright.kernels import gemm
from tilewright.routines.elementwise import copy, fill
from tilewright.routines.tail import Tail
from tilewright.routines.tiling import choose_tiling, rows_in_cache, split_into_tasks, streams_input
from tilewright.runtime.array import Array
from tilewright.runtime.memory import ceil_div
from tilewright.runtime.planner import Planner


def pack_panels(planner: Planner, weights: Array, out: Array) -> None:
    """out[group, panel, ..., column] = weights[group, ..., panel * width + column], or 0 past the last column."""
    width, last = out.shape[-1], weights.rank - 1
    whole, left = divmod(weights.shape[-1], width)
    shape, strides = weights.shape, weights.strides
    panels = weights.restrided(
        (shape[0], whole + 1, *shape[1:-1], width), (strides[0], width * strides[-1], *strides[1:])
    )
    copy(planner, panels.sliced(1, 0, whole), out.sliced(1, 0, whole))
    if left:
        ragged = out.sliced(1, whole, whole + 1)
        fill(planner, ragged)
        copy(planner, panels.sliced(1, whole, whole + 1).sliced(last + 1, 0, left), ragged.sliced(last + 1, 0, left))


def packed(planner: Planner, weights: Array, width: int) -> Array:
    """`weights[group, ..., column]` as [group, panel, depth, column], the middle axes making up the depth."""
    groups, *middle, columns = weights.shape
    shape = (groups, ceil_div(columns, width), *middle, width)
    panels = planner.prepare(weights, ("panels", width), shape, lambda planner, out: pack_panels(planner, weights, out))
    return panels.view((*shape[:2], math.prod(middle), width))


def multiply(planner: Planner, x: Array, weights: Array, out: Array, tail: Tail, careful: bool = False) -> None:
    """out = tail(x @ weights), for x[batch, row, :] with contiguous rows, and weights[batch, :, column].

    `out` has any shape whose last axis is the columns.
    """
    batch, rows, depth = x.shape
    tiling = choose_tiling(planner.target, x.dtype, rows, weights.shape[2])
    panels = packed(planner, weights, tiling.width)
    epilogue, arguments = tail.bind(planner, out, x)
    tasks = split_into_tasks(planner, tiling, batch, depth, rows_in_cache(planner.target, depth * x.dtype.itemsize))
    kernel = planner.kernel(gemm.matmul, tiling.gemm(epilogue, depth, careful))
    streamed = x.strides[1] if streams_input(planner.target, tiling, depth) else 0
    planner.call(
        kernel, tasks.total, x=x, weights=panels, block=tasks.block, panels=tasks.panels, streamed=streamed, **arguments
    )
