"""Attention as one op. No front end gives it: the pass `join_attention` makes it, once the shapes are known."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.kernels.elementwise.formula import IDENTITY, Formula
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.attention import attend
from tilewright.routines.elementwise import reshaped
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.few_rows import swapped
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner


class OperandView(NamedTuple):
    """How an operand of an epilogue, such as a mask, meets the scores: in `shape`, broadcast to `broadcast_shape`."""

    shape: Shape
    broadcast_shape: Shape
    keys_last: bool
    """Whether the broadcast operand is [..., query, key], and not [..., key, query]."""


class AttentionEpilogue(NamedTuple):
    """An `Epilogue` whose operands are still inputs of the op, and not yet arrays."""

    formula: Formula = IDENTITY
    operands: tuple[OperandView, ...] = ()

    def with_arrays(self, planner: Planner, arrays: Iterator[Array]) -> Epilogue:
        """The epilogue that takes the next of the `arrays` as its operands, each seen as [..., key, query]."""
        operands = []
        for view in self.operands:
            x = reshaped(planner, next(arrays), view.shape).broadcast(view.broadcast_shape)
            operands.append(swapped(x) if view.keys_last else x)
        return Epilogue(self.formula, tuple(operands))


class Attention(Operator):
    """on_weights(softmax(on_scores(on_queries(queries) @ keys^T))) @ values, for each matrix of a batch.

    The queries, keys, values and result are [batch..., token, channel], or [batch..., channel, token] where they are
    transposed. The further inputs are the operands of the three epilogues, in order.
    """

    scores_batch: Shape
    """The batch axes that the queries and the keys broadcast to."""
    result_batch: Shape
    """The batch axes that the values broadcast to. They hold as many matrices as `scores_batch`."""
    transpose_queries: bool
    transpose_keys: bool
    transpose_values: bool
    transpose_result: bool
    result_order: Shape
    """The result's axes as they lie in memory, with the channels last."""
    on_queries: AttentionEpilogue
    """Scales the queries by single numbers."""
    on_scores: AttentionEpilogue
    on_weights: AttentionEpilogue
    """Meets the weights before their total is known, so it may only scale them or set them to 0."""
    masked_rows_are_zero: bool
    """Whether a query whose scores are all minus infinity gets weights of 0, and not NaN."""

    def infer(self, queries: Spec, keys: Spec, values: Spec, *operands: Spec) -> Spec:
        query_count = queries.shape[-1 if self.transpose_queries else -2]
        channels = values.shape[-2 if self.transpose_values else -1]
        matrix = (channels, query_count) if self.transpose_result else (query_count, channels)
        return Spec(values.dtype, (*self.result_batch, *matrix))

    def lower(self, site: Site, queries: Array, keys: Array, values: Array, *operands: Array) -> Array:
        planner = site.planner
        queries = by_token(queries, self.transpose_queries, self.scores_batch)
        keys = by_token(keys, self.transpose_keys, self.scores_batch)
        values = by_token(values, self.transpose_values, self.result_batch)
        result = site.output(self.result_order)

        planner.step.algorithm = "attention"
        score_count = math.prod(queries.shape[:-1]) * keys.shape[-2]
        planner.step.flops = 2 * score_count * (keys.shape[-1] + values.shape[-1])
        arrays = iter(operands)
        attend(
            planner,
            queries,
            keys,
            values,
            swapped(result) if self.transpose_result else result,
            on_queries=self.on_queries.with_arrays(planner, arrays),
            on_scores=self.on_scores.with_arrays(planner, arrays),
            on_weights=self.on_weights.with_arrays(planner, arrays),
            masked_rows_are_zero=self.masked_rows_are_zero,
        )
        return result


def by_token(x: Array, is_transposed: bool, batch: Shape) -> Array:
    """`x` as [*batch, token, channel]. With more batch axes, as `share_keys` gives them, it needs no broadcast."""
    x = swapped(x) if is_transposed else x
    return x if x.rank - 2 > len(batch) else x.broadcast((*batch, *x.shape[-2:]))
