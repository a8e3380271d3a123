"""Large pointwise layers by one level of Strassen's method, which saves an eighth of the multiplications."""

from tilewright.convolution.geometry import Problem
from tilewright.jit import Target
from tilewright.kernels.strassen import PRODUCTS, strassen, strassen_weights
from tilewright.lowering.matmul import pack_panels
from tilewright.lowering.tail import Tail
from tilewright.lowering.tiling import MANY_ROWS, choose_tiling
from tilewright.runtime.array import Array
from tilewright.runtime.memory import ceil_div, odd_lines
from tilewright.runtime.planner import Planner

# From these sizes on it measured 6 to 8% faster. On fewer pixels, fetching 7/4 of the weights costs more than it saves.
_LEAST_PIXELS, _LEAST_CHANNELS = 768, 384
# Blocks of 24 pairs of rows were the fastest, and are a whole number of tiles 4, 6 or 8 high.
_PAIRS = 24


def strassen_pays(problem: Problem, target: Target) -> bool:
    if problem.pixels < _LEAST_PIXELS or min(problem.channels, problem.out_channels) < _LEAST_CHANNELS:
        return False
    width = choose_tiling(target, problem.dtype, MANY_ROWS, problem.out_channels // 2).width
    is_whole = problem.channels % (2 * target.lanes(problem.dtype)) == 0 and problem.out_channels % (2 * width) == 0
    return is_whole and not problem.is_delicate and problem.channels <= 4096


def multiply_by_strassen(planner: Planner, x: Array, weights: Array, out: Array, tail: Tail) -> None:
    """out = tail(x @ weights), for two matrices."""
    depth, columns = (size // 2 for size in weights.shape)
    tiling = choose_tiling(planner.target, x.dtype, MANY_ROWS, columns)
    panels, width = tiling.panels, tiling.width

    def combine(planner: Planner, combined: Array) -> None:
        blocks = planner.empty((2, 2 * panels, depth, width), x.dtype)
        pack_panels(planner, weights.view((2, depth, 2 * columns)), blocks)
        source, result = blocks.view((2, 2, panels, depth * width)), combined.view((panels, PRODUCTS, depth * width))
        planner.call(planner.kernel(strassen_weights, x.dtype), panels, x=source, out=result)

    packed = planner.prepare(weights, ("strassen", width), (panels, PRODUCTS, depth, width), combine)
    epilogue, arguments = tail.bind(planner, out, x)
    row = odd_lines(depth, x.dtype)
    planner.call(
        planner.kernel(strassen, tiling.gemm(epilogue)),
        ceil_div(x.shape[0], 2 * _PAIRS),
        x=x,
        weights=packed,
        each=_PAIRS,
        factors=planner.scratch((PRODUCTS, _PAIRS, depth), x.dtype, (odd_lines(_PAIRS * row, x.dtype), row, 1)),
        products=planner.scratch((_PAIRS + tiling.tile.rows, PRODUCTS, width), x.dtype),
        **arguments,
    )
