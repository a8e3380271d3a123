"""Looks up bytes in a table of 256. Gathers are slow on most CPUs, so permutes do it, a whole vector at a time."""

from collections.abc import Callable

from tilewright.jit.builder import Builder
from tilewright.jit.value import INT8, INT64, UINT8, UINT16, Value, joined, split
from tilewright.jit.view import View


def look_up(k: Builder, table: Value, levels: Value) -> Value:
    """table[levels], where `table` was loaded from a view of the type `TABLE`."""
    entries = View(k, table.ref, UINT8, (256,), (1,))
    method = _method(k)
    if method is None or levels.lanes == 1:
        return _by_lane(entries, levels)
    lanes = k.target.lanes(UINT8)
    if levels.lanes >= lanes:
        return joined([method(k, entries, vector) for vector in split(levels, lanes)])
    whole = levels.shuffle([lane % levels.lanes for lane in range(lanes)])
    return method(k, entries, whole).shuffle(list(range(levels.lanes)))


def _method(k: Builder) -> Callable[[Builder, View, Value], Value] | None:
    if k.target.instructions.is_arm:
        return _by_quarters
    return {64: _by_pairs, 32: _by_rows}.get(k.target.vector_bytes)


def _by_lane(entries: View, levels: Value) -> Value:
    if levels.lanes == 1:
        return entries.load(levels.astype(INT64))
    result = levels
    for lane in range(levels.lanes):
        result = result.with_lane(lane, entries.load(levels.lane(lane).astype(INT64)))
    return result


def _by_pairs(k: Builder, entries: View, levels: Value) -> Value:
    """AVX-512 permutes 64 pairs of entries, which is half of the table. A byte shuffle then picks from each pair."""
    pairs = [entries.as_line(UINT16).vector(first) for first in range(0, 128, 32)]
    words = levels.reinterpret(UINT16)
    lane_numbers = k.lane_numbers(levels.lanes).astype(UINT8)
    place = (levels & 1) | (lane_numbers & 14)

    def half(own: list[Value], index: Value) -> Value:
        low, high = own
        found = k.call("llvm.x86.avx512.vpermi2var.hi.512", [low, index, high], UINT16, words.lanes)
        return k.call("llvm.x86.avx512.pshuf.b.512", [found.reinterpret(UINT8), place], UINT8, levels.lanes)

    is_even = (lane_numbers & 1).equals(0)
    lower, upper = (k.select(is_even, half(own, words >> 1), half(own, words >> 9)) for own in (pairs[:2], pairs[2:]))
    return _by_top_bit(k, levels, lower, upper)


def _by_rows(k: Builder, entries: View, levels: Value) -> Value:
    """AVX2 shuffles a row of 16 entries, and gives 0 where an index has its top bit set. Blends then pick the row."""

    def row(number: int, index: Value) -> Value:
        twice = entries.vector(16 * number, lanes=16).shuffle(list(range(16)) * 2)
        return k.call("llvm.x86.avx2.pshuf.b", [twice, index], UINT8, levels.lanes)

    def among(first: int, count: int) -> Value:
        if count == 1:
            return row(first, levels) | row(first + 8, levels ^ 0x80)
        half = count // 2
        deciding = (levels.reinterpret(UINT16) << (4 - half.bit_length())).reinterpret(UINT8)
        return _by_top_bit(k, deciding, among(first, half), among(first + half, half))

    return among(0, 8)


def _by_quarters(k: Builder, entries: View, levels: Value) -> Value:
    """NEON looks up 64 entries, and leaves a lane as it is if its index lies beyond them."""
    result = levels
    for first in range(0, 256, 64):
        quarter = [entries.vector(start) for start in range(first, first + 64, 16)]
        result = k.call("llvm.aarch64.neon.tbx4.v16i8", [result, *quarter, levels - first], UINT8, levels.lanes)
    return result


def _by_top_bit(k: Builder, deciding: Value, if_clear: Value, if_set: Value) -> Value:
    return k.select(deciding.reinterpret(INT8) < 0, if_set, if_clear)
