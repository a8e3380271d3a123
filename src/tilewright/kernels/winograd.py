"""Winograd convolution: Y = Aᵀ((G g Gᵀ) * (Bᵀ d B))A, for each patch d of the input and each kernel g.

The elementwise product, summed over channels, is one matrix product for each point of the patch. A task transforms a
block of patches, multiplies them and transforms them back, so the transformed data never leaves the cache.

The last two axes are transformed. Taps along the depth axis count as more input channels, and so do the phases of a
stride.
"""

from collections.abc import Sequence
from itertools import product as grid_of
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Status, Value
from tilewright.kernels.cook_toom import Matrix, cook_toom
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Gemm, Lookahead, Split, Sums, next_panel, panels_argument, tiles
from tilewright.kernels.linear_map import apply_both_ways
from tilewright.kernels.loops import nest, pieces, product, share, walk
from tilewright.kernels.window import RowMap, Sliding, inside


class Scheme(NamedTuple):
    """F(outputs, taps), down and across. An axis with one output and one tap is left as it is."""

    outputs: tuple[int, int]
    taps: tuple[int, int]

    @property
    def patch(self) -> tuple[int, int]:
        return self.outputs[0] + self.taps[0] - 1, self.outputs[1] + self.taps[1] - 1

    @property
    def points(self) -> int:
        return self.patch[0] * self.patch[1]

    def matrices(self, which: int) -> tuple[Matrix, Matrix]:
        down, across = (cook_toom(m, r)[which] for m, r in zip(self.outputs, self.taps))
        return down, across


# A large map comes from beyond L2, in more streams than the CPU follows. Asking for the pixels this many patches ahead
# made such layers 20 to 30% faster on Zen 5, as much as fetching the whole next block during the products did.
_INPUT_LEAD, _OUTPUT_LEAD = 2, 1
_OUTPUT, _WEIGHTS, _INPUT = range(3)
TABLE_COLUMNS = 3
"""A task notes where each patch starts in the output: its row in the matrix, and its place down and across."""


def winograd_weights(k: Builder, dtype: np.dtype, scheme: Scheme) -> None:
    """out[panel, point, depth tap, :] = G x[panel, depth tap, :, :, :] Gᵀ. A task takes `each` of the last axis."""
    x, out, each = k.tensor("x", dtype, 5), k.tensor("out", dtype, 4), k.size("each")
    panel, tap, piece = k.unravel(k.task, (0, x.shape[1], pieces(x.shape[4], each)))
    with k.loop(*share(k, piece, each, x.shape[4]), k.target.lanes(dtype)) as at:
        taps = [[x.vector(panel, tap, i, j, at) for j in range(scheme.taps[1])] for i in range(scheme.taps[0])]
        for point, value in enumerate(_flat(apply_both_ways(k, *scheme.matrices(_WEIGHTS), taps))):
            out.store(panel, point, tap, at, value=value)


