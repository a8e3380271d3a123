"""Winograd convolution: Y = Aᵀ((G g Gᵀ) * (Bᵀ d B))A, for each patch d of the input and each kernel g.

The elementwise product, summed over channels, is one matrix product for each point of the patch. A task takes a block
of patches through three stages, so the transformed data never leaves the cache: it transforms the input, multiplies
the points, and transforms the output.

The last two axes are transformed. Taps along the depth axis count as more input channels. So do the phases of a
stride: with stride 2, the even and the odd pixels of an axis are two inputs, each met by every other tap.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from itertools import chain
from operator import or_
from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, UINT8, Builder, Effort, Index, Status, Value, Variable, View
from tilewright.kernels.convolution.linear_map import apply_both_ways
from tilewright.kernels.convolution.winograd_check import Patch, PatchCheck, PatchSize, Verdict
from tilewright.kernels.convolution.winograd_products import Sweep, points_record, spare_points
from tilewright.kernels.convolution.winograd_scheme import INPUT, OUTPUT, WEIGHTS, Scheme
from tilewright.kernels.elementwise.epilogue import Output, TileRow
from tilewright.kernels.loops import nest, pieces, product, share, walk
from tilewright.kernels.products.gemm import Gemm, TaskShare
from tilewright.kernels.window import RowMap, Sliding, inside

_OUT_ROW, _IMAGE, _LAYER, _TOP, _LEFT, _REPLACED, _IS_REDONE, _NEEDED, _SPARE, TABLE_COLUMNS = range(10)
"""A task notes each patch's first row in the output's matrix, its `Patch`, its `Verdict` and its `spare_points`."""
# So many vectors keep the core busy in an activation, and as levels they fill one vector of bytes.
_VECTORS_IN_A_TURN = 4


class WinogradOptions(NamedTuple):
    scheme: Scheme
    input_type: np.dtype
    """Floats, or bytes with a zero point. Only an integer scheme transforms bytes as integers."""
    input_lanes: int
    ragged_input: bool
    """Whether the input channels do not fill their last vector."""
    on_the_fly: bool = False
    """Whether the weights are transformed across only as they are multiplied."""
    checks_accuracy: bool = False
    """Whether the pixels and their products are floats. A rounded or quantised layer has a coarser error anyway."""
    narrow_input: bool = False
    """Whether the input channels do not even fill one vector, as in a network's first layer."""
    in_blocks: bool = False
    """Whether each task transforms the plain weights, a few channels at a time."""
    skips_points: bool = False
    """Whether an integer scheme leaves out the products that reach only outputs beyond the map's edge."""


