"""Attention between quantisers: both products multiply levels, and the softmax's weights are rounded to levels.

A task takes one panel of queries at a time, with one query in each lane, so the softmax needs no sums across lanes.
A weight can be rounded only once its row's total is known, so a panel's scores with all keys wait in a scratch.

Both products hold their left levels as L = level - o, where o is 128 on ARM and else 0, and their right levels as
R = level - 128. With the zero points l and r, a sum is then

    sum(L * R) + (128 - r) * sum(left level - l) + (o - l) * sum(R)

The second term belongs to a row and the third to a column, and a tile's sums start from them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, INT8, INT32, UINT8, Builder, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes, add_products
from tilewright.jit.value import joined
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.elementwise.reorder import transpose_registers
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import pieces, product, share, walk
from tilewright.kernels.products.attention import PanelEpilogue
from tilewright.kernels.products.gemm import tiles
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import RowMap

_MIDDLE = 128
# A score this far below the largest has a weight under 1e-26. Any lower, the weight would be a slow subnormal.
_LOWEST_EXPONENT = -60.0
SMALLEST_WEIGHT_SCALE = 1e-20
"""With this scale or more, a weight at that limit rounds to the zero point, as do all the smaller ones."""


class IntegerAttentionOptions(NamedTuple):
    types: OperandTypes
    rank: int
    scoring_tile: RegisterTile
    """Keys by vectors of queries."""
    mixing_tile: RegisterTile
    """Queries by vectors of the values' channels."""
    ragged: bool
    """Whether the values' channels do not fill their last panel."""
    on_scores: EpilogueOptions
    epilogue: EpilogueOptions


def left_type(types: OperandTypes) -> np.dtype:
    """The type in which left levels are stored. The register tile itself turns uint8 into ARM's int8."""
    return UINT8 if types.left == INT8 else types.left


class _ZeroPoints:
    """A record: the zero point of each operand."""

    def __init__(self, k: Builder, types: OperandTypes) -> None:
        self.queries = k.size("queries").astype(INT32)
        self.keys = k.size("keys").astype(INT32)
        self.weights = k.size("weights").astype(INT32)
        self.values = k.size("values").astype(INT32)
        self.left_offset = _MIDDLE if types.left == INT8 else 0


class _Packed:
    """A record: the keys as left operands, the values as right ones, and their terms of the zero points.

    Both are padded with their zero points, which add nothing to a sum.
    """

    def __init__(self, k: Builder, types: OperandTypes) -> None:
        self.keys = k.tensor("keys", left_type(types), 3)
        """[matrix, key, channel]"""
        self.key_terms = k.tensor("key_terms", INT32, 2)
        self.values = k.tensor("values", types.weights, 4)
        """[matrix, panel, key, channel], with the keys of one step side by side."""
        self.value_terms = k.tensor("value_terms", INT32, 2)


def pack_keys_and_values(k: Builder, types: OperandTypes, rank: int) -> None:
    """Fill `packed` from the keys and the values, each [batch..., key, channel]. A task takes `each` matrices."""
    keys = k.tensor("keys", UINT8, rank)
    values = k.tensor("values", UINT8, rank)
    packed = k.record("packed", _Packed, types)
    zero_points = k.record("zero_points", _ZeroPoints, types)
    each = k.size("each")
    batch = keys.shape[:-2]
    with walk(k, *share(k, k.task, each, product(batch)), batch) as (index, matrix):
        _pack_keys(k, keys[tuple(index)], packed.keys[matrix], packed.key_terms[matrix], zero_points)
        _pack_values(k, types, values[tuple(index)], packed.values[matrix], packed.value_terms[matrix], zero_points)


def _pack_keys(k: Builder, keys: View, out: View, terms: View, zero_points: _ZeroPoints) -> None:
    lanes = k.target.lanes(INT32)
    with k.loop(keys.shape[0]) as key:
        total = k.variable(k.zeros(INT32))
        with k.loop(0, keys.shape[1], lanes) as channel:
            count = keys.shape[1] - channel
            levels = keys.vector(key, channel, count=count, lanes=lanes).astype(INT32)
            levels = k.select(k.first_lanes(count, lanes), levels, zero_points.keys)
            out.store(key, channel, value=levels.astype(out.dtype))
            total.value += levels - zero_points.keys
        terms.store(key, value=k.sum_of_lanes(total.value) * (_MIDDLE - zero_points.queries))


