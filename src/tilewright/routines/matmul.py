"""Matrix products."""

from tilewright.jit import Target
from tilewright.kernels import gemm
from tilewright.routines.arithmetic import Arithmetic
from tilewright.routines.packing import conversion, panels_for
from tilewright.routines.tail import Tail
from tilewright.routines.tiling import choose_tiling, rows_in_cache, split_into_tasks, streams_input
from tilewright.runtime.array import Array
from tilewright.runtime.memory import ceil_div
from tilewright.runtime.planner import Planner
from tilewright.runtime.sizes import is_open

# A block of the depth is short enough for this many rows to share one pass over its weights.
_LEAST_BLOCK_ROWS = 64
# Each block is a call of its own, so a product of a vast depth is left whole.
_MOST_BLOCKS = 32


def multiply(
    planner: Planner,
    x: Array,
    weights: Array,
    out: Array,
    tail: Tail,
    arithmetic: Arithmetic | None = None,
    zero_point: Array | None = None,
) -> None:
    """out = tail(x @ weights), for x[batch, row, :] with contiguous rows, and weights[batch, :, column].

    `out` has any shape whose last axis is the columns. Without an `arithmetic`, all is in the type of `x`.
    """
    arithmetic = arithmetic or Arithmetic.plain(x.dtype)
    depth = x.shape[2]
    blocks = 1 if is_open(depth) else _depth_blocks(planner.target, arithmetic, depth)
    if blocks == 1:
        return _multiply_whole(planner, x, weights, out, tail, arithmetic, zero_point)
    length, earlier = ceil_div(depth, blocks), None
    for start in range(0, depth, length):
        stop = min(start + length, depth)
        is_last = stop == depth
        sums = out if is_last else planner.empty(out.shape, x.dtype)
        adding = (tail if is_last else Tail()).after_adding(earlier)
        operands = x.sliced(2, start, stop), weights.sliced(1, start, stop)
        _multiply_whole(planner, *operands, sums, adding, arithmetic, None)
        earlier = sums


def _depth_blocks(target: Target, arithmetic: Arithmetic, depth: int) -> int:
    """Into how many blocks to cut the depth. It does not depend on the rows, so that weights are packed once.

    Deep rows leave room in L2 for so few of them that the weights would be read again for every few tiles.
    """
    most_terms = target.l2_bytes // 4 // (_LEAST_BLOCK_ROWS * arithmetic.dtype.itemsize)
    if arithmetic.types.terms > 1 or not 2 * most_terms < depth <= _MOST_BLOCKS * most_terms:
        return 1
    return ceil_div(depth, most_terms)


def _multiply_whole(
    planner: Planner,
    x: Array,
    weights: Array,
    out: Array,
    tail: Tail,
    arithmetic: Arithmetic,
    zero_point: Array | None,
) -> None:
    batch, rows, depth = x.shape
    tiling = choose_tiling(planner.target, arithmetic, rows, weights.shape[2])
    panels = panels_for(planner, weights, tiling)
    epilogue, arguments = tail.bind(planner, out, x)
    most_rows = rows_in_cache(planner.target, depth * arithmetic.types.pixels.itemsize)
    # Tasks that share rows each convert them, so then there are fewer tasks.
    tasks = split_into_tasks(planner, tiling, batch, depth, most_rows, 2 if arithmetic.converts_pixels else 4)
    planner.call(
        planner.kernel(gemm.matmul, tiling.gemm(epilogue, depth)),
        tasks.total,
        x=x,
        weights=panels.weights,
        conversion=conversion(planner, tiling, panels, zero_point, tasks.block, depth),
        task=tasks.share(),
        streamed=x.strides[1] if streams_input(planner.target, tiling, depth) else 0,
        **arguments,
    )
