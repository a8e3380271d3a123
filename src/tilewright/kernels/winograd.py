"""Winograd convolution: Y = Aᵀ((G g Gᵀ) * (Bᵀ d B))A, for each patch d of the input and each kernel g.

The elementwise product, summed over channels, is one matrix product for each point of the patch. A task takes a block
of patches through three stages, so the transformed data never leaves the cache: it transforms the input, multiplies
the points, and transforms the output.

The last two axes are transformed. Taps along the depth axis count as more input channels. So do the phases of a
stride: with stride 2, the even and the odd pixels of an axis are two inputs, each met by every other tap.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product as grid_of
from math import ceil
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, INT64, UINT8, Builder, Status, Value, Variable, View
from tilewright.kernels.cook_toom import Matrix, cook_toom, noise_gain, whole_cook_toom
from tilewright.kernels.epilogue import Output, TileRow
from tilewright.kernels.gemm import Gemm, TaskShare, panels_argument, scale_back, tiles
from tilewright.kernels.int16 import scale_rows
from tilewright.kernels.linear_map import apply_both_ways
from tilewright.kernels.loops import nest, pieces, product, share, walk
from tilewright.kernels.prefetch import Lookahead, next_panel
from tilewright.kernels.sums import Sums
from tilewright.kernels.window import RowMap, Sliding, inside

# The order in which `cook_toom` gives Aᵀ, G and Bᵀ.
_OUTPUT, _WEIGHTS, _INPUT = range(3)
_OUT_ROW, _TOP, _LEFT, TABLE_COLUMNS = range(4)
"""A task notes where each patch starts in the output: its row in the matrix, and its place down and across."""


class Scheme(NamedTuple):
    """F(outputs, taps), down and across. An axis with one output and one tap is left as it is."""

    outputs: tuple[int, int]
    taps: tuple[int, int]
    is_whole: bool = False
    """Whether it transforms quantised levels into whole numbers, which int16 products then multiply exactly."""

    @property
    def patch(self) -> tuple[int, int]:
        return self.outputs[0] + self.taps[0] - 1, self.outputs[1] + self.taps[1] - 1

    @property
    def points(self) -> int:
        return self.patch[0] * self.patch[1]

    def matrices(self, which: int) -> tuple[Matrix, Matrix]:
        derive = whole_cook_toom if self.is_whole else cook_toom
        down, across = (derive(m, r)[which] for m, r in zip(self.outputs, self.taps))
        return down, across

    def growth(self) -> list[tuple[int, int]]:
        """For each point of a whole scheme, how many times as large as a level its pixel and its weight can be.

        Levels lie in a range that includes 0, so the entries of one sign cannot add to those of the other.
        """
        input_rows, weight_rows = (
            [np.array(matrix, np.int64) for matrix in self.matrices(which)] for which in (_INPUT, _WEIGHTS)
        )
        growth = []
        for pixels, weights in zip(np.kron(*input_rows), np.kron(*weight_rows)):
            growth.append((int(max(pixels[pixels > 0].sum(), -pixels[pixels < 0].sum())), int(np.abs(weights).sum())))
        return growth

    def noise_gain(self) -> float:
        """How many times a direct sum's error the worst output has, if each point has the same relative error."""
        return math.prod(map(noise_gain, self.outputs, self.taps))


class WinogradOptions(NamedTuple):
    scheme: Scheme
    input_type: np.dtype
    """Floats, or bytes with a zero point. Only a whole scheme transforms bytes as integers."""
    input_lanes: int
    ragged_input: bool
    """Whether the input channels do not fill their last vector."""