def _pack_values(
    k: Builder, types: OperandTypes, values: View, out: View, terms: View, zero_points: _ZeroPoints
) -> None:
    lanes = k.target.lanes(INT32)
    key_count, channels = values.shape
    width = out.shape[2]
    with k.loop(0, terms.shape[0], lanes) as channel:
        column = out[channel // width].shifted(0, channel % width * types.terms)
        total = k.variable(k.zeros(INT32))
        with k.loop(0, key_count, types.terms) as first:
            rows = []
            for key in (first + step for step in range(types.terms)):
                levels = values.vector(k.minimum(key, key_count - 1), channel, count=channels - channel, lanes=lanes)
                rows.append(k.select(key < key_count, levels, zero_points.values.astype(UINT8)))
            words = _side_by_side(_as_right(joined(rows), types), types)
            column.store(first, 0, value=words)
            total.value = _add_right(k, types, total.value, words)
        terms.store(channel, value=total.value * (zero_points.left_offset - zero_points.weights))


def integer_attention(k: Builder, options: IntegerAttentionOptions) -> None:
    """out = epilogue(quantised(softmax(on_scores(queries @ keys^T))) @ values). A task takes `each` panels.

    The products take levels less their zero points. The weights are quantised by `weight_scale`.
    """
    queries = k.tensor("queries", UINT8, options.rank)
    packed = k.record("packed", _Packed, options.types)
    zero_points = k.record("zero_points", _ZeroPoints, options.types)
    weight_scale = k.tensor("weight_scale", FLOAT32, 1).load(0)
    on_scores = k.record("on_scores", PanelEpilogue, options.on_scores)
    out = k.record("out", Output, INT32, options.epilogue)
    out_rows = k.record("out_rows", RowMap, options.rank - 2)
    panel = k.record("scratch", _Panel, options, zero_points, packed.keys.shape[1])
    each = k.size("each")

    *batch, query_count, depth = queries.shape
    panels_in_matrix = pieces(query_count, panel.width)
    grid = (*batch, panels_in_matrix)
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((*index, position), number):
        matrix = number // panels_in_matrix
        first_query = position * panel.width
        count = k.minimum(query_count - first_query, panel.width)
        on_scores.move_to(matrix, first_query, count)
        panel.pack_queries(queries[tuple(index)].shifted(first_query), count)
        largest = panel.score(packed.keys[matrix], packed.key_terms[matrix], k.index(depth), on_scores)
        totals = panel.exponentiate(largest)
        panel.round_weights([1.0 / (total * weight_scale) for total in totals])
        first_row = out_rows.row([*index, first_query])
        panel.mix(packed.values[matrix], packed.value_terms[matrix], count, out, first_row, out_rows.steps[-1])


class _Panel:
    """A record of scratches, and the stages of one panel of queries. A list of values has one for each vector."""

    def __init__(
        self, k: Builder, options: IntegerAttentionOptions, zero_points: _ZeroPoints, key_count: Value | int
    ) -> None:
        self._k = k
        self._options = options
        self._types = options.types
        self._zero_points = zero_points
        self._key_count = k.index(key_count)
        self._lanes = k.target.lanes(INT32)
        self.width = options.scoring_tile.vectors * self._lanes
        self._starts = range(0, self.width, self._lanes)
        self._queries = self._scratch("queries", self._types.weights)
        self._scores = self._scratch("scores", FLOAT32)
        self._weights = self._scratch("weights", left_type(self._types))
        self._weight_terms = k.local(INT32, self.width)

    def _scratch(self, name: str, dtype: np.dtype) -> View:
        view = self._k.scratch(name, dtype, 2)
        return view.restrided((view.shape[0], self.width), (self.width, 1))

    def pack_queries(self, queries: View, count: Value) -> None:
        """Transpose the queries into a right operand. Lanes past the last query repeat it."""
        k = self._k
        terms = self._types.terms
        strip = self._lanes * terms
        depth = queries.shape[1]
        with k.loop(0, self.width, self._lanes) as query, k.loop(0, depth, strip) as channel:
            # The square is filled by a loop, since a ragged load of bytes is long code before AVX-512.
            square = k.local(self._types.weights, self._lanes, strip)
            with k.loop(self._lanes) as step:
                levels = queries.vector(k.minimum(query + step, count - 1), channel, count=depth - channel, lanes=strip)
                square.store(step, 0, value=_as_right(levels, self._types))
            rows = [square.vector(step, 0).reinterpret(INT32) for step in range(self._lanes)]
            for number, words in enumerate(transpose_registers(rows)):
                self._queries.store(channel + number * terms, query * terms, value=words.reinterpret(square.dtype))

    def score(self, keys: View, key_terms: View, depth: Value, epilogue: PanelEpilogue) -> list[Value]:
        """Store the scores with all keys, and give each query's largest, leaving out NaN."""
        k = self._k
        tile = self._options.scoring_tile
        query_terms = self._query_terms(depth)
        largest = [k.variable(k.constant(-math.inf, FLOAT32, self._lanes)) for _ in self._starts]
        with tiles(k, tile, self._key_count) as (first, rows):
            sums = self._started(tile, [key_terms.load(row) for row in rows], query_terms)
            sums.add_products([keys[row] for row in rows], self._queries, depth)
            # No store comes between the epilogues, so they load their single numbers once.
            scores = [
                [epilogue.apply(total.astype(FLOAT32), row, j) for j, total in enumerate(totals)]
                for row, totals in zip(rows, sums.values())
            ]
            for step, line in enumerate(scores):
                for start, score, so_far in zip(self._starts, line, largest):
                    self._scores.store(first + step, start, value=score)
                    so_far.value = k.maximum(so_far.value, score)
        return [each.value for each in largest]

    def _query_terms(self, depth: Value) -> list[Value]:
        k = self._k
        terms = self._types.terms
        totals = [k.variable(k.zeros(INT32)) for _ in self._starts]
        with k.loop(0, depth, terms) as channel:
            for start, total in zip(self._starts, totals):
                total.value = _add_right(k, self._types, total.value, self._queries.vector(channel, start * terms))
        return [total.value * (self._zero_points.left_offset - self._zero_points.keys) for total in totals]

    def exponentiate(self, largest: Sequence[Value]) -> list[Value]:
        """Turn the scores into exponentials, and give their totals. A total is NaN wherever the softmax is."""
        k = self._k
        totals = [k.variable(k.zeros(FLOAT32)) for _ in self._starts]
        with k.loop(self._key_count) as key:
            for start, shift, total in zip(self._starts, largest, totals):
                exponential = VectorMath(k).decay(k.maximum(self._scores.vector(key, start) - shift, _LOWEST_EXPONENT))
                self._scores.store(key, start, value=exponential)
                total.value += exponential
        return [total.value for total in totals]

    def round_weights(self, factors: Sequence[Value]) -> None:
        """Round the exponentials times `factors` to levels. Keys past the last repeat it, and meet values of 0."""
        k = self._k
        terms = self._types.terms
        zero_point = self._zero_points.weights
        totals = [k.variable(k.zeros(INT32)) for _ in self._starts]
        with k.loop(0, self._key_count, terms) as first:
            keys = [first, *(k.minimum(first + step, self._key_count - 1) for step in range(1, terms))]
            for start, factor, total in zip(self._starts, factors, totals):
                steps = [k.fma(self._scores.vector(key, start), factor, zero_point.astype(FLOAT32)) for key in keys]
                levels = VectorMath(k).nearest_level(joined(steps), UINT8)
                words = _side_by_side(levels.astype(self._weights.dtype), self._types)
                self._weights.store(first, start * terms, value=words)
                total.value = add_products(k, total.value, words, k.constant(1, self._types.weights, words.lanes))
        zero_points = zero_point * (pieces(self._key_count, terms) * terms).astype(INT32)
        for start, total in zip(self._starts, totals):
            self._weight_terms.store(start, value=(total.value - zero_points) * (_MIDDLE - self._zero_points.values))

    def mix(
        self, values: View, value_terms: View, count: Value, out: Output, first_row: Value, row_step: Value
    ) -> None:
        """Multiply the first `count` queries' weights by each panel of the values, and write the results."""
        k = self._k
        tile = self._options.mixing_tile
        width = tile.vectors * self._lanes
        by_query = self._weights.restrided((self.width, self._key_count), (self._types.terms, self.width))
        with k.loop(values.shape[0]) as number, tiles(k, tile, count) as (first, rows):
            channel = number * width
            column_terms = [value_terms.vector(channel + start) for start in range(0, width, self._lanes)]
            sums = self._started(tile, [self._weight_terms.load(row) for row in rows], column_terms)
            panel = values[number].restrided((self._key_count, width), (width, 1))
            sums.add_products([by_query[row] for row in rows], panel, self._key_count)
            lines = [
                TileRow(first_row + row * row_step, totals, first + step < count if step else None)
                for step, (row, totals) in enumerate(zip(rows, sums.values()))
            ]
            out.write_tile(lines, channel, out.channels - channel if self._options.ragged else None)

    def _started(self, tile: RegisterTile, row_terms: Sequence[Value], column_terms: Sequence[Value]) -> Sums:
        sums = Sums(self._k, self._types, tile)
        for totals, row_term in zip(sums.rows, row_terms):
            for total, column_term in zip(totals, column_terms):
                total.value = column_term + row_term
        return sums


def _as_right(levels: Value, types: OperandTypes) -> Value:
    return levels.astype(types.weights) - _MIDDLE if types.weights != INT8 else (levels ^ _MIDDLE).astype(INT8)


def _side_by_side(rows: Value, types: OperandTypes) -> Value:
    """One step's rows, which lie end to end, with the terms of each lane next to each other."""
    lanes = rows.lanes // types.terms
    return rows.shuffle([term * lanes + lane for lane in range(lanes) for term in range(types.terms)])


def _add_right(k: Builder, types: OperandTypes, total: Value, words: Value) -> Value:
    """`total` plus each lane's terms of a right operand."""
    return add_products(k, total, k.constant(1, types.left, words.lanes), words)
