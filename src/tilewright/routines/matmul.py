"""Matrix products."""

from tilewright.jit import Target
from tilewright.kernels.products import gemm
from tilewright.routines.arithmetic import Arithmetic
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.packing import conversion, panels_for
from tilewright.routines.tiling import choose_tiling, rows_in_cache, split_into_tasks, streams_input
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open

# So many rows of a block share one pass over the weights, and take a quarter of L2.
_BLOCK_ROWS = 128
# With shorter rows, storing and loading the sums between passes costs more than the passes save.
_LEAST_ROW_BYTES = 2048
# Each pass is a call of its own, so a product of a vast depth is left whole.
_MOST_PASSES = 64


def multiply(
    planner: Planner,
    x: Array,
    weights: Array,
    out: Array,
    epilogue: Epilogue,
    arithmetic: Arithmetic | None = None,
    zero_point: Array | None = None,
) -> None:
    """out = epilogue(x @ weights), for x[batch, row, :] with contiguous rows, and weights[batch, :, column].

    `out` has any shape whose last axis is the columns. Without an `arithmetic`, all is in the type of `x`.
    """
    arithmetic = arithmetic or Arithmetic.plain(x.dtype)
    depth = x.shape[2]
    length = depth if is_open(depth) else depth_block(planner.target, arithmetic, depth)
    if length == depth:
        return _multiply_whole(planner, x, weights, out, epilogue, arithmetic, zero_point)
    earlier = None
    for start in range(0, depth, length):
        stop = min(start + length, depth)
        is_last = stop == depth
        sums = out if is_last else planner.empty(out.shape, arithmetic.sums_type)
        adding = (epilogue if is_last else Epilogue()).after_adding(earlier)
        operands = x.sliced(2, start, stop), weights.sliced(1, start, stop)
        _multiply_whole(planner, *operands, sums, adding, arithmetic, zero_point)
        earlier = sums


def depth_block(target: Target, arithmetic: Arithmetic, depth: int) -> int:
    """The terms that one pass sums. It does not depend on the rows, so that weights are packed once.

    Deep rows leave room in L2 for so few of them that the weights would be read again for every few tiles. On a
    Skylake, 3,072 terms ran at half the speed of six passes of 512.
    """
    row_bytes = max(target.l2_bytes // 4 // _BLOCK_ROWS, _LEAST_ROW_BYTES)
    most_terms = row_bytes // arithmetic.types.pixels.itemsize
    passes = ceil_div(depth, most_terms)
    if depth < 2 * most_terms or passes > _MOST_PASSES:
        return depth
    # Each pass starts on a cache line, and so on a whole word of integer terms.
    return round_up(ceil_div(depth, passes), target.line_bytes // arithmetic.dtype.itemsize)


def _multiply_whole(
    planner: Planner,
    x: Array,
    weights: Array,
    out: Array,
    epilogue: Epilogue,
    arithmetic: Arithmetic,
    zero_point: Array | None,
) -> None:
    batch, rows, depth = x.shape
    tiling = choose_tiling(planner.target, arithmetic, rows, weights.shape[2])
    panels = panels_for(planner, weights, tiling)
    epilogue_options, arguments = epilogue.bind(planner, out, x)
    most_rows = rows_in_cache(planner.target, depth * arithmetic.types.pixels.itemsize)
    # Tasks that share rows each convert them, so then there are fewer tasks.
    tasks = split_into_tasks(planner, tiling, batch, depth, most_rows, 2 if arithmetic.converts_pixels else 4)
    planner.call(
        planner.kernel(gemm.matmul, tiling.gemm(epilogue_options, depth)),
        tasks.total,
        x=x,
        weights=panels.weights,
        conversion=conversion(planner, tiling, panels, zero_point, tasks.block, depth),
        task=tasks.share(),
        streamed=x.strides[1] if streams_input(planner.target, tiling, depth) else 0,
        **arguments,
    )
