"""Packs weights into the panels that the register tile reads, and gives a kernel what converts its pixels."""

import math
from typing import Any, NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, INT16, INT32
from tilewright.jit.products import INT16_PRODUCTS, OperandTypes
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.products.guarded_sums import Guard
from tilewright.kernels.products.pack import pack, pack_filters
from tilewright.kernels.products.pack_integers import pack_levels, pack_scaled
from tilewright.routines.elementwise import apply, copy, fill
from tilewright.routines.tiling import Tiling
from tilewright.routines.weight_facts import balance_of, is_known, large_weight_steps
from tilewright.runtime.array import Array
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, typical

PACKING_CYCLES = 6
"""To round and pack one vector of weights, which is read twice."""


class Panels(NamedTuple):
    weights: Array
    """[group, panel, depth, column]. An integer panel is as `kernels.products.pack_integers` writes it."""
    balance: Array | None = None
    """[group, depth]: what scaled weights were divided by, and so what the pixels are multiplied by."""
    large_weights: Array | None = None
    """The table of `Guard.WEIGHTS`."""


def pack_panels(planner: Planner, weights: Array, out: Array) -> None:
    """out[group, panel, ..., column] = weights[group, ..., panel * width + column], or 0 past the last column."""
    groups, *middle, columns = weights.shape
    strides = weights.strides
    width = out.shape[-1]
    if is_open(columns):
        return _pack_open_width(planner, weights, out)
    if _pack_filters(planner, weights, out):
        return
    whole, left = divmod(columns, width)
    panels = weights.restrided((groups, whole + 1, *middle, width), (strides[0], width * strides[-1], *strides[1:]))
    copy(planner, panels.sliced(1, 0, whole), out.sliced(1, 0, whole))
    if left:
        ragged = out.sliced(1, whole, whole + 1)
        last = panels.rank - 1
        fill(planner, ragged)
        copy(planner, panels.sliced(1, whole, whole + 1).sliced(last, 0, left), ragged.sliced(last, 0, left))


def _pack_filters(planner: Planner, weights: Array, out: Array) -> bool:
    """Pack [group, *taps, channel, column] if it lies as OIX weights do, and say whether it did.

    A copy would transpose the taps of one channel at a time, which fill only a part of a vector.
    """
    rank = weights.rank
    lanes = planner.target.lanes(weights.dtype)
    if rank < 4 or weights.dtype.kind != "f" or is_open(*weights.shape) or not weights.size or out.shape[-1] % lanes:
        return False
    groups, *taps, channels, columns = weights.shape
    by_filter = weights.transposed((0, rank - 1, rank - 2, *range(1, rank - 2)))
    filters = by_filter.reshaped((groups, columns, channels * math.prod(taps)))
    panels = out.reshaped((*out.shape[:2], math.prod(taps), *out.shape[-2:]))
    if filters is None or panels is None or filters.strides[-1] != 1 or panels.strides[-1] != 1:
        return False
    vectors = groups * out.shape[1] * out.shape[-1] // lanes
    each = planner.share(vectors, PACKING_CYCLES * filters.shape[-1])
    planner.call(planner.kernel(pack_filters, out.dtype), ceil_div(vectors, each), x=filters, out=panels, each=each)
    return True


def _pack_open_width(planner: Planner, weights: Array, out: Array) -> None:
    """One kernel serves any number of whole panels and any rest, where copies would differ from size to size."""
    if weights.strides[-1] != 1:
        weights, strided = planner.empty(weights.shape, weights.dtype), weights
        copy(planner, strided, weights)
    rows = math.prod(out.shape[:-1])
    width = out.shape[-1]
    each = planner.share(rows, 4 + 2 * width / planner.target.lanes(out.dtype))
    kernel = planner.kernel(pack, out.dtype, weights.rank, width)
    planner.call(kernel, ceil_div(rows, each), x=weights, out=out, each=each, total=rows)