def winograd(k: Builder, gemm: Gemm, scheme: Scheme, ragged_input: bool, lookahead_lines: int) -> None:
    """Convolve the channels-last 3-D `x`. A non-finite sum stops the run.

    The products of `sweep` panels are transformed back together, so that whole lines of the output are written at once.
    """
    dtype, lanes = gemm.dtype, k.target.lanes(gemm.dtype)
    x, zeros = k.tensor("x", dtype, 5), k.tensor("zeros", dtype, 1)
    weights, out = panels_argument(k, "weights", gemm, 5), k.record("out", Output, dtype, gemm.epilogue)
    window, out_rows, patches = Sliding(k, 3), RowMap(k, 3), k.sizes("patches", 2)
    channels, out_channels, sweep = k.size("channels"), k.size("out_channels"), k.size("sweep")
    phases, spans = k.tensor("phases", INT64, 2), k.tensor("spans", INT64, 2)
    insists_on_finite = k.size("insists_on_finite") > 0
    transformed, products = k.scratch("transformed", dtype, 3), k.scratch("products", dtype, 4)
    table = k.scratch("table", INT64, 2).restrided((0, TABLE_COLUMNS), (TABLE_COLUMNS, 1))
    width = gemm.tile.vectors * lanes
    # With the point inside the patch, the strides that the transform back needs are constants.
    products = products.restrided(
        products.shape, (products.strides[0], products_stride(scheme, width, lanes), width, 1)
    )
    grid = (x.shape[0], window.out_size[0], *patches)
    split = Split(k, product(grid), weights)

    def spaced(first: Sequence[Value], counts: tuple[int, int]) -> list[list[Value]]:
        """A patch's rows and columns."""
        return [[at + step * d for step in range(count)] for at, d, count in zip(first, window.dilations[1:], counts)]

    with walk(k, split.start, split.stop, grid) as ((image, layer, *patch), number):
        # Under dilation d, d neighbouring patches interleave.
        top, left = (at + at // d * d * (m - 1) for at, d, m in zip(patch, window.dilations[1:], scheme.outputs))
        for place, fact in enumerate((out_rows.row((image, layer, top, left)), top, left)):
            table.store(number - split.start, place, value=fact)
        with nest(k, (phases.shape[0], window.taps[0])) as (phase, tap):
            rows, columns = (
                [at * window.strides[axis] + phases.load(phase, axis - 1) - window.padding[axis] for at in places]
                for axis, places in enumerate(spaced((top, left), scheme.patch), 1)
            )
            start = (phase * window.taps[0] + tap) * channels
            depth = layer * window.strides[0] - window.padding[0] + tap * window.dilations[0]
            plane = x[image, depth].shifted(0, 0, split.group * channels)
            lines = [[plane[i, j].where(inside((depth, i, j), x.shape[1:]), zeros) for j in columns] for i in rows]
            lead = _INPUT_LEAD * scheme.outputs[1] * window.strides[2] * window.dilations[2]
            with k.loop(0, channels, lanes) as c:
                count = channels - c if ragged_input else None
                for row, column in grid_of(rows, columns[-scheme.outputs[1] :]):
                    plane.prefetch(row, column + lead, c)
                square = [[line.vector(c, count=count) for line in row] for row in lines]
                for point, value in enumerate(_flat(apply_both_ways(k, *scheme.matrices(_INPUT), square))):
                    transformed.store(point, number - split.start, start + c, value=value)

    check = k.variable(k.zeros(dtype))
    down, across = (dilation * step for dilation, step in zip(window.dilations[1:], out_rows.steps[2:]))
    with k.loop(*split.panels, sweep) as first:
        panels, remaining = k.minimum(split.panels[1] - first, sweep), out_channels - first * width
        with k.loop(panels) as panel:
            with k.loop(scheme.points) as at:
                skip, terms = (spans.load(at, place) * window.taps[0] * channels for place in range(2))
                factors = weights[split.group, first + panel, at]
                ahead = Lookahead(k, *next_panel(factors, pieces(split.count, gemm.tile.rows)), lookahead_lines)
                with tiles(k, gemm.tile, split.count) as (top_slot, slots):
                    sums, pixels = Sums(k, dtype, gemm.tile), [transformed[at, slot].shifted(skip) for slot in slots]
                    sums.add_products(pixels, factors.shifted(skip), terms, ahead)
                    for i, j in grid_of(range(gemm.tile.rows), range(gemm.tile.vectors)):
                        products.store(panel, top_slot + i, at, j * lanes, value=sums.rows[i][j].value)
        with k.loop(split.count) as slot:
            first_row, *corner = (table.load(slot, place) for place in range(TABLE_COLUMNS))
            rows, columns = spaced(corner, scheme.outputs)
            with k.loop(0, k.minimum(remaining, panels * width), lanes) as c:
                points = [products.vector(c // width, slot, point, c % width) for point in range(scheme.points)]
                square = [points[start : start + scheme.patch[1]] for start in range(0, len(points), scheme.patch[1])]
                totals = apply_both_ways(k, *scheme.matrices(_OUTPUT), square)
                # Every point reaches a corner, and zero times anything finite is zero.
                check.value = k.fma(totals[0][0] + totals[0][-1] + (totals[-1][0] + totals[-1][-1]), 0.0, check.value)
                channel, count = split.group * out_channels + first * width + c, remaining - c if gemm.ragged else None
                for (i, row), (j, column) in grid_of(enumerate(rows), enumerate(columns)):
                    pixel = first_row + i * down + j * across
                    with k.when(row < window.out_size[1]), k.when(column < window.out_size[2]):
                        out.prefetch(pixel + _OUTPUT_LEAD * scheme.outputs[1] * across, channel, lanes)
                        out.write(pixel, channel, totals[i][j], count)
    k.fail_if(insists_on_finite & ~k.all(check.value.equals(0)), Status.NOT_FINITE)


def products_stride(scheme: Scheme, width: int, lanes: int) -> int:
    """The distance between two patches' products. The extra vector spreads a tile's rows over the cache's sets."""
    return scheme.points * width + lanes


def _flat(square: list[list[Value]]) -> list[Value]:
    return [value for row in square for value in row]
