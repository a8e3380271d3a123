"""Convolution that skips zero weights: pixels run along the vector, and only the other weights are visited.

A task takes one tile of pixels. For each L1-sized block of the depth it has three stages:

1. `_pack_block` transposes the channels-last input into `block[depth, pixel]`.
2. `_multiply_block` adds up, for each output channel, the rows of the block that its weights name.
3. `_write_part`, after the last block, transposes the sums back to channels-last and applies the epilogue.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, UINT8, Builder, Index, Value, View
from tilewright.kernels.convolution.direct import CORNER, OFFSET, OUT_ROW, locate_pixels
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import pieces, product, runs, share, whole_and_ragged, with_row_length
from tilewright.kernels.window import RowMap, Windows

QUAD_BYTES = 16
"""Shuffles are cheap within this many bytes of a vector on every CPU. The numbers in them make a quad."""


class PrunedOptions(NamedTuple):
    dtype: np.dtype
    rank: int
    vectors: int
    """The vectors of pixels in a tile."""
    height: int
    """The neighbouring output channels that share one list of weights, and so each loaded row."""
    chains: int
    """Sets of sums that take the weights in turn, where one set is too few to hide the latency. It is 1 or 2."""
    padded: bool
    ragged: bool
    """Whether the output channels do not fill their last vector."""
    epilogue: EpilogueOptions = EpilogueOptions()


class WeightLists:
    """A record: the weights that are not zero. `convolution.pruned.weights.Lists` describes its fields."""

    def __init__(self, k: Builder, options: PrunedOptions) -> None:
        self.starts = k.tensor("starts", INT64, 3)
        self.heads = k.tensor("heads", UINT8, 4)
        self.rows = k.tensor("rows", UINT8, 1)
        self.values = with_row_length(k.tensor("values", options.dtype, 2), options.height)


def pruned(k: Builder, options: PrunedOptions) -> None:
    """out[pixel, o] = epilogue(sum over the weights of channel o that are not zero of weight * x under it).

    A group's output channels are cut into parts, and a task takes `each` of them.
    """
    width = options.vectors * k.target.lanes(options.dtype)
    windows = k.record("windows", Windows, options.dtype, options.rank)
    weights = k.record("weights", WeightLists, options)
    out = k.record("out", Output, options.dtype, options.epilogue)
    out_rows = k.record("out_rows", RowMap, options.rank)
    out_channels = k.size("out_channels")
    each = k.size("each")
    table = with_row_length(k.scratch("table", INT64, 2), width + k.target.lanes(INT64))
    block = with_row_length(k.scratch("block", options.dtype, 2), width)
    sums = with_row_length(k.scratch("sums", options.dtype, 3), width)  # [part of this task, out channel, pixel]

    _, parts, blocks = weights.starts.shape
    pixels = product(windows.grid)
    part_size = sums.shape[1]
    group, tile, piece = k.unravel(k.task, (0, pieces(pixels, width), pieces(parts, each)))
    start, stop = share(k, tile, k.index(width), pixels)
    first_part, stop_part = share(k, piece, each, parts)

    locate_pixels(k, windows, out_rows, group, start, stop, table)
    # Pixels past the end repeat the first.
    with k.loop(stop - start, width) as pixel:
        for fact in range(CORNER + options.rank):
            table.store(fact, pixel, value=table.load(fact, 0))
    with k.loop(blocks) as number:
        _pack_block(k, options, windows, table, number, block)
        with k.loop(first_part, stop_part) as part:
            part_sums = sums[part - first_part]
            _multiply_block(k, options, weights, (group, part, number), block, part_sums)
            with k.when((number + 1).equals(blocks)):
                first_channel = group * out_channels + part * part_size
                channels = k.minimum(out_channels - part * part_size, part_size)
                _write_part(k, options, part_sums, table[OUT_ROW], stop - start, out, first_channel, channels)


def _pack_block(k: Builder, options: PrunedOptions, windows: Windows, table: View, number: Value, block: View) -> None:
    """block[depth, pixel] = x under the pixel's window. The depth goes through each tap's channels, in quads."""
    lanes = k.target.lanes(options.dtype)
    quad = QUAD_BYTES // options.dtype.itemsize

    def channels_under(pixel: Value, tap: Value) -> View:
        offset = table.load(OFFSET, pixel)
        if not options.padded:
            return windows.under(offset, tap)
        corner = [table.load(CORNER + axis, pixel) for axis in range(options.rank)]
        return windows.under_or_padding(offset, corner, tap)

    tap_quads = pieces(windows.channels, quad)
    start, stop = share(k, number, k.index(block.shape[0]) // quad, windows.taps * tap_quads)
    with runs(k, start, stop, (0, tap_quads)) as ((tap, first_quad), position, quads):
        channels = k.minimum(quads * quad, windows.channels - first_quad * quad)
        with k.loop(0, block.shape[1], lanes) as pixel:
            sources = [channels_under(pixel + lane, tap).shifted(first_quad * quad) for lane in range(lanes)]
            destination = block.shifted((position - start) * quad, pixel)
            for strip_loop in whole_and_ragged(k, channels, quad):
                with strip_loop as (channel, count):
                    for step, vector in enumerate(_load_transposed(sources, channel, count)):
                        destination.store(channel + step, 0, value=vector)


def _multiply_block(
    k: Builder, options: PrunedOptions, weights: WeightLists, index: tuple[Value, Value, Value], block: View, sums: View
) -> None:
    """Add a block's products to a part's sums. `index` is (group, part, block).

    The lists come longest first, so that the ends of their loops are predicted.
    """
    heads = weights.heads[index]
    is_first_block = index[2].equals(0)
    lanes = k.target.lanes(options.dtype)
    places = [(row, j * lanes) for row in range(options.height) for j in range(options.vectors)]
    position = k.variable(weights.starts.load(*index))
    head = k.variable(0)
    with k.repeat() as leave_if:
        leave_if(head.value >= heads.shape[0])
        channel = heads.load(head.value).astype(INT64)
        length = heads.load(head.value + 1).astype(INT64)
        # In the first block, the empty lists set their sums to zero.
        leave_if(length.equals(0) & ~is_first_block)
        totals = _sum_list(k, options, weights, position.value, position.value + length, block)
        channel_sums = sums.shifted(channel)
        with k.when(is_first_block):
            for place, total in zip(places, totals):
                channel_sums.store(*place, value=total)
        with k.when(~is_first_block):
            for place, total in zip(places, totals):
                channel_sums.store(*place, value=total + channel_sums.vector(*place))
        position.value += length
        head.value += 2


def _sum_list(
    k: Builder, options: PrunedOptions, weights: WeightLists, start: Value, stop: Value, block: View
) -> list[Value]:
    """Sum values[n, row] * block[rows[n], :] over the weights n from `start` to `stop`, for each of `height` rows."""
    lanes = k.target.lanes(options.dtype)
    size = options.height * options.vectors
    chains = [[k.variable(k.zeros(options.dtype)) for _ in range(size)] for _ in range(options.chains)]

    def add(chain: int, n: Value) -> None:
        line = block[weights.rows.load(n).astype(INT64)]
        pixels = [line.vector(j * lanes) for j in range(options.vectors)]
        for row in range(options.height):
            weight = weights.values.broadcast(n, row)
            for j, pixel in enumerate(pixels):
                total = chains[chain][row * options.vectors + j]
                total.value = k.fma(weight, pixel, total.value)

    if options.chains == 1:
        with k.loop(start, stop) as n:
            add(0, n)
        return [total.value for total in chains[0]]
    pairs_stop = stop - ((stop - start) & 1)
    with k.loop(start, pairs_stop, 2) as n:
        add(0, n)
        add(1, n + 1)
    with k.when(pairs_stop < stop):
        add(0, pairs_stop)
    return [even.value + odd.value for even, odd in zip(*chains)]


def _write_part(
    k: Builder,
    options: PrunedOptions,
    sums: View,
    out_rows: View,
    pixels: Value,
    out: Output,
    first_channel: Value,
    channels: Value,
) -> None:
    """out[out_rows[pixel], first_channel + channel] = epilogue(sums[channel, pixel])"""
    lanes = k.target.lanes(options.dtype)
    quad = QUAD_BYTES // options.dtype.itemsize
    with k.loop(0, pixels, quad) as pixel:
        rows = [out_rows.load(pixel + step) for step in range(quad)]
        with k.loop(0, channels, lanes) as channel:
            corner = sums.shifted(channel, pixel)
            vectors = _load_transposed([corner[lane] for lane in range(lanes)], 0)
            count = channels - channel if options.ragged else None
            for step, (row, vector) in enumerate(zip(rows, vectors)):
                with k.when(pixel + step < pixels):
                    out.prefetch(row + 2 * quad, first_channel + channel, lanes)
                    out.write(row, first_channel + channel, vector, count)


def _load_transposed(rows: Sequence[View], column: Index, count: Value | None = None) -> list[Value]:
    """One vector for each of a quad of columns, with a lane from each row.

    Each quad is loaded straight into its place in a vector, so the shuffles that are left stay within quads.
    """
    lanes = len(rows)
    quad = QUAD_BYTES // rows[0].dtype.itemsize
    vectors = []
    for first in range(quad):
        vectors.append(_concatenated([row.vector(column, count=count, lanes=quad) for row in rows[first::quad]]))
    # Interleaving the two halves of each square of quad x quad numbers, log2(quad) times over, transposes it.
    half = quad // 2
    low = []
    for quad_start in range(0, lanes, quad):
        for lane in range(quad_start, quad_start + half):
            low += [lane, lanes + lane]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(order, vectors[i + half]) for i in range(half) for order in (low, high)]
    return vectors


def _concatenated(parts: list[Value]) -> Value:
    while len(parts) > 1:
        parts = [left.shuffle(list(range(2 * left.lanes)), right) for left, right in zip(parts[::2], parts[1::2])]
    return parts[0]
