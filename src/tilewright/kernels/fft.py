"""Convolution by overlap-save: y = F⁻¹(F(x) * conj(F(w))) for each tile x, of which the part that did not wrap is kept.

The weights are real, so two tiles go through together as the real and the imaginary part of one, and come out apart.
For the same reason the weights' spectrum at -f is the conjugate of that at f, so only half of it is stored.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, RegisterTile, Status, Value, View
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


class Spectral(NamedTuple):
    """The options of the kernel `fft`."""

    dtype: np.dtype
    rank: int
    depthwise: bool
    """Whether each lane is a group of its own, with one channel in and one out."""
    ragged: bool
    """Whether the last vector of input or of output channels is only partly used."""
    epilogue: Epilogue


def fft_weights(k: Builder, dtype: np.dtype, rank: int) -> None:
    """out[panel, pair, channel, part, :] = conj(F(x[panel, *taps, channel, :])) / points, for `each` kernels."""
    x, out, each = k.tensor("x", dtype, rank + 3), k.tensor("out", dtype, 5), k.size("each")
    transform, plane = Transform(k, dtype, rank), _planes(k, "plane", dtype)[0]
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


class _Tiles:
    """Where the tiles lie. They are numbered in pairs, and no pair spans two images.

    On each axis, a tile reads inputs that are one dilation apart. Every `skips`th of its results is an output, up to
    `outputs` of them, and those lie `phases` apart: so many neighbouring tiles interleave.
    """

    def __init__(self, k: Builder, rank: int) -> None:
        self.k, self.window = k, k.record("window", Sliding, rank)
        self.grid, self.outputs = k.sizes("grid", rank), k.sizes("outputs", rank)
        self.phases, self.skips = k.sizes("phases", rank), k.sizes("skips", rank)
        self.pairs = pieces(product(self.grid), 2)

    @contextmanager
    def of(self, pair: Value) -> Iterator[tuple[Value, Value, list[Value], Value]]:
        """Each part of a pair, with its image, its first output, and whether it exists: an odd tile has no partner."""
        k = self.k
        with k.loop(2) as part:
            number = pair % self.pairs * 2 + part
            axes = zip(k.unravel(number, self.grid), self.outputs, self.phases)
            first = [at // phases * outputs * phases + at % phases for at, outputs, phases in axes]
            yield part, pair // self.pairs, first, number < product(self.grid)


def fft(k: Builder, options: Spectral) -> None:
    """Convolve the channels-last `x`. A task takes `block` pairs of tiles. A non-finite sum stops the run."""
    dtype, rank, lanes = options.dtype, options.rank, k.target.lanes(options.dtype)
    x, zeros, weights = k.tensor("x", dtype, rank + 2), k.tensor("zeros", dtype, 1), k.tensor("weights", dtype, 5)
    weights = weights.restrided((*weights.shape[:-1], 2 * lanes), (*weights.strides[:-2], 2 * lanes, 1))
    out, out_rows = k.record("out", Output, dtype, options.epilogue), k.record("out_rows", RowMap, rank)
    transform, tiles = Transform(k, dtype, rank), _Tiles(k, rank)
    channels, out_channels = k.size("channels"), k.size("out_channels")
    insists_on_finite = k.size("insists_on_finite") > 0
    spectra, products = _planes(k, "spectra", dtype), _planes(k, "products", dtype)
    split, window = k.record("task", TaskShare, x.shape[0] * tiles.pairs, weights), tiles.window
    check = k.variable(k.zeros(dtype))
    # The pixels that lie this many outputs further on, in the next tile, are fetched meanwhile.
    lead = tiles.outputs[-1] * tiles.phases[-1]

    def read(pair: Value, vector: Value, plane: View) -> None:
        """Transform one vector of channels of a pair of tiles."""
        count = channels - vector * lanes if options.ragged else None
        with tiles.of(pair) as (part, image, first, exists):
            corner = window.corner(first)
            with nest(k, transform.lengths) as point:
                position = [start + step for start, step in zip(corner, window.reach(point))]
                line = x[(image, *position)].shifted(split.group * channels + vector * lanes)
                line.prefetch(lead * window.strides[-1] * x.strides[-2])
                line = line.where(exists & inside(position, x.shape[1:]), zeros)
                plane.store(_point(point, transform.lengths), part, 0, value=line.vector(0, count=count))
        transform.forward(plane)

    def write(pair: Value, vector: Value, plane: View) -> None:
        """Transform one vector of sums back, and finish the outputs among them."""
        transform.inverse(plane)
        count = out_channels - vector * lanes if options.ragged else None
        with tiles.of(pair) as (part, image, first, exists), k.when(exists):
            axes = zip(window.out_size, first, tiles.phases, tiles.outputs)
            with nest(k, [k.minimum(pieces(size - at, phases), most) for size, at, phases, most in axes]) as steps:
                point = _point([step * skip for step, skip in zip(steps, tiles.skips)], transform.lengths)
                total = plane.vector(point, part, 0)
                # Zero times anything finite is zero, so `check` stays zero until a sum is NaN or infinite.
                check.value = k.fma(total, 0.0, check.value)
                position = [at + step * phases for at, step, phases in zip(first, steps, tiles.phases)]
                row, channel = out_rows.row((image, *position)), split.group * out_channels + vector * lanes
                out.prefetch(row + lead, channel, lanes)
                out.write(row, channel, total, count)

    if options.depthwise:
        with k.loop(*split.panels) as panel, k.loop(split.start, split.stop) as pair:
            read(pair, panel, products[0])
            _scale(k, transform.mirrors, products[0], weights[0, panel])
            write(pair, panel, products[0])
    else:
        vectors = pieces(channels, lanes)
        with nest(k, (split.count, vectors)) as (number, vector):
            read(split.start + number, vector, spectra[number * vectors + vector])
        with k.loop(*split.panels) as panel:
            _mix(k, transform.mirrors, spectra, weights[split.group, panel], products, split.count)
            with k.loop(split.count) as number:
                write(split.start + number, panel, products[number])
    k.fail_if(insists_on_finite & ~k.all(check.value.equals(0)), Status.NOT_FINITE)


def _mix(k: Builder, mirrors: View, spectra: View, weights: View, products: View, count: Value) -> None:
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


def _scale(k: Builder, mirrors: View, plane: View, weights: View) -> None:
    """plane[f] *= weights[f], lane by lane."""
    with k.loop(weights.shape[0]) as pair:
        weight = Complex(weights.vector(pair, 0, 0), weights.vector(pair, 0, k.target.lanes(weights.dtype)))
        points = [mirrors.load(pair, side) for side in range(2)]
        # Both are loaded before either is stored, because f and -f can be the same point.
        ahead, behind = (Complex.load(plane, point) for point in points)
        ahead.times(weight).store(plane, points[0])
        behind.times(weight.conjugate()).store(plane, points[1])


def _planes(k: Builder, name: str, dtype: np.dtype) -> View:
    """Declare scratch tiles, and give them as [tile, point, part, lane]."""
    view, lanes = k.scratch(name, dtype, 2), k.target.lanes(dtype)
    return view.restrided((view.shape[0], 0, 2, lanes), (view.strides[0], 2 * lanes, lanes, 1))


def _point(position: Sequence[Index], lengths: Sequence[Index]) -> Index:
    return dot(position, [product(lengths[axis + 1 :]) for axis in range(len(lengths))])
