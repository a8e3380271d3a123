"""The weights' gradient by Winograd: Gᵀ(the sum over patches of (A e Aᵀ) * (Bᵀ d B))G.

Here d is a patch of the input, and e the tile of `dy` that the forward pass made of it. The matrices are those of the
forward pass. For each point, the sum over patches is one matrix product, whose rows are filters and whose columns are
channels. A task takes a block of patches through three stages: it transforms both operands, multiplies the points,
and transforms the products back onto its sums.

One more point holds each patch's sum of squares. Its products, the *noise*, tell how large the rounding errors are.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.convolution.cook_toom import Matrix
from tilewright.kernels.convolution.gradients.blocks import GradientShare, PixelBlock, pixel_blocks
from tilewright.kernels.convolution.gradients.direct import columns_of
from tilewright.kernels.convolution.linear_map import apply_both_ways
from tilewright.kernels.convolution.transform_check import least_square
from tilewright.kernels.convolution.winograd_scheme import INPUT, OUTPUT, WEIGHTS, Scheme
from tilewright.kernels.loops import pieces, product, walk, with_row_length
from tilewright.kernels.products.prefetch import Lookahead, Stream
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import Sliding, inside

# Prefetching the pixels this many patches ahead hides the latency of memory beyond L2.
_PATCHES_AHEAD = 2


class GradientOptions(NamedTuple):
    dtype: np.dtype
    scheme: Scheme
    tile: RegisterTile
    ragged_channels: bool
    ragged_filters: bool
    """Whether the input's channels, and the filters, do not fill their last vector."""


def strip_width(tile: RegisterTile, lanes: int) -> int:
    """The filters that lie side by side once they are transformed: whole tiles, and whole vectors."""
    return math.lcm(tile.rows, 2 * lanes if lanes % tile.rows == 0 else lanes)


class _Operand(NamedTuple):
    """The input or `dy`, as one task transforms it."""

    image: View
    """[image, layer, row, column, channel], from the task's first channel on."""
    channels: Value
    is_ragged: bool
    matrices: tuple[Matrix, Matrix]
    values: View
    """The transformed patches, as [strip of channels, point, patch, channel]."""


