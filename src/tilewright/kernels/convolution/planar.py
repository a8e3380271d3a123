"""Convolution on planes, as in NCHW: a vector holds neighbouring pixels of one channel.

The register tile's rows are filters and its vectors are pixels, the reverse of `gemm`. So the weights are read
where they lie, one at a time, and it is the pixels that are packed, as a block of the patch matrix.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import dot, lanes_left, nest, pieces, product, runs, share, walk, whole_and_ragged
from tilewright.kernels.products.depth_blocks import DepthBlock, DepthBlocks
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import Sliding, inside

# The patches of a few channels stay in L1 while one line of pixels after another is added to them. Fewer channels, or
# fewer rows of patches, would spend their time on finding each line.
_LEAST_CHANNELS = 8
_LEAST_ROWS = 32


class PlanarOptions(NamedTuple):
    dtype: np.dtype
    rank: int
    stride: int
    """The window's stride on the last axis."""
    tile: RegisterTile
    epilogue: EpilogueOptions


class _Block(NamedTuple):
    """The part of an output that is computed from one block of patches."""

    weights: View
    """[filter, term], from the block's first filter and the depth block's first term on."""
    filters: Value
    terms: Value
    pixels: Value
    depth_block: DepthBlock
    fetch_output: Callable[[Value], None]
    """Prefetches where one tile's sums will go, given its first pixel."""


def planar(k: Builder, options: PlanarOptions) -> None:
    """out[(image, group, filter), pixel] = epilogue(weights[group, filter, :] @ the patch of that pixel).

    A task takes `each` blocks, of `block_filters` by `block_pixels`. Depth blocks are counted in channels. Within
    one, the term of a channel and a tap is number dot((channel, tap), term_steps).
    """
    dtype = options.dtype
    tile = options.tile
    x = k.tensor("x", dtype, options.rank + 2)
    window = k.record("window", Sliding, options.rank)
    weights = k.tensor("weights", dtype, 3)
    out = k.record("out", Output, dtype, options.epilogue)
    channels = k.size("channels")
    term_steps = k.sizes("term_steps", 2)
    each = k.size("each")
    block_filters = k.size("block_filters")
    block_pixels = k.size("block_pixels")
    patches = k.scratch("patches", dtype, 2)
    depth_blocks = k.record("depth_blocks", DepthBlocks, dtype)

    groups, filters, _ = weights.shape
    taps = product(window.taps)
    pixels = product(window.out_size)
    lanes = k.target.lanes(dtype)
    channel_stride, tap_stride = (step * patches.strides[0] for step in term_steps)
    patches_shape = (depth_blocks.length, taps, block_pixels)
    by_channel_and_tap = patches.restrided(patches_shape, (channel_stride, tap_stride, 1))
    grid = (x.shape[0], groups, pieces(pixels, block_pixels), pieces(filters, block_filters))
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((image, group, pixel_piece, filter_piece), _):
        start, stop = share(k, pixel_piece, block_pixels, pixels)
        first_filter, stop_filter = share(k, filter_piece, block_filters, filters)
        first_plane = (image * groups + group) * filters
        with depth_blocks.loop(channels) as depth_block:
            channel = depth_block.start
            count = depth_block.stop - channel
            planes = x[image].shifted(group * channels + channel)
            _gather_patches(k, options.stride, window, planes, count, (start, stop), by_channel_and_tap)
            with k.loop(first_filter, stop_filter, tile.rows) as first:
                rows = k.minimum(stop_filter - first, tile.rows)
                # Only sums that wait for another depth block need a place of their own.
                own_block = depth_block.at(k.select(depth_blocks.length < channels, first - first_filter, 0))
                own_weights = weights[group].shifted(first, channel * taps)
                fetch_output = partial(_fetch_output, out, tile, lanes, first_plane + first, start)
                block = _Block(own_weights, rows, count * taps, stop - start, own_block, fetch_output)
                _multiply(k, options, block, patches)
                sums = own_block.waiting
                with k.when(depth_block.is_last), k.loop(rows) as row:
                    for strip_loop in whole_and_ragged(k, stop - start, lanes):
                        with strip_loop as (pixel, left):
                            out.write(first_plane + first + row, start + pixel, sums.vector(row, pixel), left)


