"""The whole transpose of a COO tensor that fits the cache, in one task.

Each entry becomes one word: its key, which is its indices in the result's order, above its position. Radix passes sort
the words, and the positions then say where each value comes from.
"""

from enum import IntFlag

import numpy as np

from tilewright.jit import INT32, INT64, Builder, Status, Value, View
from tilewright.kernels.loops import whole_and_ragged
from tilewright.kernels.sparse.entries import low_bits, pack, unpack
from tilewright.kernels.sparse.order import sorted_axes
from tilewright.kernels.sparse.scatter import clear, post_increment, running_sum

LEAST_DIGIT_BITS = 4
# A digit's counters then take 32 kB, which L1 holds.
_MOST_DIGIT_BITS = 13


class Facts(IntFlag):
    """What the kernel finds out on its way."""

    WAS_SORTED = 1
    HAS_REPEATS = 2


def transpose_few(k: Builder, index: np.dtype, payload: np.dtype, rank: int) -> None:
    """Sort one entry or more. `indices` holds one axis after the other, and `sizes` and `widths` are the result's.

    `order` is empty, or gets the position that each entry came from. `work` has three words for each entry, and one
    for each counter of the least digit. Its first word gets the `Facts`.
    """
    indices = k.tensor("indices", index, 1)
    values = k.tensor("values", payload, 1)
    out_indices = k.tensor("out_indices", index, 1)
    out_values = k.tensor("out_values", payload, 1)
    order = k.tensor("order", INT32, 1)
    work = k.tensor("work", INT64, 1)
    perm = k.sizes("perm", rank)
    sizes = k.sizes("sizes", rank)
    widths = k.sizes("widths", rank)
    position_bits = k.size("position_bits")
    entries = k.index(values.shape[0])
    indices = indices.restrided((rank, entries), (entries, 1))
    out_indices = out_indices.restrided((rank, entries), (entries, 1))
    halves = work.restrided((2, entries), (entries, 1))
    lanes = k.target.lanes(INT64)

    for strip_loop in whole_and_ragged(k, entries, lanes):
        with strip_loop as (start, count):
            fields = [indices.vector(axis, start, count=count, lanes=lanes).astype(INT64) for axis in perm]
            for field, size in zip(fields, sizes):
                k.fail_if(~k.all(field.within(size)), Status.BAD_INDEX)
            positions = k.lane_numbers(lanes).astype(INT64) + start
            halves.store(0, start, value=(pack(fields, widths) << position_bits) | positions, count=count)

    ordered = sorted_axes(k, indices, k.index(0), entries - 1).astype(INT64)
    first_bit = position_bits + _bits_in_order(k, perm, widths, ordered)
    counts = work.moved(2 * entries).as_line(INT32)
    words = _radix_sort(k, halves, counts, first_bit, position_bits + sum(widths), position_bits)

    for strip_loop in whole_and_ragged(k, entries, lanes):
        with strip_loop as (start, count):
            word = words.vector(start, count=count)
            for axis, field in enumerate(unpack(word >> position_bits, widths)):
                out_indices.store(axis, start, value=field.astype(index), count=count)
            with k.when(k.index(order.shape[0]) > 0):
                order.store(start, value=(word & low_bits(position_bits)).astype(INT32), count=count)

    previous_key = k.variable(-1)
    facts = k.variable(k.select(ordered >= rank, k.index(Facts.WAS_SORTED), 0))
    with k.loop(entries) as place:
        word = words.load(place)
        out_values.store(place, value=values.load(word & low_bits(position_bits)))
        key = word >> position_bits
        facts.value |= k.select(key.equals(previous_key.value), k.index(Facts.HAS_REPEATS), 0)
        previous_key.value = key
    work.store(0, value=facts.value)


def _bits_in_order(k: Builder, perm: tuple[Value, ...], widths: tuple[Value, ...], ordered_axes: Value) -> Value:
    """The bits of the key's last fields that a stable sort may leave out, by the rule of `schedule.axes_to_sort`."""
    bits = k.index(0)
    bound = ordered_axes
    for axis, width in zip(reversed(perm), reversed(widths)):
        is_in_order = axis < bound
        bits = bits + k.select(is_in_order, width, 0)
        bound = k.select(is_in_order, axis, 0)
    return bits


def _radix_sort(k: Builder, halves: View, counts: View, first_bit: Value, stop_bit: Value, entry_bits: Value) -> View:
    """Sort the words in halves[0] by a range of their bits, and give the half that they end in."""
    entries = halves.shape[1]
    # A pass costs as much for each counter as for each entry, so few entries get small digits.
    widest = k.minimum(k.maximum(entry_bits, LEAST_DIGIT_BITS), _MOST_DIGIT_BITS)
    passes = (stop_bit - first_bit + widest - 1) // widest
    with k.loop(passes) as number:
        digit_bits = (stop_bit - first_bit + passes - 1) // passes
        lowest = first_bit + number * digit_bits
        mask = low_bits(digit_bits)
        source = halves[number & 1]
        destination = halves[(number + 1) & 1]
        clear(k, counts, mask + 1)
        with k.loop(entries) as position:
            post_increment(counts, (source.load(position) >> lowest) & mask)
        running_sum(k, counts, mask + 1)
        with k.loop(entries) as position:
            word = source.load(position)
            destination.store(post_increment(counts, (word >> lowest) & mask), value=word)
    return halves[passes & 1]