def winograd(k: Builder, gemm: Gemm, options: WinogradOptions) -> None:
    """Convolve a channels-last 3-D input.

    Float products check their accuracy. In others, with `insists_on_finite`, a sum that is not finite stops the run.
    The products of `sweep` panels are transformed back together, so that whole lines of the output are written at once.
    """
    patches = k.record("patches", _Patches, options)
    points = k.record("points", points_record, gemm, options.scheme, options.on_the_fly, options.in_blocks)
    out = k.record("out", Output, gemm.result_type, gemm.epilogue)
    out_rows = k.record("out_rows", RowMap, 3)
    out_channels = k.size("out_channels")
    insists_on_finite = k.size("insists_on_finite") > 0
    products = _products_argument(k, "products", gemm, options.scheme)
    table = k.scratch("table", INT64, 2).restrided((0, TABLE_COLUMNS), (TABLE_COLUMNS, 1))
    task = k.record("task", TaskShare, product(patches.grid), points.weights)
    sweep = k.size("sweep")
    check = None
    if options.checks_accuracy:
        check = k.record("check", PatchCheck, gemm.dtype, options.scheme, gemm.tile.vectors, patches.window)

    # Each stage is a subroutine, so kernels that differ only in their tile or their epilogue share most of their code.
    # LLVM's loop passes gain nothing in the input's transform, and 1% in the output's.
    k.effort = Effort.LEAST
    redone_patches = k.variable(0)
    with (
        k.subroutine(Effort.LIGHT),
        walk(k, task.start, task.stop, patches.grid) as ((image, layer, down, across), number),
    ):
        slot = number - task.start
        corner = patches.first_output(down, across)
        table.store(slot, _OUT_ROW, value=out_rows.row((image, layer, *corner)))
        for column, value in zip((_IMAGE, _LAYER, _TOP, _LEFT), (image, layer, *corner)):
            table.store(slot, column, value=value)
        if options.skips_points:
            table.store(slot, _SPARE, value=patches.spare_points(corner))
        patch = Patch(task.group, image, layer, *corner)
        size = check.start(task.group) if check else None
        _transform_input(k, patches, patch, points.destination(slot), size)
        points.finish(slot, task.group)
        if check and size:
            depth = patches.phases.shape[0] * patches.phase_depth
            verdict = check.judge(size, patch, points.destination(slot), depth)
            for column, value in zip((_REPLACED, _IS_REDONE, _NEEDED), verdict):
                table.store(slot, column, value=value)
            redone_patches.value += verdict.is_redone

    width = products.shape[-1]
    zero_if_finite = k.variable(k.zeros(gemm.result_type))
    with k.loop(*task.panels, sweep) as first:
        panels = k.minimum(task.panels[1] - first, sweep)
        with k.when(redone_patches.value < task.count), k.subroutine():
            spare = (lambda slot: table.load(slot, _SPARE)) if options.skips_points else None
            points.multiply(Sweep(task.group, first, panels, task.count, patches.phase_depth, spare), products)
        total = k.minimum(out_channels - first * width, panels * width)
        channels = _Channels(task.group, first * width, task.group * out_channels + first * width, total, gemm.ragged)
        with k.subroutine(), k.loop(task.count) as slot:
            _transform_output(k, patches, products, slot, table[slot], channels, out, out_rows, check or zero_if_finite)
    if check:
        check.margin.finish()
    else:
        k.fail_if(insists_on_finite & ~k.all(zero_if_finite.value.equals(0)), Status.NEEDS_DIRECT_SUMS)


