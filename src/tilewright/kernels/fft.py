"""Convolution by overlap-save: y = F⁻¹(F(x) * conj(F(w))) for each tile x, of which the part that did not wrap is kept.

The weights are real, so two tiles go through together as the real and the imaginary part of one, and come out apart.
For the same reason the weights' spectrum at -f is the conjugate of that at f, so only half of it is stored.

The kernel has three stages: `_transform_input`, then `_multiply_channels` or `_multiply_lanes`, then `_write_output`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, RegisterTile, Status, Value, Variable, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.epilogue import Epilogue, Output
from tilewright.kernels.fft_butterflies import IMAGINARY, REAL, Complex, Transform
from tilewright.kernels.gemm import TaskShare
from tilewright.kernels.loops import dot, nest, pieces, product, share
from tilewright.kernels.prefetch import Lookahead, next_panel
from tilewright.kernels.sums import Sums
from tilewright.kernels.window import RowMap, Sliding, inside

# Both parts of the input at f and at -f, by both parts of one vector of weights. Eight sums hide the FMA's latency.
MIXING_TILE = RegisterTile(rows=4, vectors=2)


class FftOptions(NamedTuple):
    dtype: np.dtype
    rank: int
    depthwise: bool
    """Whether each lane is a group of its own, with one channel in and one out."""
    ragged: bool
    """Whether the last vector of input or of output channels is only partly used."""
    epilogue: Epilogue


def fft_weights(k: Builder, dtype: np.dtype, rank: int) -> None:
    """out[panel, pair, channel, part, :] = conj(F(x[panel, *taps, channel, :])) / points, for `each` kernels."""
    x = k.tensor("x", dtype, rank + 3)
    out = k.tensor("out", dtype, 5)
    each = k.size("each")
    transform = k.record("transform", Transform, dtype, rank)
    plane = _planes(k, "plane", dtype)[0]

    scale, channels = 1 / transform.points.astype(dtype), x.shape[-2]
    with k.loop(*share(k, k.task, each, x.shape[0] * channels)) as kernel:
        panel, channel = k.unravel(kernel, (0, channels))
        with k.loop(transform.points) as point:
            Complex(k.zeros(dtype), k.zeros(dtype)).store(plane, point)
        with nest(k, x.shape[1:-2]) as tap:
            plane.store(_point(tap, transform.lengths), REAL, 0, value=x.vector(panel, *tap, channel, 0) * scale)
        transform.forward(plane)
        with k.loop(out.shape[1]) as pair:
            Complex.load(plane, transform.mirrors.load(pair, 0)).conjugate().store(out[panel, pair], channel)


class Tiles:
    """A record: where the tiles lie. They are numbered in pairs, and no pair spans two images.

    On each axis there are `grid` tiles. A tile reads inputs that are one dilation apart. Every `skips`th of its results
    is an output, up to `outputs` of them, and those lie `phases` apart: so many neighbouring tiles interleave.
    """

    def __init__(self, k: Builder, rank: int) -> None:
        self.k = k
        self.window = k.record("window", Sliding, rank)
        self.grid = k.sizes("grid", rank)
        self.outputs = k.sizes("outputs", rank)
        self.phases = k.sizes("phases", rank)
        self.skips = k.sizes("skips", rank)

        self.pairs = pieces(product(self.grid), 2)
        self.spacing = self.outputs[-1] * self.phases[-1]
        """How many outputs further on the next tile lies. Its pixels are prefetched."""

    @contextmanager
    def of(self, pair: Value) -> Iterator[tuple[Value, Value, list[Value], Value]]:
        """Each part of a pair, with its image, its first output, and whether it exists: an odd tile has no partner."""
        k = self.k
        with k.loop(2) as part:
            number = pair % self.pairs * 2 + part
            axes = zip(k.unravel(number, self.grid), self.outputs, self.phases)
            first = [at // phases * outputs * phases + at % phases for at, outputs, phases in axes]
            yield part, pair // self.pairs, first, number < product(self.grid)


class _Channels(NamedTuple):
    """One vector of channels. `used_lanes` is None if it is whole."""

    first: Value
    used_lanes: Value | None


def fft(k: Builder, options: FftOptions) -> None:
    """Convolve the channels-last `x`. A task's rows are pairs of tiles. A non-finite sum stops the run."""
    dtype, rank, lanes = options.dtype, options.rank, k.target.lanes(options.dtype)
    x = k.tensor("x", dtype, rank + 2)
    padding_pixel = k.tensor("padding_pixel", dtype, 1)
    weights = k.tensor("weights", dtype, 5)
    out = k.record("out", Output, dtype, options.epilogue)
    out_rows = k.record("out_rows", RowMap, rank)
    transform = k.record("transform", Transform, dtype, rank)
    tiles = k.record("tiles", Tiles, rank)
    channels = k.size("channels")
    out_channels = k.size("out_channels")
    insists_on_finite = k.size("insists_on_finite") > 0
    spectra = _planes(k, "spectra", dtype)
    products = _planes(k, "products", dtype)
    task = k.record("task", TaskShare, x.shape[0] * tiles.pairs, weights)

    weights = weights.restrided((*weights.shape[:-1], 2 * lanes), (*weights.strides[:-2], 2 * lanes, 1))
    finite_check = k.variable(k.zeros(dtype))

    def vector_of(total: Value, number: Value) -> _Channels:
        return _Channels(task.group * total + number * lanes, total - number * lanes if options.ragged else None)

    def read(pair: Value, vector: Value, plane: View) -> None:
        _transform_input(k, transform, tiles, pair, x, padding_pixel, vector_of(channels, vector), plane)

    def write(pair: Value, panel: Value, plane: View) -> None:
        _write_output(k, transform, tiles, pair, plane, out, out_rows, vector_of(out_channels, panel), finite_check)

    if options.depthwise:
        with k.loop(*task.panels) as panel, k.loop(task.start, task.stop) as pair:
            read(pair, panel, products[0])
            _multiply_lanes(k, transform.mirrors, products[0], weights[0, panel])
            write(pair, panel, products[0])
    else:
        vectors = pieces(channels, lanes)
        with nest(k, (task.count, vectors)) as (number, vector):
            read(task.start + number, vector, spectra[number * vectors + vector])
        with k.loop(*task.panels) as panel:
            _multiply_channels(k, transform.mirrors, spectra, weights[task.group, panel], products, task.count)
            with k.loop(task.count) as number:
                write(task.start + number, panel, products[number])
    k.fail_if(insists_on_finite & ~k.all(finite_check.value.equals(0)), Status.NOT_FINITE)