def _fetch_output(out: Output, tile: RegisterTile, lanes: int, plane: Value, start: Value, first: Value) -> None:
    for row in range(tile.rows):
        out.prefetch(plane + row, start + first + lanes - 1, tile.vectors * lanes)


def _gather_patches(
    k: Builder, stride: int, window: Sliding, planes: View, channels: Value, pixels: tuple[Value, Value], patches: View
) -> None:
    """patches[channel, tap, pixel - start] = what that tap of the pixel's window lies on, or 0 in the padding."""
    start, stop = pixels
    size = planes.shape[1:]
    tap_steps = [product(window.taps[axis + 1 :]) for axis in range(len(size))]
    at_once = k.maximum(_LEAST_ROWS // product(window.taps), _LEAST_CHANNELS)
    with k.loop(0, channels, at_once) as channel:
        count = k.minimum(channels - channel, at_once)
        with runs(k, start, stop, window.out_size) as (position, first, length), nest(k, window.taps) as tap:
            *line, left = [corner + reach for corner, reach in zip(window.corner(position), window.reach(tap))]
            width = k.select(inside([*line, k.index(0)], [*size[:-1], 1]), size[-1], 0)
            source = planes.shifted(channel, *line).restrided((count, width), (planes.strides[0], 1))
            corner = patches.shifted(channel, dot(tap, tap_steps), first - start)
            lines = corner.restrided((count, length), (patches.strides[0], 1))
            copy_lines(k, source, left, stride, lines, room=patches.shape[2] - (first - start))


def copy_lines(k: Builder, source: View, left: Value, stride: int, out: View, room: Value | None = None) -> None:
    """out[line, i] = source[line, left + i * stride], or 0 outside it.

    It writes whole vectors, past the end of each line of `out`, but not past the first `room` elements.
    """
    lines, length = out.shape
    width = source.shape[1]
    lanes = k.target.lanes(out.dtype)
    padding = k.minimum(pieces(k.maximum(-left, 0), stride), length)
    with k.loop(0, padding, lanes) as place, k.loop(lines) as line:
        out.store(line, place, value=k.zeros(out.dtype), count=lanes_left(room, place))
    with k.loop(padding, length, lanes) as place, k.loop(lines) as line:
        columns = [left + place * stride + j * lanes for j in range(stride)]
        vectors = [source.vector(line, column, count=width - column) for column in columns]
        out.store(line, place, value=_every_nth(vectors), count=lanes_left(room, place))


def _every_nth(vectors: Sequence[Value]) -> Value:
    """Take n vectors as one row of numbers, and pick every nth."""
    result = vectors[0].like(0)
    lanes = vectors[0].lanes
    for number, vector in enumerate(vectors):
        places = [lane * len(vectors) - number * lanes for lane in range(lanes)]
        result = result.shuffle([lanes + at if 0 <= at < lanes else lane for lane, at in enumerate(places)], vector)
    return result


def _multiply(k: Builder, options: PlanarOptions, block: _Block, patches: View) -> None:
    """Add weights @ patches to the waiting sums of one tile's rows. The last pixels get only the vectors they need."""
    rows, most_vectors = options.tile
    lanes = k.target.lanes(options.dtype)
    filters = [block.weights[k.minimum(block.filters - 1, row)] for row in range(rows)]
    with k.loop(0, block.pixels, most_vectors * lanes) as first:
        block.fetch_output(first)
        needed = k.minimum(pieces(block.pixels - first, lanes), most_vectors)
        for vectors in range(1, most_vectors + 1):
            with k.when(needed.equals(vectors)):
                sums = Sums(k, OperandTypes.plain(options.dtype), RegisterTile(rows, vectors))
                sums.add_products(filters, patches.shifted(0, first), block.terms)
                own_block = block.depth_block.at(0, first)
                own_block.keep(own_block.totals(sums.values()))
