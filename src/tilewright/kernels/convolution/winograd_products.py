"""The middle stage of Winograd convolution: for each point of a patch, the product of its pixels and its weights.

The stage has three forms, each a record with the weights and a scratch of transformed patches. In all, `spans[point]`
is the first phase that a point sums over, and how many: an odd kernel's last points skip some.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from itertools import chain
from math import ceil
from operator import or_
from typing import NamedTuple

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.kernels.convolution.cook_toom import Matrix
from tilewright.kernels.convolution.linear_map import apply_both_ways, results_in_turn
from tilewright.kernels.convolution.winograd_scheme import WEIGHTS, Scheme
from tilewright.kernels.loops import pieces
from tilewright.kernels.products.gemm import Gemm, panels_argument
from tilewright.kernels.products.prefetch import Lookahead, Stream, next_panel
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.products.tile_format import Conversion


class Sweep(NamedTuple):
    """The products that are made, and then transformed back, together."""

    group: Value
    first_panel: Value
    panels: Value
    patches: Value
    phase_depth: Value
    """The terms that each phase adds to a sum."""
    spare_points: Callable[[Value], Value] | None = None
    """Gives each patch's `spare_points`, if their products are to be left out."""


def spare_points(ends: Sequence[tuple[Value, Value]]) -> Value:
    """A bit for the first and one for the last line of points on each axis, from a pair of flags for each axis.

    The first line reaches only a patch's first outputs, and the last line only its last. So a patch that hangs over the
    map's edge does not need them, and a map of 14 by 14 takes the products of 22 by 22 points in place of 24 by 24.
    """
    flags = [flag.astype(INT64) << bit for bit, flag in enumerate(chain.from_iterable(ends))]
    return reduce(or_, flags)


