"""Convolution by overlap-save: y = F⁻¹(F(x) * conj(F(w))) for each tile x, of which the part that did not wrap is kept.

The weights are real, so two tiles go through together as the real and the imaginary part of one, and come out apart.
For the same reason the weights' spectrum at -f is the conjugate of that at f, so only half of it is stored.

The kernel reads and transforms the input, multiplies it by `_multiply_channels` or `_multiply_lanes`, transforms the
products back, has `TileCheck` repair them, and writes them.
"""

from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.convolution.fft_butterflies import IMAGINARY, REAL, Complex, Transform, as_tiles
from tilewright.kernels.convolution.fft_check import Panel, TileCheck
from tilewright.kernels.convolution.fft_tiles import Channels, Tile, Tiles
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import flat_index, nest, pieces, share
from tilewright.kernels.products.gemm import TaskShare
from tilewright.kernels.products.prefetch import Lookahead, next_panel
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import RowMap

# Both parts of the input at f and at -f, by both parts of one vector of weights. Eight sums hide the FMA's latency.
MIXING_TILE = RegisterTile(rows=4, vectors=2)


class FftOptions(NamedTuple):
    dtype: np.dtype
    rank: int
    depthwise: bool
    """Whether each lane is a group of its own, with one channel in and one out."""
    lanewise: bool
    """Whether the layer is depthwise with several groups. One group is checked faster as a layer of one channel."""
    ragged: bool
    """Whether the last vector of input or of output channels is only partly used."""
    epilogue: EpilogueOptions


def fft_weights(k: Builder, dtype: np.dtype, rank: int) -> None:
    """out[panel, pair, channel, part, :] = conj(F(x[panel, *taps, channel, :])) / points, for `each` kernels."""
    x = k.tensor("x", dtype, rank + 3)
    out = k.tensor("out", dtype, 5)
    each = k.size("each")
    transform = k.record("transform", Transform, dtype, rank)
    mirrors = k.tensor("mirrors", INT64, 2)
    plane = as_tiles(k.scratch("plane", dtype, 2))[0]

    scale = 1 / transform.points.astype(dtype)
    channels = x.shape[-2]
    with k.loop(*share(k, k.task, each, x.shape[0] * channels)) as kernel:
        panel, channel = k.unravel(kernel, (0, channels))
        with k.loop(transform.points) as point:
            Complex(k.zeros(dtype), k.zeros(dtype)).store(plane, point)
        with nest(k, x.shape[1:-2]) as tap:
            plane.store(flat_index(tap, transform.lengths), REAL, 0, value=x.vector(panel, *tap, channel, 0) * scale)
        transform.forward(plane)
        with k.loop(out.shape[1]) as pair:
            Complex.load(plane, mirrors.load(pair, 0)).conjugate().store(out[panel, pair], channel)


def fft(k: Builder, options: FftOptions) -> None:
    """Convolve the channels-last `x`. A task's rows are pairs of tiles."""
    dtype = options.dtype
    rank = options.rank
    lanes = k.target.lanes(options.dtype)
    x = k.tensor("x", dtype, rank + 2)
    padding_pixel = k.tensor("padding_pixel", dtype, 1)
    weights = k.tensor("weights", dtype, 5)
    out = k.record("out", Output, dtype, options.epilogue)
    out_rows = k.record("out_rows", RowMap, rank)
    transform = k.record("transform", Transform, dtype, rank)
    mirrors = k.tensor("mirrors", INT64, 2)
    tiles = k.record("tiles", Tiles, x, padding_pixel, transform.lengths)
    channels = k.size("channels")
    out_channels = k.size("out_channels")
    check = k.record("check", TileCheck, dtype, rank, options.lanewise, tiles)
    spectra = as_tiles(k.scratch("spectra", dtype, 2))
    products = as_tiles(k.scratch("products", dtype, 2))
    task = k.record("task", TaskShare, x.shape[0] * tiles.pairs, weights)

    weights = weights.restrided((*weights.shape[:-1], 2 * lanes), (*weights.strides[:-2], 2 * lanes, 1))

    def vector_of(total: Value, number: Value) -> Channels:
        return Channels(task.group * total + number * lanes, total - number * lanes if options.ragged else None)

    def read(slot: Value, pair: Value, vector: Value, plane: View) -> None:
        check.add_input(slot, task.group, vector, _read_input(k, tiles, pair, vector_of(channels, vector), plane))
        transform.forward(plane)

    def write(slot: Value, pair: Value, number: Value, plane: View) -> None:
        transform.inverse(plane)
        panel = Panel(task.group, number, vector_of(out_channels, number))
        least_terms = check.least_terms(slot, plane)
        with tiles.of(pair) as tile, k.when(tile.exists):
            results = plane.shifted(0, tile.part).restrided((0, lanes), (plane.strides[0], 1))
            check.repair(tile, results, panel, least_terms)
            _write_output(tiles, tile, results, out, out_rows, panel.channels)

    if options.depthwise:
        with k.loop(*task.panels) as panel, k.loop(task.start, task.stop) as pair:
            read(k.index(0), pair, panel, products[0])
            _multiply_lanes(k, mirrors, products[0], weights[0, panel])
            write(k.index(0), pair, panel, products[0])
    else:
        vectors = pieces(channels, lanes)
        with nest(k, (task.count, vectors)) as (slot, vector):
            read(slot, task.start + slot, vector, spectra[slot * vectors + vector])
        with k.loop(*task.panels) as panel:
            _multiply_channels(k, mirrors, spectra, weights[task.group, panel], products, task.count)
            with k.loop(task.count) as slot:
                write(slot, task.start + slot, panel, products[slot])
    check.margin.finish()


