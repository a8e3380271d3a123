"""Attention between quantisers as two kernel calls: one packs the keys and the values, and one does the rest."""

import math
from typing import NamedTuple

from tilewright.jit import FLOAT32, INT32, UINT8, Target, products
from tilewright.kernels.products.integer_attention import (
    IntegerAttentionOptions,
    integer_attention,
    left_type,
    pack_keys_and_values,
)
from tilewright.routines.attention import bind_panel_epilogue, with_batch_axes
from tilewright.routines.elementwise import with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.formats.base import NumberFormat
from tilewright.routines.formats.bytes import Bytes
from tilewright.routines.formats.widened_bytes import WidenedBytes
from tilewright.routines.tiling import MANY_ROWS, choose_tiling
from tilewright.runtime.array import Array, Shape, dense_strides
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, typical

# Two vectors of queries keep the multipliers busy, and their scores with 1,500 keys take under 200 KB.
_QUERY_VECTORS = 2


class QuantisedMatrices(NamedTuple):
    """Levels of uint8 as [batch..., token, channel], and their zero point."""

    levels: Array
    zero_point: int


def attend_in_integers(
    planner: Planner,
    queries: QuantisedMatrices,
    keys: QuantisedMatrices,
    values: QuantisedMatrices,
    out: Array,
    order: Shape,
    *,
    weight_scale: Array,
    weights_zero_point: int,
    on_scores: Epilogue,
    epilogue: Epilogue,
) -> None:
    """out = epilogue(quantised(softmax(on_scores(queries @ keys^T))) @ values), with `out` dense in `order`.

    All four have the same batch axes. The operands of `on_scores` are [batch..., key, query].
    """
    target = planner.target
    number_format = _number_format(target)
    types = number_format.types
    lanes = target.lanes(INT32)
    zero_points = {
        "queries": queries.zero_point,
        "keys": keys.zero_point,
        "weights": weights_zero_point,
        "values": values.zero_point,
    }
    query_levels, key_levels, value_levels = (
        with_batch_axes(with_rows(planner, x.levels)) for x in (queries, keys, values)
    )
    *batch, query_count, depth = query_levels.shape
    key_count, channels = value_levels.shape[-2:]
    width = (_QUERY_VECTORS if typical(query_count) > lanes else 1) * lanes
    scoring = choose_tiling(target, number_format, MANY_ROWS, width, width=width)
    mixing = choose_tiling(target, number_format, width, channels)
    packed = _pack(planner, number_format, key_levels, value_levels, mixing.width, zero_points)

    score_options, score_operands = bind_panel_epilogue(planner, on_scores, 0, query_count)
    sources = (query_levels, *score_operands.values())
    out_options, arguments = epilogue.transposed(out.shape, order).bind(planner, out.transposed(order), *sources)
    row_steps = dense_strides(out.shape[:-1], order[:-1])
    is_ragged = is_open(channels) or channels % mixing.width != 0
    rank = query_levels.rank
    options = IntegerAttentionOptions(types, rank, scoring.tile, mixing.tile, is_ragged, score_options, out_options)

    panels = math.prod(batch) * ceil_div(query_count, width)
    product_cycles = typical(depth + channels) / types.terms * number_format.multiply_cycles(target)
    each = planner.share(panels, typical(key_count) * width / lanes * (product_cycles + target.timings.softmax_cycles))
    planner.call(
        planner.kernel(integer_attention, options),
        ceil_div(panels, each),
        queries=query_levels,
        packed=packed,
        zero_points=zero_points,
        weight_scale=weight_scale.view((1,)),
        on_scores=score_operands,
        out_rows={"first": 0, "steps": (0,) * (rank - out.rank) + tuple(row_steps)},
        scratch={
            "queries": planner.scratch((round_up(depth, lanes * types.terms), width), types.weights),
            "scores": planner.scratch((round_up(key_count, scoring.tile.rows), width), FLOAT32),
            "weights": planner.scratch((round_up(key_count, types.terms), width), left_type(types)),
        },
        each=each,
        **arguments,
    )
    planner.step.algorithm = "attention"
    planner.step.precision = number_format.name
    planner.step.flops = 2 * math.prod(batch) * query_count * key_count * (depth + channels)


def _number_format(target: Target) -> NumberFormat:
    """Both operands are activations, whose bytes would often saturate without an instruction for dot products."""
    return Bytes(UINT8, products.byte_products(target)) if products.has_dot_products(target) else WidenedBytes(UINT8)


def _pack(
    planner: Planner, number_format: NumberFormat, keys: Array, values: Array, width: int, zero_points: dict[str, int]
) -> dict[str, Array]:
    """Pack the keys, and the values in panels of `width` channels. The result is the kernel's record `packed`."""
    types = number_format.types
    lanes = planner.target.lanes(INT32)
    *batch, key_count, depth = keys.shape
    matrices = math.prod(batch)
    panels = ceil_div(values.shape[-1], width)
    packed = {
        "keys": planner.empty((matrices, key_count, round_up(depth, lanes)), left_type(types)),
        "key_terms": planner.empty((matrices, key_count), INT32),
        "values": planner.empty((matrices, panels, round_up(key_count, types.terms), width), types.weights),
        "value_terms": planner.empty((matrices, panels * width), INT32),
    }
    each = planner.share(matrices, number_format.encoding_cycles(planner.target, typical(key_count * (depth + width))))
    planner.call(
        planner.kernel(pack_keys_and_values, types, keys.rank),
        ceil_div(matrices, each),
        keys=keys,
        values=values,
        packed=packed,
        zero_points=zero_points,
        each=each,
    )
    return packed