class StoredWeights:
    """A record: weights that were transformed beforehand, as [group, panel, point, depth, column].

    The block's transformed patches are `values[point, patch, depth]`. If the number format converts rows, a patch is
    first transformed into `staged[point, depth]`, and each of its points is a row. An integer scheme sums
    `parts[point]` terms at a time, which int32 holds, and adds the parts as floats. Where it leaves out
    `spare_points`, the scratch `order` lists the patches that need the point in hand.
    """

    def __init__(self, k: Builder, gemm: Gemm, scheme: Scheme) -> None:
        self._format = gemm.number_format
        self.weights = panels_argument(k, "weights", gemm, 5)
        self._spans = k.tensor("spans", INT64, 2)
        if scheme.is_integer:
            self._parts = k.tensor("parts", INT64, 1)
            self._order = k.scratch("order", INT64, 1)
        self._values = k.scratch("values", self._format.types.left, 3)
        self._staged = k.scratch("staged", gemm.dtype, 2) if self._format.converts_rows else None
        self._conversion = Conversion(k, gemm.tile, k.record("conversion", self._format.declare), None)
        self._k = k
        self._gemm = gemm
        self._scheme = scheme

    def destination(self, slot: Value) -> View:
        """Where the input's transform writes a patch, as [down, across, depth]."""
        points = self._patch(slot) if self._staged is None else self._staged
        side = self._scheme.patch[1]
        point_stride, _ = points.strides
        return points.restrided((*self._scheme.patch, points.shape[1]), (side * point_stride, point_stride, 1))

    def finish(self, slot: Value, group: Value) -> None:
        """Call this once a patch has been written."""
        if self._staged is not None:
            points = self._scheme.points
            staged = self._staged.restrided((points, self.weights.shape[3]), self._staged.strides)
            conversion = self._conversion._replace(group=group, first_row=slot * points)
            self._format.convert_rows(conversion, staged, points, self._patch(slot))

    def multiply(self, sweep: Sweep, products: View) -> None:
        """products[panel, patch, point, :] = values[point, patch, :] @ weights[group, first panel + panel, point]"""
        k = self._k
        with k.loop(sweep.panels) as panel, k.loop(self._scheme.points) as point:
            self._multiply_point(sweep, sweep.first_panel + panel, point, products[panel])

    def _patch(self, slot: Value) -> View:
        points, _, depth = self._values.shape
        return self._values.shifted(0, slot).restrided((points, depth), (self._values.strides[0], 1))

    def _multiply_point(self, sweep: Sweep, number: Value, point: Value, products: View) -> None:
        """Multiply one point of all the patches by the panel of this number."""
        k = self._k
        gemm = self._gemm
        height = gemm.tile.rows
        count = sweep.patches if sweep.spare_points is None else self._put_in_order(sweep, point)
        skipped, depth = (self._spans.load(point, column) * sweep.phase_depth for column in range(2))
        panel = self.weights[sweep.group, number, point]
        stream = next_panel(panel, k.maximum(pieces(count, height), 1), self._format.types.terms)
        # A block's tiles fetch the next panel between them, so with few tiles each step has to ask for several lines.
        # Both forms of the inner loop are in one kernel, because a second kernel would repeat the transforms' code.
        step_lines = ceil(gemm.tile.vectors * k.target.vector_bytes / k.target.line_bytes)
        narrow = Lookahead(k, stream)
        wide = Lookahead(k, stream, step_lines)
        has_few_tiles = stream.pace > k.target.line_bytes

        def multiply(slots: list[Value], start: Value, terms: Value) -> list[list[Value]]:
            conversion = self._conversion._replace(tile=gemm.tile._replace(rows=len(slots)))
            sums = self._format.start_sums(conversion, panel, number)
            pixels = [self._values[point, slot].shifted(start) for slot in slots]
            add_products = partial(sums.add_products, pixels, panel.shifted(start), terms)
            if step_lines == 1:
                add_products(narrow)
            else:
                with k.when(has_few_tiles):
                    add_products(wide)
                with k.when(~has_few_tiles):
                    add_products(narrow)
            sums.finish()
            rows = [slot * self._scheme.points + point for slot in slots]
            return self._format.finish_sums(conversion, sums, panel, rows)

        def store(slots: list[Value], totals: list[list[Value]], is_added: bool = False) -> None:
            for slot, row in zip(slots, totals):
                for j, total in enumerate(row):
                    place = (slot, point, j * total.lanes)
                    products.store(*place, value=products.vector(*place) + total if is_added else total)

        def multiply_tile(slots: list[Value]) -> None:
            if not self._scheme.is_integer:
                return store(slots, multiply(slots, skipped, depth))
            part = self._parts.load(point)
            with k.loop(0, depth, part) as done:
                totals = multiply(slots, skipped + done, k.minimum(depth - done, part))
                with k.when(done.equals(0)):
                    store(slots, totals)
                with k.when(done > 0):
                    store(slots, totals, is_added=True)

        # The last tile may have spare patches. They hold anything, and their products are never read.
        with k.loop(0, count, height) as first:
            if sweep.spare_points is None:
                multiply_tile([first + row for row in range(height)])
            else:
                half = ceil(height / 2)
                for rows, fits in ((height, count - first > half), (half, count - first <= half)):
                    with k.when(fits):
                        multiply_tile([self._order.load(first + row) for row in range(rows)])

    def _put_in_order(self, sweep: Sweep, point: Value) -> Value:
        """Fill `order` with the patches that need a point, and then with one spare patch. Returns how many need it."""
        k = self._k
        assert sweep.spare_points is not None
        places = zip(k.unravel(point, self._scheme.patch), self._scheme.patch)
        lines = spare_points([(place.equals(0), place.equals(side - 1)) for place, side in places])
        needed = k.variable(0)
        with k.loop(sweep.patches) as slot:
            self._order.store(needed.value, value=slot)
            needed.value += (sweep.spare_points(slot) & lines).equals(0).astype(INT64)
        for row in range(self._gemm.tile.rows - 1):
            self._order.store(needed.value + row, value=sweep.patches)
        return needed.value