def winograd(k: Builder, gemm: Gemm, options: WinogradOptions) -> None:
    """Convolve a channels-last 3-D input. With `insists_on_finite`, a sum that is NaN or infinite stops the run.

    A whole scheme sums `part` terms at a time, which int32 holds, and adds the parts as floats.
    `spans[point]` is the first phase that a point sums over, and how many: an odd kernel's last points skip some.
    The products of `sweep` panels are transformed back together, so that whole lines of the output are written at once.
    """
    patches = k.record("patches", _Patches, options)
    weights = panels_argument(k, "weights", gemm, 5)
    spans = k.tensor("spans", INT64, 2)
    part = k.size("part")
    out = k.record("out", Output, _float_type(gemm), gemm.epilogue)
    out_rows = k.record("out_rows", RowMap, 3)
    out_channels = k.size("out_channels")
    insists_on_finite = k.size("insists_on_finite") > 0
    transformed = k.record("transformed", _Transformed, gemm)
    products = _products_argument(k, "products", gemm, options.scheme)
    table = k.scratch("table", INT64, 2).restrided((0, TABLE_COLUMNS), (TABLE_COLUMNS, 1))
    task = k.record("task", TaskShare, product(patches.grid), weights)
    sweep = k.size("sweep")

    with walk(k, task.start, task.stop, patches.grid) as ((image, layer, down, across), number):
        slot, corner = number - task.start, patches.first_output(down, across)
        table.store(slot, _OUT_ROW, value=out_rows.row((image, layer, *corner)))
        table.store(slot, _TOP, value=corner[0])
        table.store(slot, _LEFT, value=corner[1])
        _transform_input(k, patches, (image, layer), corner, task.group, transformed.destination(slot))
        transformed.finish(slot, task.group, options.scheme.points)

    width, check = weights.shape[-1], k.variable(k.zeros(_float_type(gemm)))
    with k.loop(*task.panels, sweep) as first:
        panels = k.minimum(task.panels[1] - first, sweep)
        with k.loop(panels) as panel, k.loop(options.scheme.points) as point:
            skipped, terms = (spans.load(point, column) * patches.phase_depth for column in range(2))
            factors = weights[task.group, first + panel, point]
            span = _Span(point, skipped, terms, part if options.scheme.is_whole else None)
            _multiply_point(k, gemm, transformed, span, factors, task.count, products[panel])
        first_channel = task.group * out_channels + first * width
        channels = _Channels(first_channel, k.minimum(out_channels - first * width, panels * width), gemm.ragged)
        with k.loop(task.count) as slot:
            _transform_output(k, patches, products, slot, table[slot], channels, out, out_rows, check)
    k.fail_if(insists_on_finite & ~k.all(check.value.equals(0)), Status.NOT_FINITE)


