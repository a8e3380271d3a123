"""Looks up a vector of bytes in a table of 256 bytes."""

from tilewright.jit.builder import Builder
from tilewright.jit.value import FLOAT32, INT32, INT64, UINT8, Value
from tilewright.jit.view import View

_WORDS = 64


def look_up(k: Builder, table: Value, levels: Value) -> Value:
    """table[levels], where `table` was loaded from a view of the type `TABLE`."""
    entries = View(k, table.ref, UINT8, (256,), (1,))
    if not (k.target.instructions.is_x86 and k.target.vector_bytes >= 32 and levels.lanes == k.target.lanes(INT32)):
        result = levels
        for lane in range(levels.lanes):
            result = result.with_lane(lane, entries.load(levels.lane(lane).astype(INT64)))
        return result
    # Gather instructions are slow on most CPUs. Permutes find each level's word of four entries, and a shift its byte.
    index = levels.astype(INT32)
    words = _permuted(k, entries.as_line(INT32), index >> 2, first=0, count=_WORDS)
    return (words >> ((index & 3) << 3)).astype(UINT8)


def _permuted(k: Builder, words: View, index: Value, first: int, count: int) -> Value:
    """words[first + index % count]. One permute reaches 32 words in AVX-512, and 8 in AVX2."""
    if (index.lanes, count) == (16, 32):
        low = words.vector(first)
        high = words.vector(first + 16)
        return k.call("llvm.x86.avx512.vpermi2var.d.512", [low, index, high], INT32, 16)
    if (index.lanes, count) == (8, 8):
        return k.call("llvm.x86.avx2.permd", [words.vector(first), index], INT32, 8)
    half = count // 2
    lower, upper = (_permuted(k, words, index, start, half) for start in (first, first + half))
    # A blend goes by the sign bit, so the bit that picks the half is moved there.
    is_upper = (index << (32 - half.bit_length())) < 0
    return k.select(is_upper, upper.reinterpret(FLOAT32), lower.reinterpret(FLOAT32)).reinterpret(INT32)
