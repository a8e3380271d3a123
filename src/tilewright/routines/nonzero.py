"""Counts and lists the elements that are not zero, in row-major order."""

from typing import Any

from tilewright.jit import INT64
from tilewright.kernels.reductions import nonzero as kernels
from tilewright.routines.elementwise import as_rows
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div


def count_nonzero(planner: Planner, x: Array, total: Array) -> None:
    """total[0] = how many elements of `x` are not zero."""
    planner.call(planner.kernel(kernels.total_count), 1, counts=_counted_pieces(planner, x)["counts"], total=total)


def list_nonzero(planner: Planner, x: Array, out: Array) -> None:
    """out[:, n] = the index of the nth element of `x` that is not zero. `out` has a column for each such element."""
    pieces = _counted_pieces(planner, x)
    kernel = planner.kernel(kernels.list_nonzero, x.dtype, x.rank)
    planner.call(kernel, pieces["counts"].size, out=out, shape=x.shape, **pieces)


def _counted_pieces(planner: Planner, x: Array) -> dict[str, Any]:
    """Cut `x` into pieces, and count in each. The result is the arguments that the kernels share."""
    each = planner.share(x.size, 0.5)
    counts = planner.empty((ceil_div(x.size, each),), INT64)
    arguments = {"x": as_rows(planner, x, (x.size,)), "counts": counts, "each": each}
    planner.call(planner.kernel(kernels.count_nonzero, x.dtype), counts.size, **arguments)
    return arguments
