"""One level of Strassen's method: a product of 2x2 blocks from seven half-size products, and not eight.

The blocks of the left matrix are its even and odd rows by the halves of its columns, so a row's partner never depends
on how the work is dealt out.
"""

from itertools import product as grid_of

import numpy as np

from tilewright.jit import Builder, Status, Value
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Gemm, Lookahead, Sums, next_panel, panels_argument, tiles
from tilewright.kernels.loops import pieces, share

PRODUCTS = 7
_LEAD = 2
"""How many pairs of rows ahead the input is fetched."""


def strassen_weights(k: Builder, dtype: np.dtype) -> None:
    """out[panel, product, :] from the blocks x[upper or lower, left or right, panel, :]. A task takes one panel."""
    x, out = k.tensor("x", dtype, 4), k.tensor("out", dtype, 3)
    with k.loop(0, x.shape[3], k.target.lanes(dtype)) as at:
        a, b, c, d = (x.vector(i, j, k.task, at) for i, j in grid_of(range(2), repeat=2))
        for number, value in enumerate((a + d, a, b - d, c - a, d, a + b, c + d)):
            out.store(k.task, number, at, value=value)


def strassen(k: Builder, gemm: Gemm) -> None:
    """out = epilogue(x @ weights). A task takes `each` pairs of rows. A non-finite sum stops the run."""
    dtype, lanes, tile = gemm.dtype, k.target.lanes(gemm.dtype), gemm.tile
    x, weights = k.tensor("x", dtype, 2), panels_argument(k, "weights", gemm, 4)
    out, each, width = Output(k, dtype, gemm.epilogue), k.size("each"), tile.vectors * lanes
    factors, products = k.scratch("factors", dtype, 3), k.scratch("products", dtype, 3)
    products = products.restrided(products.shape, (PRODUCTS * width, width, 1))
    rows, depth, columns = k.index(x.shape[0]), k.index(x.shape[1]) // 2, out.view.shape[1] // 2
    start, stop = share(k, k.task, each, pieces(rows, 2))

    def partner(pair: Value) -> Value:
        return k.minimum(2 * pair + 1, rows - 1)

    with k.loop(start, stop) as pair, k.loop(0, depth, lanes) as at:
        for row, half in grid_of(range(2), range(2)):
            x.prefetch(2 * (pair + _LEAD) + row, at + half * depth)
        a, b, c, d = (x.vector(row, at + half * depth) for row in (2 * pair, partner(pair)) for half in range(2))
        for number, value in enumerate((a + d, c + d, a, d, a + b, c - a, b - d)):
            factors.store(number, pair - start, at, value=value)

    check = k.variable(k.zeros(dtype))
    with k.loop(weights.shape[0]) as panel:
        with k.loop(PRODUCTS) as which:
            ahead = Lookahead(k, *next_panel(weights[panel, which], pieces(stop - start, tile.rows)))
            with tiles(k, tile, stop - start) as (first, slots):
                with k.when(which < 4):
                    for slot in slots:
                        out.prefetch(2 * (start + slot) + which // 2, which % 2 * columns + panel * width, width)
                sums = Sums(k, dtype, tile)
                sums.add_products([factors[which, slot] for slot in slots], weights[panel, which], depth, ahead)
                for i, j in grid_of(range(tile.rows), range(tile.vectors)):
                    products.store(first + i, which, j * lanes, value=sums.rows[i][j].value)
        with k.loop(start, stop) as pair, k.loop(0, width, lanes) as at:
            m1, m2, m3, m4, m5, m6, m7 = (products.vector(pair - start, number, at) for number in range(PRODUCTS))
            upper, lower = (m1 + m4 - m5 + m7, m3 + m5), (m2 + m4, m1 - m2 + m3 + m6)
            # Every product reaches the diagonal, and zero times anything finite is zero.
            check.value = k.fma(upper[0] + lower[1], 0.0, check.value)
            for row, totals in enumerate((upper, lower)):
                with k.when(2 * pair + row < rows):
                    for half, total in enumerate(totals):
                        out.write(2 * pair + row, half * columns + panel * width + at, total)
    k.fail_if(~k.all(check.value.equals(0)), Status.NOT_FINITE)
