"""Attention under `precision="fast"`: where int16 gains, and the call that rounds the keys and the values."""

import math

from tilewright.jit import FLOAT32, INT16
from tilewright.kernels.products.attention_products import ROUNDED_BLOCK, round_keys_and_values
from tilewright.routines.formats.scaled_int16 import WORTH_ROUNDING, ScaledInt16
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import minimum, typical

NUMBER_FORMAT = ScaledInt16(FLOAT32)


def gains_by_rounding(planner: Planner, queries: Array, values: Array) -> bool:
    """Whether int16 is allowed, and is estimated to be faster. Few queries do not pay for rounding the keys."""
    query_count, depth, key_count, channels = typical((*queries.shape[-2:], *values.shape[-2:]))
    if planner.settings.precision != "fast" or not planner.optimistic or not depth * key_count * channels:
        return False
    target = planner.target
    timings = target.timings
    vectors = ceil_div(query_count, target.lanes(FLOAT32))
    score_vectors = vectors * key_count
    floats = score_vectors * ((depth + channels) / timings.multiply_adds + timings.softmax_cycles)

    steps = (depth + channels) / NUMBER_FORMAT.types.terms
    # A score is finished and its weight is rounded, and each block finishes every channel.
    finished = 2 * score_vectors + vectors * channels * ceil_div(key_count, ROUNDED_BLOCK)
    integers = score_vectors * (steps * NUMBER_FORMAT.multiply_cycles(target) + timings.softmax_cycles)
    integers += finished * (NUMBER_FORMAT.finishing_cycles(target) - timings.finishing_cycles)
    rounding_queries = NUMBER_FORMAT.encoding_cycles(target, query_count * depth)
    rounding_keys = key_count * _key_cycles(planner, depth, channels)
    integers += rounding_queries + rounding_keys
    return integers * WORTH_ROUNDING < floats


def rounded_operands(planner: Planner, keys: Array, values: Array) -> dict[str, Array]:
    """Round [batch..., key, channel], and give the fields of the kernels' `RoundedOperands`."""
    planner.step.precision = NUMBER_FORMAT.name
    lanes = planner.target.lanes(FLOAT32)
    matrices = math.prod(keys.shape[:-2])
    key_count, depth = keys.shape[-2:]
    channels = values.shape[-1]
    blocks = ceil_div(key_count, ROUNDED_BLOCK)
    panel_shape = NUMBER_FORMAT.panel_shape(minimum(key_count, ROUNDED_BLOCK), round_up(channels, lanes))
    rounded = {
        "keys": planner.empty((matrices, key_count, round_up(depth, lanes)), INT16),
        "key_scales": planner.empty((matrices, key_count), FLOAT32),
        "values": planner.empty((matrices, blocks, *panel_shape), INT16),
        "value_lengths": planner.empty((matrices, key_count), FLOAT32),
    }
    block_keys = min(typical(key_count), ROUNDED_BLOCK)
    each = planner.share(matrices * blocks, block_keys * _key_cycles(planner, typical(depth), typical(channels)))
    planner.call(
        planner.kernel(round_keys_and_values, keys.rank, values.rank),
        ceil_div(matrices * blocks, each),
        keys=keys,
        values=values,
        rounded=rounded,
        each=each,
    )
    return rounded


def _key_cycles(planner: Planner, depth: int, channels: int) -> float:
    """The time to round one key and its value."""
    target = planner.target
    return NUMBER_FORMAT.conversion_cycles(target, depth + channels) + NUMBER_FORMAT.encoding_cycles(target, channels)