def winograd_gradient(k: Builder, options: GradientOptions) -> None:
    """Fill out[part, (group, depth tap), panel, filter, plane, channel] from the 3-D channels-last `x` and `dy`.

    The planes are the taps down and across, and then the noise. `dy` is cut into `counts` tiles, down and across.
    `zeros` is read in place of a pixel outside `x` or `dy`.
    """
    dtype, scheme, tile = options[:3]
    lanes = k.target.lanes(dtype)
    width = tile.vectors * lanes
    x = k.tensor("x", dtype, 5)
    dy = k.tensor("dy", dtype, 5)
    zeros = k.tensor("zeros", dtype, 1)
    window = k.record("window", Sliding, 3)
    counts = k.sizes("counts", 2)
    channels = k.size("channels")
    out = with_row_length(k.tensor("out", dtype, 6), width)
    parts, matrices, _, filters, _, _ = out.shape
    task = k.record("task", GradientShare, matrices, filters, channels)
    pixels = with_row_length(k.scratch("pixels", dtype, 4), width)
    upstream = with_row_length(k.scratch("upstream", dtype, 4), strip_width(tile, lanes))
    products = k.scratch("products", dtype, 2)

    group, depth_tap = k.unravel(task.matrix, (0, window.taps[0]))
    own_x = x.moved(group * channels + task.first_column)
    own_dy = dy.moved(group * filters + task.first_filter)
    inputs = _Operand(own_x, task.columns, options.ragged_channels, scheme.matrices(INPUT), pixels)
    outputs = _Operand(own_dy, task.filters, options.ragged_filters, _transposed(scheme, OUTPUT), upstream)
    own = out[task.part, task.matrix].shifted(task.first_column // width, task.first_filter)
    grid = (x.shape[0], window.out_size[0], *counts)
    with pixel_blocks(k, task.part, parts, product(grid), pixels.shape[2]) as block:
        with k.subroutine(), walk(k, block.start, block.stop, grid) as ((image, layer, *patch), number):
            top, left = window.corner([layer, *_first_output(window, scheme, patch)])[1:]
            depth = layer * window.strides[0] - window.padding[0] + depth_tap * window.dilations[0]
            _transform(k, inputs, window, scheme, (image, depth, top, left), zeros, number - block.start)
        with k.subroutine(), walk(k, block.start, block.stop, grid) as ((image, layer, *patch), number):
            corner = (image, layer, *_first_output(window, scheme, patch))
            _transform(k, outputs, window, scheme, corner, zeros, number - block.start)
        with k.subroutine():
            _multiply(k, options, block, inputs, outputs, products, own)


def _transposed(scheme: Scheme, which: int) -> tuple[Matrix, Matrix]:
    down, across = (tuple(zip(*matrix)) for matrix in scheme.matrices(which))
    return down, across


def _first_output(window: Sliding, scheme: Scheme, patch: Sequence[Value]) -> list[Value]:
    """A patch's top left output. Under dilation d, d neighbouring patches interleave."""
    axes = zip(patch, window.dilations[1:], scheme.outputs)
    return [number + number // dilation * dilation * (outputs - 1) for number, dilation, outputs in axes]


def _transform(
    k: Builder, operand: _Operand, window: Sliding, scheme: Scheme, corner: Sequence[Value], zeros: View, slot: Value
) -> None:
    """Stage 1: transform the patch at `corner`, (image, layer, row, column), into its slot among the values."""
    image, layer, top, left = corner
    _, row_step, column_step = window.dilations
    height, length = (len(matrix[0]) for matrix in operand.matrices)
    rows = [top + i * row_step for i in range(height)]
    columns = [left + j * column_step for j in range(length)]
    plane = operand.image[image, layer]
    size = operand.image.shape[1:]
    lanes = k.target.lanes(plane.dtype)
    strip = operand.values.shape[-1]
    lead = (_PATCHES_AHEAD - 1) * scheme.outputs[1] + length

    def transform(pixels_at: Callable[[Value], list[list[View]]]) -> None:
        with k.loop(0, operand.channels, lanes) as c:
            ahead = plane.shifted(top, left + lead * column_step, c).in_register()
            for pixel in chain.from_iterable(_grid(ahead, row_step, column_step, height, scheme.outputs[1])):
                pixel.prefetch(0)
            count = operand.channels - c if operand.is_ragged else None
            square = [[pixel.vector(0, count=count) for pixel in row] for row in pixels_at(c)]
            points = operand.values[c // strip].shifted(0, slot, c % strip)
            points.store(scheme.points, 0, 0, value=_sum_of_squares(k, square))
            for values in apply_both_ways(k, *operand.matrices, square):
                points = points.in_register()
                for point, value in enumerate(values):
                    points.store(point, 0, 0, value=value)
                points = points.shifted(len(values))

    is_interior = inside((layer, top, left), size) & inside((rows[-1], columns[-1]), size[1:])
    with k.when(is_interior):
        transform(lambda c: _grid(plane.shifted(top, left, c).in_register(), row_step, column_step, height, length))
    with k.when(~is_interior):
        pixels = [[plane[i, j].where(inside((layer, i, j), size), zeros) for j in columns] for i in rows]
        transform(lambda c: [[pixel.shifted(c) for pixel in row] for row in pixels])


def _grid(plane: View, row_step: Value, column_step: Value, height: int, length: int) -> list[list[View]]:
    lines = [plane]
    for _ in range(1, height):
        lines.append(lines[-1].shifted(row_step).in_register())
    return [[line[0, column_step * j] for j in range(length)] for line in lines]


def _sum_of_squares(k: Builder, square: list[list[Value]]) -> Value:
    """Two chains of additions, so that their latency hides behind the transform."""
    first = square[0][0]
    chains = [first.like(least_square(first.dtype))] * 2
    for number, pixel in enumerate(chain.from_iterable(zip(*square))):
        chains[number % 2] = k.fma(pixel, pixel, chains[number % 2])
    return chains[0] + chains[1]


def _multiply(
    k: Builder,
    options: GradientOptions,
    block: PixelBlock,
    inputs: _Operand,
    outputs: _Operand,
    scratch: View,
    out: View,
) -> None:
    """Stages 2 and 3, for out[panel, filter, plane, channel]. A few tiles of filters go through both at a time."""
    dtype, scheme, tile = options[:3]
    lanes = k.target.lanes(dtype)
    width = tile.vectors * lanes
    strip = outputs.values.shape[-1]
    sweep = scratch.shape[0]
    products = scratch.restrided((sweep, scheme.points + 1, width), (products_stride(scheme, width, lanes), width, 1))
    with k.loop(pieces(inputs.channels, width)) as panel, k.loop(0, outputs.channels, sweep) as first:
        filters = k.minimum(outputs.channels - first, sweep)
        pace = pieces(k.index(width * dtype.itemsize), pieces(filters, tile.rows))
        with k.loop(scheme.points + 1) as point:
            ahead = Lookahead(k, Stream(inputs.values[panel, point + 1], pace))
            with k.loop(0, filters, tile.rows) as row:
                upstream = outputs.values[(first + row) // strip, point].shifted(0, (first + row) % strip)
                sums = Sums(k, OperandTypes.plain(dtype), tile)
                sums.add_products(columns_of(upstream, tile.rows), inputs.values[panel, point], block.length, ahead)
                corner = products.shifted(row, point).in_register()
                for i, totals in enumerate(sums.values()):
                    for j, total in enumerate(totals):
                        corner.store(i, 0, j * lanes, value=total)
        with k.loop(filters) as row, k.loop(0, width, lanes) as c:
            _transform_back(k, scheme, products[row].shifted(0, c), out[panel, first + row].shifted(0, c), block)


def products_stride(scheme: Scheme, width: int, lanes: int) -> int:
    """The distance between two filters' products. The extra vector spreads a tile's rows over the cache's sets."""
    return (scheme.points + 1) * width + lanes


def _transform_back(k: Builder, scheme: Scheme, points: View, planes: View, block: PixelBlock) -> None:
    """Add Gᵀ points G, and the noise, to one vector of each of a filter's planes."""
    height, side = scheme.patch
    square = [[points.vector(i * side + j, 0) for j in range(side)] for i in range(height)]
    totals = [*chain.from_iterable(apply_both_ways(k, *_transposed(scheme, WEIGHTS), square))]
    totals.append(points.vector(scheme.points, 0))
    with k.when(block.is_first):
        for plane, total in enumerate(totals):
            planes.store(plane, 0, value=total)
    with k.when(~block.is_first):
        for plane, total in enumerate(totals):
            planes.store(plane, 0, value=planes.vector(plane, 0) + total)