def packed(planner: Planner, weights: Array, width: int) -> Array:
    """`weights[group, ..., column]` as [group, panel, depth, column], the middle axes making up the depth."""
    groups, *middle, columns = weights.shape
    shape = (groups, ceil_div(columns, width), *middle, width)
    panels = planner.prepare(weights, ("panels", width), shape, lambda planner, out: pack_panels(planner, weights, out))
    return panels.view((*shape[:2], math.prod(middle), width))


def converted(planner: Planner, weights: Array, dtype: np.dtype) -> Array:
    """The weights in another type, in the arena. Inside `Planner.prepare`, that copy is dropped afterwards."""
    if weights.dtype == dtype:
        return weights
    out = planner.empty(weights.shape, dtype, weights.order)
    apply(planner, Formula.of("cast", 1, dtype), [weights], out)
    return out


def panels_for(planner: Planner, weights: Array, tiling: Tiling) -> Panels:
    """`weights[group, ..., channel, column]`, packed in the types that this tiling multiplies."""
    types = tiling.arithmetic.types
    width = tiling.width
    if types.terms == 1:
        return Panels(packed(planner, weights, width))
    groups, *middle, _ = weights.shape
    depth = math.prod(middle)
    balance = balance_of(weights, repeats=math.prod(middle[:-1])) if tiling.arithmetic.is_scaled else None

    def pack_integers(planner: Planner, out: Array) -> None:
        plain = planner.empty((groups, tiling.panels, *middle, width), weights.dtype)
        pack_panels(planner, weights, plain)
        plain = plain.view((groups, tiling.panels, depth, width))
        if balance is None:
            interleave_panels(planner, plain, types, out)
        else:
            round_panels(planner, plain, balance, out, is_known(weights))

    shape = (groups, tiling.panels, integer_depth(depth, types.terms), width)
    large_weights = large_weight_steps(weights, width) if tiling.arithmetic.guard is Guard.WEIGHTS else None
    return Panels(planner.prepare(weights, (types, width), shape, pack_integers, types.weights), balance, large_weights)


def integer_depth(depth: int, terms: int) -> int:
    """The rows of an integer panel: whole words, and the trailer."""
    return round_up(depth, terms) + terms


def interleave_panels(planner: Planner, panels: Array, types: OperandTypes, out: Array) -> None:
    """Pack panels of whole numbers, of any type, for integer products."""
    _call_on_panels(planner, planner.kernel(pack_levels, panels.dtype, types), panels, out)


def round_panels(planner: Planner, panels: Array, balance: Array, out: Array, is_checked: bool) -> None:
    """Scale float panels to int16. Unless `can_be_scaled` has checked their range, the kernel does."""
    kernel = planner.kernel(pack_scaled)
    _call_on_panels(planner, kernel, panels, out, balance=balance, insists_on_digits=not is_checked)


def _call_on_panels(planner: Planner, kernel: Any, x: Array, out: Array, **arguments: Any) -> None:
    groups, panels, depth, width = x.shape
    each = planner.share(groups * panels, PACKING_CYCLES * typical(depth) * width / planner.target.lanes(INT32))
    planner.call(kernel, ceil_div(groups * panels, each), x=x, out=out, each=each, **arguments)


def conversion(
    planner: Planner, tiling: Tiling, panels: Panels, zero_point: Array | None, rows: int, depth: int
) -> dict[str, Array]:
    """The fields of a kernel's `Conversion`, for blocks of up to `rows` pixels."""
    fields = {}
    lanes = planner.target.lanes(INT32)
    if zero_point is not None:
        fields["zero_point"] = zero_point.view((1,))
    if tiling.arithmetic.types == INT16_PRODUCTS:
        fields["rows"] = planner.scratch((rows, spread_row(round_up(depth, lanes), INT16)), INT16)
    if panels.large_weights is not None:
        fields["large_weights"] = panels.large_weights
    if panels.balance is not None:
        fields["balance"] = panels.balance
        fields["steps"] = planner.scratch((rows,), FLOAT32)
    return fields


def spread_row(length: int, dtype: np.dtype) -> int:
    """The distance between rows of scratch. It is an odd number of cache lines, where the length is known."""
    return length if is_open(length) else odd_lines(length, dtype)
