"""Packs panels of weights for integer products.

The terms that share a lane of the sums become one 32-bit word, and the depth is filled up with zeros to whole words.
One more row of words, the trailer, ends each panel. It holds each column's sum for quantised weights, which corrects
for the input's zero point, and each column's scale for scaled ones.
"""

from collections.abc import Callable

import numpy as np

from tilewright.jit import FLOAT32, FLOAT64, INT32, Builder, Index, Status, Value, View
from tilewright.jit.products import INT16_PRODUCTS, OperandTypes
from tilewright.kernels.loops import pieces, product, share, walk
from tilewright.kernels.products.int16 import FILTER_LENGTH, ROW_LENGTH, rounded_product
from tilewright.kernels.products.sums import Sums

# Within this range of lengths, a filter's scale is a normal float32, and so is its product with any sum.
LEAST_FILTER_LENGTH = 1e-20
MOST_FILTER_LENGTH = 1e20


def trailer(sums: Sums, panel: View, dtype: np.dtype) -> list[Value]:
    """The row that ends a panel, as one vector for each of the tile's. The view `panel` stops before that row."""
    stride = sums.lanes * sums.types.terms
    return [panel.vector(panel.shape[0], j * stride).reinterpret(dtype) for j in range(sums.tile.vectors)]


def pack_integers(k: Builder, dtype: np.dtype, types: OperandTypes) -> None:
    """Pack the integers x[group, panel, depth, column]. A task takes `each` panels."""
    x = k.tensor("x", dtype, 4)
    out = k.tensor("out", types.weights, 4)
    each = k.size("each")

    lanes = k.target.lanes(INT32)
    grid = x.shape[:2]
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((group, panel), _):
        with k.loop(0, x.shape[3], lanes) as column:
            source = x[group, panel]
            total = k.variable(k.zeros(INT32))

            def level(row: Value) -> Value:
                return source.vector(row, column, lanes=lanes).astype(INT32)

            with k.loop(source.shape[0]) as row:
                total.value += level(row)
            _write_words(k, types, level, source.shape[0], total.value, out[group, panel], column)


def pack_scaled(k: Builder) -> None:
    """Pack the floats x[group, panel, depth, column] / balance[group, depth] as int16. A task takes `each` panels.

    A filter that is not finite stops the run. With `insists_on_digits`, so does one that is too small for its scale.
    """
    x = k.tensor("x", FLOAT32, 4)
    balance = k.tensor("balance", FLOAT32, 2)
    out = k.tensor("out", INT16_PRODUCTS.weights, 4)
    insists_on_digits = k.size("insists_on_digits") > 0
    each = k.size("each")

    grid = x.shape[:2]
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((group, panel), _):
        with k.loop(0, x.shape[3], k.target.lanes(FLOAT32)) as column:
            source = x[group, panel]

            def weight(row: Value) -> Value:
                return source.vector(row, column) * (1.0 / balance.load(group, row))

            scale_columns(k, weight, source.shape[0], out[group, panel], column, insists_on_digits)


def scale_columns(
    k: Builder, weight: Callable[[Value], Value], depth: Index, panel: View, column: Value, insists_on_digits: Value
) -> None:
    """Write one vector of a panel's columns and their scales, as `pack_scaled` does. `weight(row)` gives the floats.

    The panel may take the place of the floats, since no word is written before its rows are read.
    """
    length, largest = _length_and_largest(k, weight, depth)
    is_tiny = length < LEAST_FILTER_LENGTH
    k.fail_if(~k.all(length <= MOST_FILTER_LENGTH), Status.NEEDS_DIRECT_SUMS)
    k.fail_if(insists_on_digits & ~k.all(~is_tiny | largest.equals(0)), Status.NEEDS_DIRECT_SUMS)
    scale = k.maximum(length * (1 / FILTER_LENGTH), largest * (1 / ROW_LENGTH))
    factor = k.select(is_tiny, 0.0, 1.0 / scale)

    def level(row: Value) -> Value:
        return rounded_product(k, weight(row), factor)

    _write_words(k, INT16_PRODUCTS, level, depth, scale.reinterpret(INT32), panel, column)


def _length_and_largest(k: Builder, weight: Callable[[Value], Value], depth: Index) -> tuple[Value, Value]:
    """Each lane's Euclidean length over the depth, summed in float64 so that no square overflows, and its peak."""
    squares = k.variable(k.zeros(FLOAT32).astype(FLOAT64))
    largest = k.variable(k.zeros(FLOAT32))
    with k.loop(depth) as row:
        value = weight(row)
        wide = value.astype(FLOAT64)
        squares.value = k.fma(wide, wide, squares.value)
        largest.value = k.maximum(largest.value, k.intrinsic("fabs", value))
    return k.intrinsic("sqrt", squares.value).astype(FLOAT32), largest.value


def _write_words(
    k: Builder,
    types: OperandTypes,
    level: Callable[[Value], Value],
    depth: Index,
    trailer_words: Value,
    panel: View,
    column: Value,
) -> None:
    """Write one vector of columns of a panel. `level(row)` has the weights in the low bits of its lanes."""
    bits = 32 // types.terms
    words = pieces(depth, types.terms)
    with k.loop(words) as number:
        word = k.zeros(INT32)
        for term in range(types.terms):
            row = number * types.terms + term
            low_bits = level(k.minimum(row, depth - 1)) & ((1 << bits) - 1)
            word |= k.select(row < depth, low_bits << (bits * term), 0)
        panel.store(number * types.terms, column * types.terms, value=word.reinterpret(types.weights))
    panel.store(words * types.terms, column * types.terms, value=trailer_words.reinterpret(types.weights))