class _Patches:
    """A record: the input `x`, and how it is cut into `counts` patches, down and across.

    `phases[n]` is the first row and column of phase n. `padding_pixel` is read in place of a pixel outside `x`.
    """

    def __init__(self, k: Builder, options: WinogradOptions) -> None:
        self.x = k.tensor("x", options.input_type, 5)
        self.padding_pixel = k.tensor("padding_pixel", options.input_type, 1)
        self.window = k.record("window", Sliding, 3)
        self.counts = k.sizes("counts", 2)
        self.phases = k.tensor("phases", INT64, 2)
        self.channels = k.size("channels")

        self.scheme, self.lanes, self.is_ragged = options.scheme, options.input_lanes, options.ragged_input
        self.grid = (self.x.shape[0], self.window.out_size[0], *self.counts)
        self.phase_depth = self.window.taps[0] * self.channels
        """The terms that each phase adds to a sum."""

    def first_output(self, down: Value, across: Value) -> list[Value]:
        """A patch's top left output. Under dilation d, d neighbouring patches interleave."""
        axes = zip((down, across), self.window.dilations[1:], self.scheme.outputs)
        return [patch + patch // dilation * dilation * (outputs - 1) for patch, dilation, outputs in axes]

    def spread(self, corner: Sequence[Value], counts: tuple[int, int]) -> list[list[Value]]:
        """So many rows and columns from a corner on, a dilation apart."""
        axes = zip(corner, self.window.dilations[1:], counts)
        return [[first + step * dilation for step in range(count)] for first, dilation, count in axes]

    def input_positions(self, corner: Sequence[Value], phase: Value) -> list[list[Value]]:
        """The rows and the columns of the input that one phase of a patch reads."""
        window, positions = self.window, []
        for axis, outputs in enumerate(self.spread(corner, self.scheme.patch)):
            start = self.phases.load(phase, axis) - window.padding[1 + axis]
            positions.append([start + output * window.strides[1 + axis] for output in outputs])
        return positions


class _Transformed:
    """A record: the block's transformed patches, `values[point, patch, depth]`, in scratch.

    For int16 products each patch is first transformed into `floats`, and each of its points is then scaled by itself.
    """

    def __init__(self, k: Builder, gemm: Gemm) -> None:
        self._k, self._is_scaled = k, gemm.is_scaled
        self.values = k.scratch("values", gemm.types.pixels, 3)
        if gemm.is_scaled:
            self._floats = k.scratch("floats", FLOAT32, 2)
            self._balance = k.tensor("balance", FLOAT32, 2)
            self.steps = k.scratch("steps", FLOAT32, 2)

    def destination(self, slot: Value) -> View:
        """Where the transform writes a patch, as [point, depth]."""
        return self._floats if self._is_scaled else self._patch(slot)

    def finish(self, slot: Value, group: Value, points: int) -> None:
        if self._is_scaled:
            scale_rows(self._k, self._floats, points, self._balance[group], self._patch(slot), self.steps[slot])

    def _patch(self, slot: Value) -> View:
        (points, _, depth), (point_stride, _, _) = self.values.shape, self.values.strides
        return self.values.shifted(0, slot).restrided((points, depth), (point_stride, 1))


def _float_type(gemm: Gemm) -> np.dtype:
    """The type in which products are transformed back."""
    return gemm.dtype if gemm.types.terms == 1 else FLOAT32


def products_stride(scheme: Scheme, width: int, lanes: int) -> int:
    """The distance between two patches' products. The extra vector spreads a tile's rows over the cache's sets."""
    return scheme.points * width + lanes


def _products_argument(k: Builder, name: str, gemm: Gemm, scheme: Scheme) -> View:
    """Declare the scratch [panel, patch, point, column]. In this order, the output's transform has constant strides."""
    view, lanes = k.scratch(name, _float_type(gemm), 4), k.target.lanes(_float_type(gemm))
    width = gemm.tile.vectors * lanes
    strides = (view.strides[0], products_stride(scheme, width, lanes), width, 1)
    return view.restrided((*view.shape[:-1], width), strides)


def _transform_input(
    k: Builder, patches: _Patches, plane_index: tuple[Value, Value], corner: list[Value], group: Value, out: View
) -> None:
    """Stage 1: out[point, :] = Bᵀ d B, for every phase, depth tap and channel of the patch d at `corner`."""
    x, window, scheme, channels = patches.x, patches.window, patches.scheme, patches.channels
    (image, layer), lanes = plane_index, patches.lanes
    lead = k.target.timings.winograd_input_lead * scheme.outputs[1] * window.strides[2] * window.dilations[2]

    def read(pixel: View, c: Value, count: Value | None) -> Value:
        vector = pixel.vector(c, count=count, lanes=lanes).astype(out.dtype)
        return vector - patches.padding_pixel.load(0).astype(out.dtype) if x.dtype == UINT8 else vector

    with nest(k, (patches.phases.shape[0], window.taps[0])) as (phase, tap):
        rows, columns = patches.input_positions(corner, phase)
        depth = layer * window.strides[0] - window.padding[0] + tap * window.dilations[0]
        plane = x[image, depth].shifted(0, 0, group * channels)
        pixels = [
            [plane[i, j].where(inside((depth, i, j), x.shape[1:]), patches.padding_pixel) for j in columns]
            for i in rows
        ]
        start = phase * patches.phase_depth + tap * channels
        with k.loop(0, channels, lanes) as c:
            # A large map comes from beyond L2, in more streams than the CPU follows by itself.
            for row, column in grid_of(rows, columns[-scheme.outputs[1] :]):
                plane.prefetch(row, column + lead, c)
            count = channels - c if patches.is_ragged else None
            square = [[read(pixel, c, count) for pixel in row] for row in pixels]
            for point, value in enumerate(_flat(apply_both_ways(k, *scheme.matrices(_INPUT), square))):
                out.store(point, start + c, value=value)


class _Span(NamedTuple):
    """The part of the depth that a point sums over."""

    point: Value
    skipped: Value
    terms: Value
    part: Value | None
    """The terms that are summed at a time, or None for all."""


def _multiply_point(
    k: Builder,
    gemm: Gemm,
    transformed: _Transformed,
    span: _Span,
    panel: View,
    count: Value,
    products: View,
) -> None:
    """Stage 2: products[patch, point, :] = transformed[point, patch, :] @ panel, for `count` patches."""
    stream = next_panel(panel, pieces(count, gemm.tile.rows), gemm.types.terms)
    # A block's tiles fetch the next panel between them, so with few tiles each step has to ask for several lines.
    # Both forms of the inner loop are in one kernel, because a second kernel would repeat the transforms' code.
    step_lines = ceil(gemm.tile.vectors * k.target.vector_bytes / k.target.line_bytes)
    narrow, wide = Lookahead(k, stream), Lookahead(k, stream, step_lines)
    has_few_tiles = stream.pace > k.target.line_bytes

    def multiply(slots: list[Value], start: Value, terms: Value) -> list[list[Value]]:
        sums = Sums(k, gemm.types, gemm.tile)
        pixels = [transformed.values[span.point, slot].shifted(start) for slot in slots]
        add_products = partial(sums.add_products, pixels, panel.shifted(start), terms)
        if step_lines == 1:
            add_products(narrow)
        else:
            with k.when(has_few_tiles):
                add_products(wide)
            with k.when(~has_few_tiles):
                add_products(narrow)
        if gemm.is_scaled:
            return scale_back(sums, panel, [transformed.steps.load(slot, span.point) for slot in slots])
        return [[total.value.astype(products.dtype) for total in row] for row in sums.rows]

    def store(first: Value, totals: list[list[Value]], is_added: bool = False) -> None:
        for i, row in enumerate(totals):
            for j, total in enumerate(row):
                place = (first + i, span.point, j * total.lanes)
                products.store(*place, value=products.vector(*place) + total if is_added else total)

    with tiles(k, gemm.tile, count) as (first, slots):
        if span.part is None:
            store(first, multiply(slots, span.skipped, span.terms))
        else:
            with k.loop(0, span.terms, span.part) as done:
                totals = multiply(slots, span.skipped + done, k.minimum(span.terms - done, span.part))
                with k.when(done.equals(0)):
                    store(first, totals)
                with k.when(done > 0):
                    store(first, totals, is_added=True)


class _Channels(NamedTuple):
    """The output channels of one sweep."""

    first: Value
    total: Value
    is_ragged: bool


def _transform_output(
    k: Builder,
    patches: _Patches,
    products: View,
    slot: Value,
    place: View,
    channels: _Channels,
    out: Output,
    out_rows: RowMap,
    check: Variable,
) -> None:
    """Stage 3: write Aᵀ products A for one patch, through the epilogue. `check` turns NaN if a sum is not finite."""
    window, scheme = patches.window, patches.scheme
    width, lanes, side = products.shape[-1], k.target.lanes(products.dtype), scheme.patch[1]
    first_row = place.load(_OUT_ROW)
    rows, columns = patches.spread([place.load(_TOP), place.load(_LEFT)], scheme.outputs)
    down, across = (dilation * step for dilation, step in zip(window.dilations[1:], out_rows.steps[2:]))
    lead = k.target.timings.winograd_output_lead * scheme.outputs[1] * across
    exists = [None, *(column < window.out_size[2] for column in columns[1:])]
    with k.loop(0, channels.total, lanes) as c:
        points = [products.vector(c // width, slot, point, c % width) for point in range(scheme.points)]
        square = [points[start : start + side] for start in range(0, scheme.points, side)]
        totals = apply_both_ways(k, *scheme.matrices(_OUTPUT), square)
        # Every point reaches a corner, and zero times anything finite is zero.
        corners = totals[0][0] + totals[0][-1] + (totals[-1][0] + totals[-1][-1])
        check.value = k.fma(corners, 0.0, check.value)
        count = channels.total - c if channels.is_ragged else None
        for i, row in enumerate(rows):
            with k.when((row < window.out_size[1]) & (columns[0] < window.out_size[2])):
                pixels = [first_row + i * down + j * across for j in range(len(columns))]
                for pixel in pixels:
                    out.prefetch(pixel + lead, channels.first + c, lanes)
                line = [TileRow(pixel, [total], there) for pixel, total, there in zip(pixels, totals[i], exists)]
                out.write_tile(line, channels.first + c, count)


def winograd_weights(k: Builder, dtype: np.dtype, scheme: Scheme) -> None:
    """out[panel, point, depth tap, :] = G x[panel, depth tap, :, :, :] Gᵀ. A task takes `each` of the last axis."""
    x = k.tensor("x", dtype, 5)
    out = k.tensor("out", dtype, 4)
    each = k.size("each")

    panel, tap, piece = k.unravel(k.task, (0, x.shape[1], pieces(x.shape[4], each)))
    with k.loop(*share(k, piece, each, x.shape[4]), k.target.lanes(dtype)) as at:
        taps = [[x.vector(panel, tap, i, j, at) for j in range(scheme.taps[1])] for i in range(scheme.taps[0])]
        for point, value in enumerate(_flat(apply_both_ways(k, *scheme.matrices(_WEIGHTS), taps))):
            out.store(panel, point, tap, at, value=value)


def _flat(square: list[list[Value]]) -> list[Value]:
    return [value for row in square for value in row]
