"""Attention as one kernel call: which tile it takes, and how its operands must lie."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.jit import FLOAT32, RegisterTile, Target
from tilewright.kernels.elementwise.epilogue import EpilogueOperand, EpilogueOptions
from tilewright.kernels.products.attention import AttentionOptions, attention
from tilewright.kernels.products.attention_products import ROUNDED_BLOCK
from tilewright.routines.elementwise import copy, reordered
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.few_rows import are_few, attend_with_few_queries, swapped
from tilewright.routines.rounded_attention import NUMBER_FORMAT, gains_by_rounding, rounded_operands
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, typical

MOST_CHANNELS = 1024
"""The most channels in one head. With more, a panel would outgrow L2, and a sum would lose digits in float32."""

# A wider panel leaves no room in L1 for a block of scores beside it.
_MOST_VECTORS = 3
# From this many queries on, each key is read so often that a dense copy of the keys and the values pays.
_COPYING_QUERIES = 512
# A second tile is a second kernel to compile, so it has to save this share of the time.
_LEAST_SAVING = 0.03
# Batch axes are padded to this many, so that nearly all models share one kernel.
_BATCH_AXES = 2


def attend(
    planner: Planner,
    queries: Array,
    keys: Array,
    values: Array,
    out: Array,
    *,
    on_queries: Epilogue,
    on_scores: Epilogue,
    on_weights: Epilogue,
    masked_rows_are_zero: bool,
) -> None:
    """out = on_weights(softmax(on_scores(on_queries(queries) @ keys^T))) @ values, for each matrix of a batch.

    Each array is [batch..., token, channel], and `out` has contiguous channels. The operands of `on_scores` and
    `on_weights` are [batch..., key, query], and those of `on_queries` are single numbers. The batch axes may differ
    from one array to the next, but hold equally many matrices.
    """
    query_count, depth = queries.shape[-2:]
    if are_few(query_count):
        # The keys lie along the lanes here, so they take the place of the queries in the epilogues.
        by_query = [x._replace(operands=tuple(map(swapped, x.operands))) for x in (on_scores, on_weights)]
        epilogues = [bind_panel_epilogue(planner, epilogue, 0, keys.shape[-2]) for epilogue in (on_queries, *by_query)]
        arrays = (_with_contiguous(planner, queries, 1), keys, _with_contiguous(planner, values, 1), out)
        queries, keys, values, out = map(with_batch_axes, arrays)
        return attend_with_few_queries(planner, queries, keys, values, out, epilogues, masked_rows_are_zero)
    rounds = gains_by_rounding(planner, queries, values)
    if rounds or typical(query_count) >= _COPYING_QUERIES:
        keys = _with_contiguous(planner, keys, 1 if rounds else 2)
        values = _with_contiguous(planner, values, 1 if rounds else 2)
    queries = _with_contiguous(planner, queries, 1)
    queries, keys, values, out = map(with_batch_axes, (queries, keys, values, out))
    rounded = rounded_operands(planner, keys, values) if rounds else None
    for start, stop, tile in _split_queries(planner.target, query_count, depth, values.shape[-1], rounds):
        own_queries, own_out = (x.sliced(x.rank - 2, start, stop) for x in (queries, out))
        bound = [
            bind_panel_epilogue(planner, epilogue, start, stop) for epilogue in (on_queries, on_scores, on_weights)
        ]
        _call(planner, tile, own_queries, keys, values, own_out, bound, masked_rows_are_zero, rounded)


def _call(
    planner: Planner,
    tile: RegisterTile,
    queries: Array,
    keys: Array,
    values: Array,
    out: Array,
    bound: Sequence[tuple[EpilogueOptions, dict[str, Any]]],
    masked_rows_are_zero: bool,
    rounded: dict[str, Array] | None,
) -> None:
    target = planner.target
    lanes = planner.target.lanes(FLOAT32)
    query_count, depth = queries.shape[-2:]
    key_count, channels = values.shape[-2:]
    width = tile.vectors * lanes
    query_epilogue, query_operands = bound[0]
    score_epilogue, score_operands = bound[1]
    weight_epilogue, weight_operands = bound[2]
    ranks = (queries.rank, keys.rank, values.rank, out.rank)
    options = AttentionOptions(tile, ranks, query_epilogue, score_epilogue, weight_epilogue, masked_rows_are_zero)

    # The scores take half of L1, and are read once for each tile of the values' channels.
    block = target.l1_bytes // (2 * width * FLOAT32.itemsize) // tile.rows * tile.rows
    if rounded:
        options = options._replace(rounds=True)
        block = ROUNDED_BLOCK
    rows = {
        "queries": round_up(depth, lanes),
        "scores": round_up(block, tile.rows),
        "sums": round_up(channels, tile.rows),
    }
    panels = math.prod(out.shape[:-2]) * ceil_div(query_count, width)
    vector_cycles = typical(depth + channels) / target.timings.multiply_adds + target.timings.softmax_cycles
    each = planner.share(panels, typical(key_count) * tile.vectors * vector_cycles)
    planner.call(
        planner.kernel(attention, options),
        ceil_div(panels, each),
        queries=queries,
        **({"rounded": rounded} if rounded else {"keys": keys, "values": values}),
        out=out,
        on_queries=query_operands,
        on_scores=score_operands,
        on_weights=weight_operands,
        scratch={name: planner.scratch((count, width), FLOAT32) for name, count in rows.items()},
        each=each,
        panels=panels,
        block=block,
    )


def _split_queries(
    target: Target, queries: int, depth: int, channels: int, rounds: bool
) -> list[tuple[int, int, RegisterTile]]:
    """The start and stop of each call's queries, and its tile.

    A wide tile loads less for each multiply-add, and a narrow one wastes fewer lanes on the last panel. So the last
    panel may get a tile of its own.
    """
    fitting = NUMBER_FORMAT.tiles(target) if rounds else target.gemm_tiles
    tiles = [tile for tile in fitting if tile.vectors <= _MOST_VECTORS]

    def cycles(tile: RegisterTile, count: int) -> float:
        width = tile.vectors * target.lanes(FLOAT32)
        timings = target.timings
        padded = typical(count) + width / 2 if is_open(count) else round_up(typical(count), width)
        # A step of the inner loop also pays for about one multiply-add in loads and counting, for every three.
        step = (tile.rows * tile.vectors + (tile.rows + tile.vectors) / 3) / timings.multiply_adds
        steps = (typical(depth) + round_up(typical(channels), tile.rows)) / tile.rows
        return padded / width * (steps * step + tile.vectors * target.timings.softmax_cycles)

    def best_tile(count: int) -> RegisterTile:
        return min(tiles, key=lambda tile: cycles(tile, count))

    tile = best_tile(queries)
    widest = max(tiles, key=lambda tile: tile.vectors)
    if not is_open(queries):
        rest = int(queries) % (widest.vectors * target.lanes(FLOAT32))
        most = queries - rest
        last = best_tile(rest)
        if cycles(widest, most) + cycles(last, rest) < (1 - _LEAST_SAVING) * cycles(tile, queries):
            return [(0, most, widest), (most, queries, last)]
    return [(0, queries, tile)]


def bind_panel_epilogue(
    planner: Planner, epilogue: Epilogue, start: int, stop: int
) -> tuple[EpilogueOptions, dict[str, Any]]:
    """An epilogue's options, and the record of its operands for the queries from `start` to `stop`."""
    operands = []
    record = {}
    for number, operand in enumerate(epilogue.operands):
        by_query = operand.strides[-1:] not in ((), (0,)) and operand.shape[-1] != 1
        is_one_number = not any(operand.strides)
        if is_one_number:
            operand = operand.restrided((1, 1), (0, 0))
        else:
            operand = with_batch_axes(_with_contiguous(planner, operand, 1) if by_query else operand)
        if by_query:
            operand = operand.sliced(operand.rank - 1, start, stop)
        operands.append(
            EpilogueOperand(operand.dtype, by_row=not is_one_number, by_channel=by_query, rank=operand.rank)
        )
        record[f"operand{number}"] = operand
    return EpilogueOptions(epilogue.formula, tuple(operands)), record


def _with_contiguous(planner: Planner, x: Array, axes: int) -> Array:
    """`x`, copied unless its last axes are dense. What it repeats along any other axis is copied only once."""
    if x.restrided(x.shape[-axes:], x.strides[-axes:]).is_dense():
        return x
    outer = [size if stride else 1 for size, stride in zip(x.shape[:-axes], x.strides)]
    distinct = x.restrided((*outer, *x.shape[-axes:]), x.strides)
    if not x.is_constant or x.buffer.is_transient or is_open(*distinct.shape):
        return reordered(planner, distinct).broadcast(x.shape)
    dense = planner.prepare(distinct, "dense", distinct.shape, lambda planner, out: copy(planner, distinct, out))
    return dense.broadcast(x.shape)


def with_batch_axes(x: Array) -> Array:
    missing = max(_BATCH_AXES + 2 - x.rank, 0)
    return x.restrided((1,) * missing + x.shape, (0,) * missing + x.strides)