def _read_input(k: Builder, tiles: Tiles, pair: Value, channels: Channels, plane: View) -> Value:
    """Copy one vector of channels of a pair of tiles into `plane`, and give the sums of their squares."""
    squares = k.variable(k.zeros(plane.dtype))
    with tiles.of(pair) as tile, tiles.inputs_of(tile) as (point, line_from):
        pixels = line_from(channels.first).vector(0, count=channels.used_lanes)
        plane.store(point, tile.part, 0, value=pixels)
        squares.value = k.fma(pixels, pixels, squares.value)
    return squares.value


def _write_output(tiles: Tiles, tile: Tile, results: View, out: Output, out_rows: RowMap, channels: Channels) -> None:
    """Pass the outputs among one tile's `results[point, lane]` through the epilogue."""
    with tiles.outputs_of(tile) as (point, pixel):
        total = results.vector(point, 0)
        row = out_rows.row(pixel)
        out.prefetch(row + tiles.spacing, channels.first, total.lanes)
        out.write(row, channels.first, total, channels.used_lanes)


def _multiply_channels(k: Builder, mirrors: View, spectra: View, weights: View, products: View, count: Value) -> None:
    """products[n, f] = sum over channels c of spectra[n, c, f] * weights[f, c], for `count` pairs of tiles."""
    channels = weights.shape[1]
    lanes = k.target.lanes(weights.dtype)
    vectors = pieces(channels, lanes)
    with k.loop(weights.shape[0]) as pair:
        points = [mirrors.load(pair, side) for side in range(2)]
        with k.loop(count) as number:
            sums = Sums(k, OperandTypes.plain(weights.dtype), MIXING_TILE)
            ahead = Lookahead(k, next_panel(weights[pair], k.index(1)))
            with k.loop(vectors) as vector:
                plane = spectra[number * vectors + vector]
                depth = k.minimum(channels - vector * lanes, lanes)
                rows = [plane[point, part] for point in points for part in (REAL, IMAGINARY)]
                sums.add_products(rows, weights[pair].shifted(vector * lanes), depth, ahead)
            # The input a + bi meets c + di at f, and c - di at -f.
            (ac, ad), (bc, bd) = ((total.value for total in row) for row in sums.rows[:2])
            Complex(ac - bd, bc + ad).store(products[number], points[0])
            (ac, ad), (bc, bd) = ((total.value for total in row) for row in sums.rows[2:])
            Complex(ac + bd, bc - ad).store(products[number], points[1])


def _multiply_lanes(k: Builder, mirrors: View, plane: View, weights: View) -> None:
    """plane[f] *= weights[f], lane by lane."""
    with k.loop(weights.shape[0]) as pair:
        weight = Complex(weights.vector(pair, 0, 0), weights.vector(pair, 0, k.target.lanes(weights.dtype)))
        points = [mirrors.load(pair, side) for side in range(2)]
        # Both are loaded before either is stored, because f and -f can be the same point.
        positive, negative = (Complex.load(plane, point) for point in points)
        positive.times(weight).store(plane, points[0])
        negative.times(weight.conjugate()).store(plane, points[1])
