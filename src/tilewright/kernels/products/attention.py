"""softmax(queries @ keys^T) @ values, for one panel of queries at a time, without ever holding all of its scores.

Everything is computed transposed, with one query in each lane. So the softmax needs no sums across lanes, and both
products take the register tile's "pixels" from the keys and the values, which are read where they lie.

The keys are visited in blocks. With m the largest score so far, a block's weights are exp(score - m) over the total of
those so far, and the sums of the earlier blocks are scaled down to match. So the sums are always a weighted mean of the
values. Dividing only at the end would let them overflow.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, Builder, Index, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.elementwise.formula import IDENTITY, Formula
from tilewright.kernels.elementwise.reorder import transpose_registers
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import pieces, share
from tilewright.kernels.products.gemm import tiles
from tilewright.kernels.products.sums import Sums


class OperandForm(NamedTuple):
    """An operand is [batch..., key, query]. Either it is contiguous along the queries, or it is the same for all."""

    dtype: np.dtype
    rank: int
    by_query: bool


class Adjustment(NamedTuple):
    """A formula whose first input is the value that it adjusts, and whose others are operands, such as a mask."""

    formula: Formula = IDENTITY
    operands: tuple[OperandForm, ...] = ()


class AttentionOptions(NamedTuple):
    tile: RegisterTile
    ranks: tuple[int, ...]
    """Of the queries, keys, values and result. Each has its own batch axes, which hold equally many matrices."""
    on_queries: Adjustment
    on_scores: Adjustment
    on_weights: Adjustment
    """It meets the weights before their final total is known, so it may only scale them or set them to 0."""
    masked_rows_are_zero: bool
    """Whether a query whose scores are all minus infinity gets weights of 0, and not NaN."""


class Adjuster:
    """A record: the operands of an `Adjustment`, in the fields `operand0`, `operand1` and so on."""

    def __init__(self, k: Builder, adjustment: Adjustment) -> None:
        self._k = k
        self._adjustment = adjustment
        self._tensors = [
            k.tensor(f"operand{number}", form.dtype, form.rank, contiguous=form.by_query)
            for number, form in enumerate(adjustment.operands)
        ]
        self.is_identity = not adjustment.formula.terms

    def move_to(self, matrix: Value, first_query: Value, queries: Value) -> None:
        """Read the operands of this panel from now on."""
        self._matrices = [_matrix(self._k, tensor, matrix) for tensor in self._tensors]
        self._first_query = first_query
        self._queries = queries

    def apply(self, value: Value, key: Index, vector: int) -> Value:
        inputs = [value]
        skipped = vector * value.lanes
        for matrix, form in zip(self._matrices, self._adjustment.operands):
            if form.by_query:
                count = self._queries - skipped
                inputs.append(matrix.vector(key, self._first_query + skipped, count=count, lanes=value.lanes))
            else:
                inputs.append(matrix.broadcast(key, 0, lanes=value.lanes))
        return self._adjustment.formula.evaluate(VectorMath(self._k), inputs)


def attention(k: Builder, options: AttentionOptions) -> None:
    """out = weights @ values, where weights = on_weights(softmax(on_scores(on_queries(queries) @ keys^T))).

    A task takes `each` of all the matrices' `panels` of queries, and visits `block` keys at a time.
    """
    query_rank, key_rank, value_rank, out_rank = options.ranks
    queries = k.tensor("queries", FLOAT32, query_rank)
    out = k.tensor("out", FLOAT32, out_rank)
    keys = k.tensor("keys", FLOAT32, key_rank, contiguous=False)
    values = k.tensor("values", FLOAT32, value_rank, contiguous=False)
    on_queries = k.record("on_queries", Adjuster, options.on_queries)
    on_scores = k.record("on_scores", Adjuster, options.on_scores)
    on_weights = k.record("on_weights", Adjuster, options.on_weights)
    scratch = k.record("scratch", Scratch, options.tile)
    each = k.size("each")
    panels = k.size("panels")
    block = k.size("block")

    width = scratch.width
    query_count, key_count = (queries.shape[-2], keys.shape[-2])
    with k.loop(*share(k, k.task, each, panels)) as number:
        matrix, position = k.unravel(number, (0, pieces(query_count, width)))
        first_query = position * width
        count = k.minimum(query_count - first_query, width)
        for adjuster in (on_queries, on_scores, on_weights):
            adjuster.move_to(matrix, first_query, count)
        own_keys = _matrix(k, keys, matrix)
        own_values = _matrix(k, values, matrix)

        panel = _Panel(k, options.tile, scratch, count)
        panel.pack_queries(_matrix(k, queries, matrix).shifted(first_query), on_queries)
        with k.loop(0, key_count, block) as first_key:
            length = k.minimum(key_count - first_key, block)
            largest = panel.score(own_keys, first_key, length, on_scores)
            shrinking, factors = panel.exponentiate(largest, length)
            panel.normalise(factors, first_key, length, on_weights)
            panel.mix(own_values.shifted(first_key), length, shrinking, is_first=first_key.equals(0))
        offsets = panel.nan_offsets(key_count, on_weights, options.masked_rows_are_zero)
        panel.write(_matrix(k, out, matrix).shifted(first_query), offsets)


class Scratch:
    """A record of three matrices that are as wide as a panel. Each has a spare tile of rows, or a spare vector's."""

    def __init__(self, k: Builder, tile: RegisterTile) -> None:
        self.width = tile.vectors * k.target.lanes(FLOAT32)
        views = [k.scratch(name, FLOAT32, 2) for name in ("queries", "scores", "sums")]
        self.queries, self.scores, self.sums = (
            view.restrided((view.shape[0], self.width), (self.width, 1)) for view in views
        )