class _Patches:
    """A record: the input `x`, and how it is cut into `counts` patches, down and across.

    `phases[n]` is the first row and column of phase n. `padding_pixel` is read in place of a pixel outside `x`.
    If points are skipped, the first patches start `overhang` outputs before the map.
    """

    def __init__(self, k: Builder, options: WinogradOptions) -> None:
        self.x = k.tensor("x", options.input_type, 5)
        self.padding_pixel = k.tensor("padding_pixel", options.input_type, 1)
        self.window = k.record("window", Sliding, 3)
        self.counts = k.sizes("counts", 2)
        self.phases = k.tensor("phases", INT64, 2)
        self.channels = k.size("channels")
        self.overhang = k.sizes("overhang", 2) if options.skips_points else None

        self.scheme = options.scheme
        self.lanes = options.input_lanes
        self.is_ragged = options.ragged_input
        self.is_narrow = options.narrow_input
        self.grid = (self.x.shape[0], self.window.out_size[0], *self.counts)
        self.phase_depth = self.window.taps[0] * self.channels
        """The terms that each phase adds to a sum."""

    def first_output(self, down: Value, across: Value) -> list[Value]:
        """A patch's top left output. Under dilation d, d neighbouring patches interleave."""
        axes = zip((down, across), self.window.dilations[1:], self.scheme.outputs)
        corner = [patch + patch // dilation * dilation * (outputs - 1) for patch, dilation, outputs in axes]
        return [first - before for first, before in zip(corner, self.overhang)] if self.overhang else corner

    def exists(self, axis: int, output: Value) -> Value:
        """Whether an output's row, for axis 0, or its column lies on the map."""
        return output.within(self.window.out_size[1 + axis])

    def spare_points(self, corner: Sequence[Value]) -> Value:
        """The `spare_points` of the patch whose top left output is `corner`."""
        outputs = enumerate(self.spread(corner, self.scheme.outputs))
        return spare_points([(~self.exists(axis, line[0]), ~self.exists(axis, line[-1])) for axis, line in outputs])

    def spread(self, corner: Sequence[Value], counts: tuple[int, int]) -> list[list[Value]]:
        """So many rows and columns from a corner on, a dilation apart."""
        axes = zip(corner, self.window.dilations[1:], counts)
        return [[first + step * dilation for step in range(count)] for first, dilation, count in axes]

    def input_positions(self, corner: Sequence[Value], phase: Value) -> list[list[Value]]:
        """The rows and the columns of the input that one phase of a patch reads."""
        window = self.window
        positions = []
        for axis, outputs in enumerate(self.spread(corner, self.scheme.patch)):
            start = self.phases.load(phase, axis) - window.padding[1 + axis]
            positions.append([start + output * window.strides[1 + axis] for output in outputs])
        return positions


def products_stride(scheme: Scheme, width: int, lanes: int) -> int:
    """The distance between two patches' products. The extra vector spreads a tile's rows over the cache's sets."""
    return scheme.points * width + lanes


def _products_argument(k: Builder, name: str, gemm: Gemm, scheme: Scheme) -> View:
    """Declare the scratch [panel, patch, point, column]. In this order, the output's transform has constant strides."""
    view = k.scratch(name, gemm.result_type, 4)
    lanes = k.target.lanes(gemm.result_type)
    width = gemm.tile.vectors * lanes
    strides = (view.strides[0], products_stride(scheme, width, lanes), width, 1)
    return view.restrided((*view.shape[:-1], width), strides)


def _transform_input(k: Builder, patches: _Patches, patch: Patch, out: View, size: PatchSize | None) -> None:
    """Stage 1: out[:, :, c] = Bᵀ d B, for every phase, depth tap and channel of the patch d."""
    x = patches.x
    window = patches.window
    scheme = patches.scheme
    channels = patches.channels
    group, image, layer, *corner = patch
    lanes = patches.lanes
    steps = [stride * dilation for stride, dilation in zip(window.strides[1:], window.dilations[1:])]
    lead = steps[1] * (k.target.winograd_input_lead * scheme.outputs[1] + scheme.taps[1] - 1)

    def read(pixel: View, count: Value | None) -> Value:
        if patches.is_narrow:
            vector = pixel.partial_vector(0, count=channels, lanes=lanes).astype(out.dtype)
        else:
            vector = pixel.vector(0, count=count, lanes=lanes).astype(out.dtype)
        # In integers nothing is lost by taking the zero point off afterwards, and then only one point has any of it.
        return vector - zero_point() if x.dtype == UINT8 and not scheme.is_integer else vector

    def zero_point() -> Value:
        return patches.padding_pixel.load(0).astype(out.dtype)

    def transform(pixels_at: Callable[[Value], list[list[View]]], corner_pixel: View, start: Value) -> None:
        with nullcontext(k.index(0)) if patches.is_narrow else k.loop(0, channels, lanes) as c:
            # A large map comes from beyond L2, in more streams than the CPU follows by itself.
            ahead = corner_pixel.shifted(0, lead, c).in_register()
            for pixel in chain.from_iterable(_grid(ahead, steps, (scheme.patch[0], scheme.outputs[1]))):
                pixel.prefetch(0)
            count = channels - c if patches.is_ragged else None
            square = [[read(pixel, count) for pixel in row] for row in pixels_at(c)]
            if size:
                size.add(square, c, count, has_every_tap)
            # LLVM would otherwise keep an address for each point, and update them all in each of the outer loops.
            points = out.shifted(0, 0, start + c).in_register()
            down, across = scheme.matrices(INPUT)
            for i, values in enumerate(apply_both_ways(k, down, across, square)):
                for j, value in enumerate(values):
                    if scheme.is_integer and (gain := int(sum(down[i]) * sum(across[j]))):
                        value -= zero_point() * gain
                    points.store(i, j, 0, value=value)

    def pixel_or_padding(row: Value, column: Value) -> View:
        return plane[row, column].where(inside((depth, row, column), x.shape[1:]), patches.padding_pixel)

    with nest(k, (patches.phases.shape[0], window.taps[0])) as (phase, tap):
        rows, columns = patches.input_positions(corner, phase)
        has_every_tap = (patches.phases.load(phase, 0) + patches.phases.load(phase, 1)).equals(0)
        depth = layer * window.strides[0] - window.padding[0] + tap * window.dilations[0]
        plane = x[image, depth].shifted(0, 0, group * channels)
        first = plane.shifted(rows[0], columns[0])
        start = phase * patches.phase_depth + tap * channels
        is_interior = inside((depth, rows[0], columns[0]), x.shape[1:]) & inside((rows[-1], columns[-1]), x.shape[2:])
        if patches.is_narrow:
            # A patch on the border is copied with its padding. Then one transform serves both kinds: half the code.
            padded = k.local(x.dtype, *scheme.patch, lanes)
            with k.when(~is_interior), nest(k, scheme.patch) as (i, j):
                pixel = pixel_or_padding(rows[0] + i * steps[0], columns[0] + j * steps[1])
                padded.store(i, j, 0, value=pixel.partial_vector(0, count=channels, lanes=lanes))
            axes = zip(steps, first.strides, padded.strides)
            strides = [k.select(is_interior, step * stride, packed) for step, stride, packed in axes]
            source = first.where(is_interior, padded).restrided(padded.shape, (*strides, 1))
            transform(lambda _: _grid(source.in_register(), (1, 1), scheme.patch), first, start)
        else:
            with k.when(is_interior):
                transform(lambda c: _grid(first.shifted(0, 0, c).in_register(), steps, scheme.patch), first, start)
            with k.when(~is_interior):
                pixels = [[pixel_or_padding(row, column) for column in columns] for row in rows]
                transform(lambda c: [[pixel.shifted(c) for pixel in row] for row in pixels], first, start)


def _grid(plane: View, steps: Sequence[Index], counts: tuple[int, int]) -> list[list[View]]:
    """So many rows and columns of pixels, `steps` apart. A register for each row and each column addresses all."""
    lines = [plane]
    for _ in range(1, counts[0]):
        lines.append(lines[-1].shifted(steps[0]).in_register())
    return [[line[0, steps[1] * j] for j in range(counts[1])] for line in lines]


class _Channels(NamedTuple):
    """The output channels of one sweep."""

    group: Value
    first_in_group: Value
    first: Value
    total: Value
    is_ragged: bool

    def left_from(self, channel: Value) -> Value | None:
        """The count of a load or a store that starts at this channel of the sweep."""
        return self.total - channel if self.is_ragged else None


def _transform_output(
    k: Builder,
    patches: _Patches,
    products: View,
    slot: Value,
    place: View,
    channels: _Channels,
    out: Output,
    out_rows: RowMap,
    check: PatchCheck | Variable,
) -> None:
    """Stage 3: write Aᵀ products A for one patch, through the epilogue.

    A `check` that is only a variable turns NaN if a sum is not finite.
    """
    scheme = patches.scheme
    width = products.shape[-1]
    assert isinstance(width, int)
    lanes = k.target.lanes(products.dtype)
    side = scheme.patch[1]
    outputs = math.prod(scheme.outputs)
    patch = Patch(channels.group, *map(place.load, (_IMAGE, _LAYER, _TOP, _LEFT)))
    first_row = place.load(_OUT_ROW)
    panel_totals = k.local(products.dtype, outputs, width)
    with k.loop(0, channels.total, width) as first:
        with k.loop(0, k.minimum(channels.total - first, width), lanes) if width > lanes else nullcontext(0) as column:
            points = [products.vector(first // width, slot, point, column) for point in range(scheme.points)]
            square = [points[start : start + side] for start in range(0, scheme.points, side)]
            totals = panel_totals.shifted(0, column)
            for number, total in enumerate(chain.from_iterable(apply_both_ways(k, *scheme.matrices(OUTPUT), square))):
                totals.store(number, 0, value=total)
            if isinstance(check, PatchCheck):
                c = first + column
                verdict = Verdict(*map(place.load, (_REPLACED, _IS_REDONE, _NEEDED)))
                check.repair(totals, verdict, patch, channels.first_in_group + c)
                check.note_outputs(totals, check.margin.bias(channels.first + c, channels.left_from(c)), verdict, patch)
            elif not scheme.is_integer:
                # Every point reaches a corner, and zero times anything finite is zero.
                length = scheme.outputs[1]
                top, bottom = (totals.vector(n, 0) + totals.vector(n + length - 1, 0) for n in (0, outputs - length))
                check.value = k.fma(top + bottom, 0.0, check.value)
        _write_panel(patches, patch, first_row, panel_totals, channels, first, out, out_rows)


def _write_panel(
    patches: _Patches,
    patch: Patch,
    first_row: Value,
    totals: View,
    channels: _Channels,
    first: Value,
    out: Output,
    out_rows: RowMap,
) -> None:
    """Write a patch's totals[output, column], for the panel that starts at the sweep's channel `first`.

    The outputs are a loop, which takes a few neighbours in each turn. Unrolled, they took twice as long to compile.
    """
    k = totals.k
    height, length = patches.scheme.outputs
    _, row_step, column_step = patches.window.dilations
    width = totals.shape[1]
    assert isinstance(width, int)
    columns = range(0, width, k.target.lanes(totals.dtype))
    divisors = (n for n in range(1, length) if length % n == 0)
    neighbours = next((n for n in divisors if n * len(columns) >= _VECTORS_IN_A_TURN), length)
    down = row_step * out_rows.steps[2]
    across = column_step * out_rows.steps[3]
    lead = k.target.winograd_output_lead * length * across
    with (
        k.loop(height) as i,
        k.when(patches.exists(0, patch.top + i * row_step)),
        k.loop(0, length, neighbours) if neighbours < length else nullcontext(0) as start,
    ):
        places = [start + step for step in range(neighbours)]
        exists = [patches.exists(1, patch.left + j * column_step) for j in places]
        # Without an overhang, the first of the neighbours is on the map if any is.
        is_first_enough = neighbours == 1 or not patches.overhang
        with k.when(exists[0] if is_first_enough else reduce(or_, exists)):
            line = []
            for j, there in zip(places, [None, *exists[1:]] if is_first_enough else exists):
                pixel = first_row + i * down + j * across
                out.prefetch(pixel + lead, channels.first + first, width, channels.is_ragged)
                line.append(TileRow(pixel, [totals.vector(i * length + j, column) for column in columns], there))
            out.write_tile(line, channels.first + first, channels.left_from(first))


def winograd_weights(k: Builder, dtype: np.dtype, scheme: Scheme) -> None:
    """out[panel, point, depth tap, :] = G x[panel, depth tap, :, :, :] Gᵀ. A task takes `each` of the last axis."""
    x = k.tensor("x", dtype, 5)
    out = k.tensor("out", dtype, 4)
    each = k.size("each")

    panel, tap, piece = k.unravel(k.task, (0, x.shape[1], pieces(x.shape[4], each)))
    with k.loop(*share(k, piece, each, x.shape[4]), k.target.lanes(dtype)) as at:
        taps = [[x.vector(panel, tap, i, j, at) for j in range(scheme.taps[1])] for i in range(scheme.taps[0])]
        for point, value in enumerate(chain.from_iterable(apply_both_ways(k, *scheme.matrices(WEIGHTS), taps))):
            out.store(panel, point, tap, at, value=value)