class WeightsInBlocks(StoredWeights):
    """A record: plain float weights, as [group, panel, tap, channel, column].

    They are transformed `part` channels at a time, into the scratch `transformed`. Each part goes on from the sums of
    the one before, so the products have the bits of stored weights.
    """

    def __init__(self, k: Builder, gemm: Gemm, scheme: Scheme) -> None:
        super().__init__(k, gemm, scheme)
        self._part = k.size("part")
        transformed = k.scratch("transformed", gemm.dtype, 2)
        width = gemm.width(k)
        self._transformed = transformed.restrided(
            (scheme.points, self._part, width), (transformed.strides[0], width, 1)
        )

    def multiply(self, sweep: Sweep, products: View) -> None:
        k = self._k
        with k.loop(sweep.panels) as number, k.loop(0, sweep.phase_depth, self._part) as first:
            panel = self.weights[sweep.group, sweep.first_panel + number]
            terms = k.minimum(sweep.phase_depth - first, self._part)
            self._transform(panel.shifted(0, first), terms)
            is_last = first + terms >= sweep.phase_depth
            following = panel.moved(self.weights.strides[1]).where(is_last, panel.shifted(0, first + terms))
            with k.loop(self._scheme.points) as point:
                self._multiply_part(sweep.patches, point, (first, terms), following, products[number])

    def _transform(self, taps: View, terms: Value) -> None:
        """Transform taps[tap, :terms, :]."""
        k = self._k
        down, across = self._scheme.taps
        width = self._gemm.width(k)
        with k.loop(0, terms * width, k.target.lanes(taps.dtype)) as at:
            square = [[taps.vector(i * across + j, 0, at) for j in range(across)] for i in range(down)]
            points = self._transformed.moved(at)
            for row in apply_both_ways(k, *self._scheme.matrices(WEIGHTS), square):
                points = points.in_register()
                for point, value in enumerate(row):
                    points.store(point, 0, 0, value=value)
                points = points.shifted(len(row))

    def _multiply_part(
        self, patches: Value, point: Value, part: tuple[Value, Value], following: View, products: View
    ) -> None:
        """Add one part's products of one point. Meanwhile it fetches its share of the `following` part's taps."""
        k = self._k
        first, terms = part
        tile = self._gemm.tile
        taps = self._scheme.taps[0] * self._scheme.taps[1]
        shares = self._scheme.points // taps
        share = self._part * self._gemm.width(k) // shares
        start = following[k.minimum(point // shares, taps - 1)].moved(point % shares * share)
        ahead = Lookahead(
            k, Stream(start, pieces(share * following.dtype.itemsize, terms * pieces(patches, tile.rows)))
        )
        with k.loop(0, patches, tile.rows) as slot:
            pixels = [self._values[point, slot + row].shifted(first) for row in range(tile.rows)]
            with k.loop(0, terms, k.target.line_bytes // following.dtype.itemsize) as line:
                for row in pixels:
                    row.moved(self._values.strides[0]).prefetch(line)
            sums = Sums(k, self._format.types, tile)
            corner = products.shifted(slot, point).in_register()
            places = [((i, 0, j * sums.lanes), total) for i, row in enumerate(sums.rows) for j, total in enumerate(row)]
            with k.when(first > 0):
                for place, total in places:
                    total.value = corner.vector(*place)
            sums.add_products(pixels, self._transformed[point], terms, ahead)
            for place, total in places:
                corner.store(*place, value=total.value)


class WeightsOnTheFly:
    """A record: float weights that were transformed only down, as [group, panel, point down, depth, tap across, lane].

    The inner loop transforms them across, so a 3x3 kernel is read at half the size. Its register tile is a few patches
    by one row of points, for one vector of output channels. So that the tile's pixels lie at constant offsets, the
    transformed patches are `values[point down, tile, vector of the depth, point across, patch of the tile, lane]`.
    """

    # With two tiles in a block, each step has to ask for half of the three lines that it uses.
    _LINES_AHEAD = 2

    def __init__(self, k: Builder, gemm: Gemm, scheme: Scheme) -> None:
        weights = k.tensor("weights", gemm.dtype, 6)
        self._spans = k.tensor("spans", INT64, 2)
        values = k.scratch("values", gemm.dtype, 6)

        self._k = k
        self._gemm = gemm
        self._scheme = scheme
        lanes = k.target.lanes(gemm.dtype)
        self._lanes = lanes
        self.weights = weights.restrided(weights.shape, (*weights.strides[:3], scheme.taps[1] * lanes, lanes, 1))
        point_stride = gemm.tile.rows * lanes
        inner_strides = (scheme.patch[1] * point_stride, point_stride, lanes, 1)
        self._values = values.restrided(values.shape, (*values.strides[:2], *inner_strides))

    def destination(self, slot: Value) -> View:
        """Where the input's transform writes a patch, as [down, across, depth], in whole vectors."""
        height = self._gemm.tile.rows
        down, _, vector, across, _, _ = self._values.strides
        patch = self._values.shifted(0, slot // height, 0, 0, slot % height)
        return patch.restrided((*self._scheme.patch, 0), (down, across, vector // self._lanes))

    def finish(self, slot: Value, group: Value) -> None:
        """A patch is ready as it was written."""

    def multiply(self, sweep: Sweep, products: View) -> None:
        """As `StoredWeights.multiply`. One row of points stays in the cache while all the sweep's panels use it."""
        k = self._k
        height = self._gemm.tile.rows
        rows, side = self._scheme.patch
        tile_count = pieces(sweep.patches, height)
        with k.loop(rows) as row, k.loop(sweep.panels) as panel:
            # A row's first point sums over every phase that any of its points needs.
            skipped, terms = (self._spans.load(row * side, column) * sweep.phase_depth for column in range(2))
            weights = self.weights[sweep.group, sweep.first_panel + panel, row]
            pace = pieces(weights.shape[0] * weights.strides[0] * weights.dtype.itemsize, terms * tile_count)
            ahead = Lookahead(k, Stream(self._next_weights(sweep, row, panel), pace), self._LINES_AHEAD)
            with k.loop(tile_count) as tile:
                pixels = self._values[row, tile].shifted(skipped // self._lanes)
                sums = self._sum_row(pixels, weights.shifted(skipped), terms // self._lanes, ahead)
                for point, totals in enumerate(sums):
                    for patch, total in enumerate(totals):
                        products.store(panel, tile * height + patch, row * side + point, 0, value=total)

    def _sum_row(self, pixels: View, weights: View, vectors: Index, ahead: Lookahead) -> list[list[Value]]:
        """The sums of one tile, as [point across][patch]."""
        k = self._k
        lanes = self._lanes
        height = self._gemm.tile.rows
        matrix, factors = _with_unit_entries(self._scheme.matrices(WEIGHTS)[1])
        sums = [[k.variable(k.zeros(weights.dtype)) for _ in range(height)] for _ in matrix]
        tile_pixels = len(matrix) * height
        lines_in_step = ceil(tile_pixels * weights.dtype.itemsize / k.target.line_bytes)
        with k.loop(vectors) as vector, k.loop(lanes) as lane:
            taps = [weights.vector(vector * lanes + lane, tap, 0) for tap in range(self._scheme.taps[1])]
            ahead.advance()
            # The first step on a vector of pixels would miss all its lines at once, so earlier steps fetch them.
            for line in range(lines_in_step):
                pixels[vector + 1].moved(lane * tile_pixels + line * tile_pixels // lines_in_step).prefetch(level=1)
            step = pixels[vector].shifted(0, 0, lane).in_register()
            for point, weight in results_in_turn(k, matrix, taps):
                for patch, total in enumerate(sums[point]):
                    total.value = k.fma(step.broadcast(point, patch, 0), weight, total.value)
        return [[total.value * float(factor) for total in totals] for totals, factor in zip(sums, factors)]

    def _next_weights(self, sweep: Sweep, row: Value, panel: Value) -> View:
        """The next panel of this row, or else the first of the next row, or else the first of the next sweep."""
        weights = self.weights[sweep.group].shifted(sweep.first_panel)
        next_row = weights[0, row + 1].where(row + 1 < self._scheme.patch[0], weights[sweep.panels, 0])
        return weights[panel + 1, row].where(panel + 1 < sweep.panels, next_row)


def points_record(
    k: Builder, gemm: Gemm, scheme: Scheme, on_the_fly: bool, in_blocks: bool
) -> StoredWeights | WeightsOnTheFly:
    if in_blocks:
        return WeightsInBlocks(k, gemm, scheme)
    return WeightsOnTheFly(k, gemm, scheme) if on_the_fly else StoredWeights(k, gemm, scheme)


def _with_unit_entries(matrix: Matrix) -> tuple[Matrix, list[Fraction]]:
    """Each row divided by its largest entry, and those entries. An entry of 1 needs no multiplication."""
    factors = [max(row, key=abs) for row in matrix]
    return tuple(tuple(entry / factor for entry in row) for row, factor in zip(matrix, factors)), factors
