"""Attention between quantisers as one op. The pass `join_integer_attention` makes it, once the shapes are known."""

from typing import NamedTuple

from tilewright.jit import FLOAT32
from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.attention import AttentionEpilogue, by_token
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.integer_attention import QuantisedMatrices, attend_in_integers
from tilewright.runtime.array import Array, Shape


class AttentionOperand(NamedTuple):
    """How an input of uint8 levels is read. It is [..., token, channel], or the other way round if it is transposed."""

    zero_point: int
    is_transposed: bool


class IntegerAttention(Operator):
    """quantised(softmax(on_scores(queries @ keys^T))) @ values, where each product is an `IntegerMatMul`'s.

    The input after the values is the scale of the softmax's quantiser. The further ones are operands of `on_scores`.
    """

    batch: Shape
    queries: AttentionOperand
    keys: AttentionOperand
    values: AttentionOperand
    weights_zero_point: int
    result_order: Shape
    """The result's axes as they lie in memory, with the channels last."""
    on_scores: AttentionEpilogue

    takes_epilogue = True

    def infer(self, queries: Spec, keys: Spec, values: Spec, weight_scale: Spec, *operands: Spec) -> Spec:
        query_count = queries.shape[-1 if self.queries.is_transposed else -2]
        channels = values.shape[-2 if self.values.is_transposed else -1]
        return Spec(FLOAT32, (*self.batch, query_count, channels))

    def lower(
        self, site: Site, queries: Array, keys: Array, values: Array, weight_scale: Array, *operands: Array
    ) -> Array:
        def matrices(levels: Array, operand: AttentionOperand) -> QuantisedMatrices:
            return QuantisedMatrices(by_token(levels, operand.is_transposed, self.batch), operand.zero_point)

        result = site.output(self.result_order)
        attend_in_integers(
            site.planner,
            matrices(queries, self.queries),
            matrices(keys, self.keys),
            matrices(values, self.values),
            result,
            self.result_order,
            weight_scale=weight_scale,
            weights_zero_point=self.weights_zero_point,
            on_scores=self.on_scores.with_arrays(site.planner, iter(operands)),
            epilogue=site.epilogue.after(Formula.of("cast", 1, FLOAT32)),
        )
        return result
