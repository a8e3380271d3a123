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

from tilewright.jit import FLOAT32, Builder, Index, RegisterTile, Value, View
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.elementwise.reorder import transpose_registers
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import pieces, share
from tilewright.kernels.products.attention_products import FloatProducts, RoundedProducts, matrix_of
from tilewright.kernels.products.gemm import tiles


class AttentionOptions(NamedTuple):
    tile: RegisterTile
    ranks: tuple[int, ...]
    """The ranks of the queries, keys, values and result. Their batch axes hold equally many matrices."""
    on_queries: EpilogueOptions
    on_scores: EpilogueOptions
    on_weights: EpilogueOptions
    """Meets the weights before their final total is known, so it may only scale them or set them to 0."""
    masked_rows_are_zero: bool
    """Whether a query whose scores are all minus infinity gets weights of 0, and not NaN."""
    rounds: bool = False
    """Whether both products multiply int16. The keys and values then come from `round_keys_and_values`."""


class PanelEpilogue:
    """Applies an epilogue to a panel's vectors. It is a record, with the fields `operand0`, `operand1` and so on.

    An operand is [batch..., key, query]: the keys are the epilogue's rows, and the queries are its channels.
    """

    def __init__(self, k: Builder, options: EpilogueOptions) -> None:
        self._k = k
        self._options = options
        self._tensors = [
            k.tensor(f"operand{number}", operand.dtype, operand.rank, contiguous=operand.by_channel)
            for number, operand in enumerate(options.operands)
        ]
        self.is_identity = not options.formula.terms

    def move_to(self, matrix: Value, first_query: Value, queries: Value) -> None:
        """Read the operands of this panel from now on."""
        self._matrices = [matrix_of(self._k, tensor, matrix) for tensor in self._tensors]
        self._first_query = first_query
        self._queries = queries

    def apply(self, value: Value, key: Index, vector: Index) -> Value:
        inputs = [value]
        skipped = vector * value.lanes
        for matrix, operand in zip(self._matrices, self._options.operands):
            row = key if operand.by_row else 0
            if operand.by_channel:
                count = self._queries - skipped
                inputs.append(matrix.vector(row, self._first_query + skipped, count=count, lanes=value.lanes))
            else:
                inputs.append(matrix.broadcast(row, 0, lanes=value.lanes))
        return self._options.formula.evaluate(VectorMath(self._k), inputs)


def attention(k: Builder, options: AttentionOptions) -> None:
    """out = weights @ values, where weights = on_weights(softmax(on_scores(on_queries(queries) @ keys^T))).

    A task takes `each` of all the matrices' `panels` of queries, and visits `block` keys at a time.
    """
    query_rank, key_rank, value_rank, out_rank = options.ranks
    queries = k.tensor("queries", FLOAT32, query_rank)
    out = k.tensor("out", FLOAT32, out_rank)
    products = (
        RoundedProducts(k, options.tile) if options.rounds else FloatProducts(k, options.tile, key_rank, value_rank)
    )
    on_queries = k.record("on_queries", PanelEpilogue, options.on_queries)
    on_scores = k.record("on_scores", PanelEpilogue, options.on_scores)
    on_weights = k.record("on_weights", PanelEpilogue, options.on_weights)
    scratch = k.record("scratch", Scratch, options.tile)
    each = k.size("each")
    panels = k.size("panels")
    block = k.size("block")

    width = scratch.width
    query_count = queries.shape[-2]
    key_count = products.key_count
    with k.loop(*share(k, k.task, each, panels)) as number:
        matrix, position = k.unravel(number, (0, pieces(query_count, width)))
        first_query = position * width
        count = k.minimum(query_count - first_query, width)
        for epilogue in (on_queries, on_scores, on_weights):
            epilogue.move_to(matrix, first_query, count)
        products.move_to(matrix)

        panel = _Panel(k, options.tile, scratch, products, count, out.shape[-1])
        panel.pack_queries(matrix_of(k, queries, matrix).shifted(first_query), on_queries)
        with k.loop(0, key_count, block) as first_key:
            length = k.minimum(key_count - first_key, block)
            largest = panel.score(first_key, length, on_scores)
            shrinking, factors = panel.exponentiate(largest, length)
            panel.normalise(factors, first_key, length, on_weights)
            panel.mix(first_key, length, shrinking)
        offsets = panel.nan_offsets(key_count, on_weights, options.masked_rows_are_zero)
        panel.write(matrix_of(k, out, matrix).shifted(first_query), offsets)


class Scratch:
    """A record of three matrices that are as wide as a panel. Their rows are padded to a whole tile or vector."""

    def __init__(self, k: Builder, tile: RegisterTile) -> None:
        self.width = tile.vectors * k.target.lanes(FLOAT32)
        views = [k.scratch(name, FLOAT32, 2) for name in ("queries", "scores", "sums")]
        self.queries, self.scores, self.sums = (
            view.restrided((view.shape[0], self.width), (self.width, 1)) for view in views
        )


