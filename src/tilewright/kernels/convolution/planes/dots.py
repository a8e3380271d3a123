"""Convolution as dot products, for outputs of so few pixels that only a window's terms can fill a vector."""

import numpy as np

from tilewright.jit import Builder
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import pieces, share, walk, whole_and_ragged

TILE_FILTERS = 8
"""Eight sums hide the latency of two FMA units."""


def filter_dots(k: Builder, dtype: np.dtype, epilogue: EpilogueOptions) -> None:
    """out[(image, group, filter), pixel] = epilogue(weights[group, filter, :] @ patches[image, group, pixel, :]).

    A task takes `each` tiles of filters, whose weights stay in the cache while all the pixels pass.
    """
    patches = k.tensor("patches", dtype, 4)
    weights = k.tensor("weights", dtype, 3)
    out = k.record("out", Output, dtype, epilogue)
    each = k.size("each")

    images, groups, pixels, terms = patches.shape
    filters = k.index(weights.shape[1])
    tiles = pieces(filters, TILE_FILTERS)
    totals = k.local(dtype, TILE_FILTERS)
    with walk(k, *share(k, k.task, each, groups * tiles), (groups, tiles)) as ((group, tile), _):
        first = tile * TILE_FILTERS
        # A ragged tile repeats the last filter, which is not written again.
        rows = [weights[group, k.minimum(first + i, filters - 1)] for i in range(TILE_FILTERS)]
        with k.loop(images) as image, k.loop(pixels) as pixel:
            sums = [k.variable(k.zeros(dtype)) for _ in rows]
            for strip_loop in whole_and_ragged(k, k.index(terms), k.target.lanes(dtype)):
                with strip_loop as (term, count):
                    inputs = patches.vector(image, group, pixel, term, count=count)
                    for row, total in zip(rows, sums):
                        total.value = k.fma(inputs, row.vector(term, count=count), total.value)
            for i, total in enumerate(sums):
                totals.store(i, value=k.sum_of_lanes(total.value))
            with k.loop(k.minimum(filters - first, TILE_FILTERS)) as number:
                out.write((image * groups + group) * filters + first + number, pixel, totals.load(number))
