"""Attention for a few queries, as in a decoder's step. The keys lie along the lanes, so that one query fills them.

A *row* is one query of one head. A task takes rows that share their keys and values, and reads those once. It holds
each row's scores whole, so the softmax and both epilogues run just as the model writes them.
"""

import math
from typing import NamedTuple

from tilewright.jit import FLOAT32, FLOAT64, INT32, Builder, Value, View
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import pieces, share
from tilewright.kernels.products.attention import PanelEpilogue
from tilewright.kernels.products.attention_products import matrix_of
from tilewright.kernels.products.few_rows import deep_product, shallow_product

# No real score comes near this, and float32's lowest value, which exporters add as a mask, still absorbs it.
_EXTREME_SCORE = 2.0**90


class FewQueriesOptions(NamedTuple):
    ranks: tuple[int, ...]
    """The ranks of the queries, keys, values and result. Their batch axes hold equally many matrices."""
    has_transposed_keys: bool
    on_queries: EpilogueOptions
    on_scores: EpilogueOptions
    on_weights: EpilogueOptions
    """The operands of both epilogues are [batch..., query, key]."""
    masked_rows_are_zero: bool
    skips_hidden_keys: bool
    """Whether to leave unread the keys that `on_scores` hides, and their values. `on_scores` must be monotonic."""


def few_queries(k: Builder, options: FewQueriesOptions) -> None:
    """out = weights @ values, where weights = on_weights(softmax(on_scores(on_queries(queries) @ keys^T))).

    `group` matrices, whose numbers lie `spacing` apart, share their keys and values. Their rows are cut into units of
    `unit_rows`, and a task takes `each` of all the `units`.
    """
    query_rank, key_rank, value_rank, out_rank = options.ranks
    queries = k.tensor("queries", FLOAT32, query_rank)
    keys = k.tensor("keys", FLOAT32, key_rank, contiguous=not options.has_transposed_keys)
    values = k.tensor("values", FLOAT32, value_rank)
    out = k.tensor("out", FLOAT32, out_rank)
    on_queries = k.record("on_queries", PanelEpilogue, options.on_queries)
    on_scores = k.record("on_scores", PanelEpilogue, options.on_scores)
    on_weights = k.record("on_weights", PanelEpilogue, options.on_weights)
    scratch = k.record("scratch", _Scratch)
    group = k.size("group")
    spacing = k.size("spacing")
    unit_rows = k.size("unit_rows")
    units = k.size("units")
    each = k.size("each")

    group_rows = group * queries.shape[-2]
    with k.loop(*share(k, k.task, each, units)) as unit:
        outer, inner, piece = k.unravel(unit, (0, spacing, pieces(group_rows, unit_rows)))
        first_matrix = outer * group * spacing + inner
        start, stop = share(k, piece, unit_rows, group_rows)
        places = _Places(first_matrix, spacing, start, k.index(queries.shape[-2]))
        rows = _Rows(k, options, scratch, places, stop - start, k.index(keys.shape[-2]))
        rows.load_queries(queries, on_queries)
        if options.skips_hidden_keys:
            rows.find_hidden_keys(on_scores)
        rows.multiply(matrix_of(k, keys, first_matrix))
        rows.softmax(on_scores, on_weights)
        rows.mix(matrix_of(k, values, first_matrix), out)


class _Scratch:
    """A record of matrices with one row for each row of a unit. Their rows are whole vectors."""

    def __init__(self, k: Builder) -> None:
        self.queries = k.scratch("queries", FLOAT32, 2)
        self.scores = k.scratch("scores", FLOAT32, 2)
        """The products, which become the scores and then the weights."""
        self.hidden = k.scratch("hidden", FLOAT32, 2)
        """The score of each hidden key, which is negative, and 0 for the other keys."""
        self.needed = k.scratch("needed", INT32, 2)
        """0 for a hidden key whose weight is 0, and else 1. All other keys' values are read, since a NaN counts."""
        self.totals = k.scratch("totals", FLOAT64, 2)


class _Places(NamedTuple):
    """Where the rows of a unit lie."""

    first_matrix: Value
    spacing: Value
    first_row: Value
    query_count: Value

    def of(self, row: Value) -> tuple[Value, Value]:
        """The number of a row's matrix, and of its query."""
        position = self.first_row + row
        return self.first_matrix + position // self.query_count * self.spacing, position % self.query_count