class _Panel:
    """The stages of one panel of `count` queries. Lists hold one vector for each of the tile's."""

    def __init__(self, k: Builder, tile: RegisterTile, scratch: Scratch, count: Value) -> None:
        self._k = k
        self._tile = tile
        self._scratch = scratch
        self._count = count
        self._lanes = k.target.lanes(FLOAT32)
        self._math = VectorMath(k)
        self._largest = [k.variable(k.constant(-math.inf, FLOAT32, self._lanes)) for _ in range(tile.vectors)]
        self._totals = [k.variable(k.zeros(FLOAT32)) for _ in range(tile.vectors)]

    def pack_queries(self, queries: View, adjuster: Adjuster) -> None:
        """Transpose them into the scratch. Lanes past the last query repeat it."""
        k = self._k
        lanes = self._lanes
        depth = queries.shape[1]
        with k.loop(0, self._scratch.width, lanes) as query, k.loop(0, depth, lanes) as channel:
            rows = [k.minimum(query + step, self._count - 1) for step in range(lanes)]
            square = [queries.vector(row, channel, count=depth - channel) for row in rows]
            for step, line in enumerate(transpose_registers(square)):
                self._scratch.queries.store(channel + step, query, value=adjuster.apply(line, 0, 0))

    def score(self, keys: View, first_key: Value, length: Value, adjuster: Adjuster) -> list[Value]:
        """Store the scores of a block of keys, and give each query's largest so far, leaving out NaN."""
        k = self._k
        largest = [self._k.variable(each.value) for each in self._largest]
        with tiles(k, self._tile, length) as (first, rows):
            sums = Sums(k, OperandTypes.plain(FLOAT32), self._tile)
            sums.add_products([keys[first_key + row] for row in rows], self._scratch.queries, keys.shape[1])
            for step, (row, products) in enumerate(zip(rows, sums.rows)):
                for j, product in enumerate(products):
                    score = adjuster.apply(product.value, first_key + row, j)
                    self._scratch.scores.store(first + step, j * self._lanes, value=score)
                    largest[j].value = k.maximum(largest[j].value, score)
        return [each.value for each in largest]

    def exponentiate(self, largest: Sequence[Value], length: Value) -> tuple[list[Value], list[Value]]:
        """Turn a block's scores into exponentials, and add those to the totals.

        It gives the factors that the earlier blocks' sums shrink by, and the factors that normalise this block.
        """
        k = self._k
        scores = self._scratch.scores
        # Until a query has met a key that is not masked, its weights are exp(-inf - 0), and not exp(-inf + inf).
        shifts = [k.select(each.equals(-math.inf), 0, each) for each in largest]
        block_totals = [k.variable(k.zeros(FLOAT32)) for _ in shifts]
        with k.loop(length) as row:
            for j, (shift, block_total) in enumerate(zip(shifts, block_totals)):
                weight = self._math.decay(scores.vector(row, j * self._lanes) - shift)
                block_total.value += weight
                scores.store(row, j * self._lanes, value=weight)
        shrinking = []
        factors = []
        for j, shift in enumerate(shifts):
            earlier = self._totals[j].value * self._math.decay(self._largest[j].value - shift)
            total = earlier + block_totals[j].value
            factors.append(k.select(total > 0, 1.0 / total, 0))
            shrinking.append(_without_nan(earlier / total))
            self._totals[j].value = total
            self._largest[j].value = largest[j]
        return shrinking, factors

    def normalise(self, factors: Sequence[Value], first_key: Value, length: Value, adjuster: Adjuster) -> None:
        """Turn a block's exponentials into weights."""
        scores = self._scratch.scores
        with self._k.loop(length) as row:
            for j, factor in enumerate(factors):
                weight = scores.vector(row, j * self._lanes) * factor
                if not adjuster.is_identity:
                    # The adjustment may remove a NaN row. Its total remembers the NaN, for `nan_offsets`.
                    weight = adjuster.apply(_without_nan(weight), first_key + row, j)
                scores.store(row, j * self._lanes, value=weight)

    def mix(self, values: View, length: Value, shrinking: Sequence[Value], is_first: Value) -> None:
        """Add a block's weighted values to the sums, which have one row for each channel of the values."""
        k = self._k
        totals = self._scratch.sums
        channels = values.restrided(values.shape[::-1], values.strides[::-1])
        with tiles(k, self._tile, k.index(values.shape[1])) as (first, rows):
            sums = Sums(k, OperandTypes.plain(FLOAT32), self._tile)
            sums.add_products([channels[row] for row in rows], self._scratch.scores, length)
            with k.when(~is_first):
                for step, products in enumerate(sums.rows):
                    for j, product in enumerate(products):
                        product.value = k.fma(totals.vector(first + step, j * self._lanes), shrinking[j], product.value)
            for step, products in enumerate(sums.rows):
                for j, product in enumerate(products):
                    totals.store(first + step, j * self._lanes, value=product.value)

    def nan_offsets(self, keys: Index, adjuster: Adjuster, masked_rows_are_zero: bool) -> View:
        """What to add to each query's sums: NaN or 0.

        A softmax's whole row is NaN if a score is NaN or infinity, or if all are minus infinity. The result is then
        NaN too, unless the adjustment sets all of those weights to 0.
        """
        k = self._k
        offsets = k.local(FLOAT32, self._scratch.width)
        for j, variable in enumerate(self._totals):
            total = variable.value
            offset = k.variable(k.zeros(FLOAT32))
            is_sound = total >= 0 if masked_rows_are_zero else total > 0
            with k.when(~k.all(is_sound)), k.loop(1 if adjuster.is_identity else keys) as key:
                offset.value += k.select(is_sound, 0, adjuster.apply(total.like(math.nan), key, j))
            offsets.store(j * self._lanes, value=offset.value)
        return offsets

    def write(self, out: View, offsets: View) -> None:
        """Add the offsets to the sums, and transpose them into the result."""
        k = self._k
        lanes = self._lanes
        channels = out.shape[1]
        with k.loop(0, self._count, lanes) as query, k.loop(0, channels, lanes) as channel:
            offset = offsets.vector(query)
            rows = [k.minimum(channel + step, channels - 1) for step in range(lanes)]
            square = [self._scratch.sums.vector(row, query) + offset for row in rows]
            for step, line in enumerate(transpose_registers(square)):
                with k.when(query + step < self._count):
                    out.store(query + step, channel, value=line, count=channels - channel)


def _matrix(k: Builder, tensor: View, number: Value) -> View:
    """One of a tensor's matrices, by its row-major position among the batch axes."""
    return tensor[tuple(k.unravel(number, tensor.shape[:-2]))]


def _without_nan(weight: Value) -> Value:
    return weight.k.select(weight > 0, weight, 0)