def _transform_input(
    k: Builder,
    transform: Transform,
    tiles: Tiles,
    pair: Value,
    x: View,
    padding_pixel: View,
    channels: _Channels,
    plane: View,
) -> None:
    """plane = F(one vector of channels of a pair of tiles)"""
    window = tiles.window
    with tiles.of(pair) as (part, image, first, exists):
        corner = window.corner(first)
        with nest(k, transform.lengths) as point:
            position = [start + step for start, step in zip(corner, window.reach(point))]
            line = x[(image, *position)].shifted(channels.first)
            line.prefetch(tiles.spacing * window.strides[-1] * x.strides[-2])
            line = line.where(exists & inside(position, x.shape[1:]), padding_pixel)
            plane.store(_point(point, transform.lengths), part, 0, value=line.vector(0, count=channels.used_lanes))
    transform.forward(plane)


def _write_output(
    k: Builder,
    transform: Transform,
    tiles: Tiles,
    pair: Value,
    plane: View,
    out: Output,
    out_rows: RowMap,
    channels: _Channels,
    finite_check: Variable,
) -> None:
    """Transform one vector of a pair's sums back, and pass the outputs among them through the epilogue."""
    transform.inverse(plane)
    with tiles.of(pair) as (part, image, first, exists), k.when(exists):
        axes = zip(tiles.window.out_size, first, tiles.phases, tiles.outputs)
        counts = [k.minimum(pieces(size - at, phases), most) for size, at, phases, most in axes]
        with nest(k, counts) as steps:
            point = _point([step * skip for step, skip in zip(steps, tiles.skips)], transform.lengths)
            total = plane.vector(point, part, 0)
            # Zero times anything finite is zero, so this stays zero until a sum is NaN or infinite.
            finite_check.value = k.fma(total, 0.0, finite_check.value)
            position = [at + step * phases for at, step, phases in zip(first, steps, tiles.phases)]
            row = out_rows.row((image, *position))
            out.prefetch(row + tiles.spacing, channels.first, total.lanes)
            out.write(row, channels.first, total, channels.used_lanes)


def _multiply_channels(k: Builder, mirrors: View, spectra: View, weights: View, products: View, count: Value) -> None:
    """products[n, f] = sum over channels c of spectra[n, c, f] * weights[f, c], for `count` pairs of tiles."""
    channels, lanes = weights.shape[1], k.target.lanes(weights.dtype)
    vectors = pieces(channels, lanes)
    with k.loop(weights.shape[0]) as pair:
        points = [mirrors.load(pair, side) for side in range(2)]
        with k.loop(count) as number:
            sums = Sums(k, OperandTypes.plain(weights.dtype), MIXING_TILE)
            ahead = Lookahead(k, next_panel(weights[pair], k.index(1)))
            with k.loop(vectors) as vector:
                plane, depth = spectra[number * vectors + vector], k.minimum(channels - vector * lanes, lanes)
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


def _planes(k: Builder, name: str, dtype: np.dtype) -> View:
    """Declare scratch tiles, and give them as [tile, point, part, lane]."""
    view, lanes = k.scratch(name, dtype, 2), k.target.lanes(dtype)
    return view.restrided((view.shape[0], 0, 2, lanes), (view.strides[0], 2 * lanes, lanes, 1))


def _point(position: Sequence[Index], lengths: Sequence[Index]) -> Index:
    return dot(position, [product(lengths[axis + 1 :]) for axis in range(len(lengths))])