class _Rows:
    """The stages of one unit of `count` rows."""

    def __init__(
        self, k: Builder, options: FewQueriesOptions, scratch: _Scratch, places: _Places, count: Value, keys: Value
    ) -> None:
        self._k = k
        self._options = options
        self._scratch = scratch
        self._places = places
        self._count = count
        self._key_count = keys
        self._lanes = k.target.lanes(FLOAT32)
        self._vectors = pieces(keys, self._lanes)

    def load_queries(self, queries: View, epilogue: PanelEpilogue) -> None:
        k = self._k
        depth = queries.shape[-1]
        with k.loop(self._count) as row:
            matrix, query = self._places.of(row)
            line = matrix_of(k, queries, matrix)[query]
            epilogue.move_to(matrix, k.index(0), k.index(depth))
            with k.loop(0, depth, self._lanes) as channel:
                vector = line.vector(channel, count=depth - channel)
                self._scratch.queries.store(row, channel, value=epilogue.apply(vector, 0, 0))

    def find_hidden_keys(self, epilogue: PanelEpilogue) -> None:
        """A key is hidden if the epilogue gives it the same negative score for the lowest product and the highest."""
        k = self._k
        with k.loop(self._count) as row:
            query = self._enter(row, epilogue)
            with k.loop(self._vectors) as vector:
                extremes = (k.constant(sign * _EXTREME_SCORE, FLOAT32, self._lanes) for sign in (-1, 1))
                low, high = (epilogue.apply(extreme, query, vector) for extreme in extremes)
                hidden = k.select(low.equals(high) & (high < 0), high, 0)
                self._scratch.hidden.store(row, vector * self._lanes, value=self._padded(hidden, vector))

    def multiply(self, keys: View) -> None:
        scratch = self._scratch

        def has_visible_key(row: Value, first_key: Value) -> Value:
            return self._k.any(scratch.hidden.vector(row, first_key).equals(0))

        is_needed = has_visible_key if self._options.skips_hidden_keys else None
        queries = self._used(scratch.queries)
        shallow_product(self._k, queries, keys, scratch.scores, self._options.has_transposed_keys, is_needed)

    def softmax(self, on_scores: PanelEpilogue, on_weights: PanelEpilogue) -> None:
        """Turn each row's products into its weights."""
        with self._k.loop(self._count) as row:
            largest = self._score(row, on_scores)
            total = self._exponentiate(row, largest)
            self._normalise(row, total, on_weights)

    def mix(self, values: View, out: View) -> None:
        def out_row(row: Value) -> View:
            matrix, query = self._places.of(row)
            return matrix_of(self._k, out, matrix)[query]

        weights = self._used(self._scratch.scores)
        needed = self._scratch.needed if self._options.skips_hidden_keys else None
        deep_product(self._k, weights, values, self._scratch.totals, out_row, needed)

    def _score(self, row: Value, epilogue: PanelEpilogue) -> Value:
        """Turn a row's products into scores, and give the largest that is not NaN."""
        k = self._k
        scores = self._scratch.scores[row]
        query = self._enter(row, epilogue)
        largest = k.variable(k.constant(-math.inf, FLOAT32, self._lanes))
        with k.loop(self._vectors) as vector:
            key = vector * self._lanes
            score = epilogue.apply(scores.vector(key), query, vector)
            if self._options.skips_hidden_keys:
                hidden = self._scratch.hidden.vector(row, key)
                score = k.select(hidden < 0, hidden, score)
            score = self._padded(score, vector)
            scores.store(key, value=score)
            largest.value = k.maximum(largest.value, score)
        return k.largest_lane(largest.value)

    def _exponentiate(self, row: Value, largest: Value) -> Value:
        """Turn a row's scores into exponentials, and give their total."""
        k = self._k
        scores = self._scratch.scores[row]
        # If every key is masked, the weights are exp(-inf - 0), and not exp(-inf + inf).
        shift = k.select(largest.equals(-math.inf), 0, largest)
        total = k.variable(k.constant(0, FLOAT64, self._lanes))
        with k.loop(0, self._key_count, self._lanes) as key:
            weight = VectorMath(k).decay(scores.vector(key) - shift)
            total.value += weight.astype(FLOAT64)
            scores.store(key, value=weight)
        return k.sum_of_lanes(total.value).astype(FLOAT32)

    def _normalise(self, row: Value, total: Value, epilogue: PanelEpilogue) -> None:
        k = self._k
        scores = self._scratch.scores[row]
        query = self._enter(row, epilogue)
        factor = k.select(total.equals(0), 0, 1.0 / total) if self._options.masked_rows_are_zero else 1.0 / total
        with k.loop(self._vectors) as vector:
            key = vector * self._lanes
            weight = epilogue.apply(scores.vector(key) * factor, query, vector)
            scores.store(key, value=weight)
            if self._options.skips_hidden_keys:
                is_skipped = (self._scratch.hidden.vector(row, key) < 0) & weight.equals(0)
                self._scratch.needed.store(row, key, value=(~is_skipped).astype(INT32))

    def _enter(self, row: Value, epilogue: PanelEpilogue) -> Value:
        """Let an epilogue read the operands of a row's matrix, with the keys along the lanes. Gives the row's query."""
        matrix, query = self._places.of(row)
        epilogue.move_to(matrix, self._k.index(0), self._key_count)
        return query

    def _padded(self, scores: Value, vector: Value) -> Value:
        """The scores with minus infinity in the lanes past the last key."""
        k = self._k
        return k.select(k.first_lanes(self._key_count - vector * self._lanes, self._lanes), scores, -math.inf)

    def _used(self, matrix: View) -> View:
        return matrix.restrided((self._count, matrix.shape[1]), matrix.strides)