class _Panel:
    """The stages of one panel of `count` queries. A list of values has one for each vector of the tile."""

    def __init__(
        self,
        k: Builder,
        tile: RegisterTile,
        scratch: Scratch,
        products: FloatProducts | RoundedProducts,
        count: Value,
        channels: Index,
    ) -> None:
        self._k = k
        self._tile = tile
        self._scratch = scratch
        self._products = products
        self._count = count
        self._channels = k.index(channels)
        self._lanes = k.target.lanes(FLOAT32)
        self._math = VectorMath(k)
        self._largest = [k.variable(k.constant(-math.inf, FLOAT32, self._lanes)) for _ in range(tile.vectors)]
        self._totals = [k.variable(k.zeros(FLOAT32)) for _ in range(tile.vectors)]

    def pack_queries(self, queries: View, epilogue: PanelEpilogue) -> None:
        """Transpose the queries into the scratch. Lanes past the last query repeat it."""
        k = self._k
        lanes = self._lanes
        depth = queries.shape[1]
        with k.loop(0, self._scratch.width, lanes) as query, k.loop(0, depth, lanes) as channel:
            rows = [k.minimum(query + step, self._count - 1) for step in range(lanes)]
            square = [queries.vector(row, channel, count=depth - channel) for row in rows]
            for step, line in enumerate(transpose_registers(square)):
                self._scratch.queries.store(channel + step, query, value=epilogue.apply(line, 0, 0))
        self._products.take_queries(self._scratch.queries, depth)

    def score(self, first_key: Value, length: Value, epilogue: PanelEpilogue) -> list[Value]:
        """Store the scores of a block of keys, and give each query's largest so far, leaving out NaN."""
        k = self._k
        largest = [self._k.variable(each.value) for each in self._largest]
        with tiles(k, self._tile, length) as (first, rows):
            scores = self._products.scores([first_key + row for row in rows])
            for step, (row, products) in enumerate(zip(rows, scores)):
                for j, product in enumerate(products):
                    score = epilogue.apply(product, first_key + row, j)
                    self._scratch.scores.store(first + step, j * self._lanes, value=score)
                    largest[j].value = k.maximum(largest[j].value, score)
        return [each.value for each in largest]

    def exponentiate(self, largest: Sequence[Value], length: Value) -> tuple[list[Value], list[Value]]:
        """Turn a block's scores into exponentials, and add those to the totals.

        The results are the factors that the earlier blocks' sums shrink by, and the factors that normalise this block.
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

    def normalise(self, factors: Sequence[Value], first_key: Value, length: Value, epilogue: PanelEpilogue) -> None:
        """Turn a block's exponentials into weights."""
        scores = self._scratch.scores

        def weight(row: Value, j: int) -> Value:
            value = scores.vector(row, j * self._lanes) * factors[j]
            # The epilogue may remove a NaN row. Its total remembers the NaN, for `nan_offsets`.
            return value if epilogue.is_identity else epilogue.apply(_without_nan(value), first_key + row, j)

        self._products.store_weights(weight, first_key, length, scores)

    def mix(self, first_key: Value, length: Value, shrinking: Sequence[Value]) -> None:
        """Add a block's weighted values to the sums, which have one row for each channel of the values."""
        k = self._k
        totals = self._scratch.sums
        with tiles(k, self._tile, self._channels) as (first, rows):
            sums = [list(map(k.variable, row)) for row in self._products.mixed(first_key, length, rows)]
            with k.when(first_key > 0):
                for step, products in enumerate(sums):
                    for j, product in enumerate(products):
                        product.value = k.fma(totals.vector(first + step, j * self._lanes), shrinking[j], product.value)
            for step, products in enumerate(sums):
                for j, product in enumerate(products):
                    totals.store(first + step, j * self._lanes, value=product.value)

    def nan_offsets(self, keys: Index, epilogue: PanelEpilogue, masked_rows_are_zero: bool) -> View:
        """What to add to each query's sums: NaN or 0.

        A softmax's whole row is NaN if a score is NaN or infinity, or if all are minus infinity. The result is then
        NaN too, unless the epilogue sets all of those weights to 0.
        """
        k = self._k
        offsets = k.local(FLOAT32, self._scratch.width)
        for j, variable in enumerate(self._totals):
            total = variable.value
            offset = k.variable(k.zeros(FLOAT32))
            is_sound = total >= 0 if masked_rows_are_zero else total > 0
            with k.when(~k.all(is_sound)), k.loop(1 if epilogue.is_identity else keys) as key:
                offset.value += k.select(is_sound, 0, epilogue.apply(total.like(math.nan), key, j))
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


def _without_nan(weight: Value) -> Value:
    return weight.k.select(weight > 0, weight, 0)
