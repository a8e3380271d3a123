"""Hashes pieces of memory at the speed of reading them, with NH, the universal hash of UMAC (RFC 4418)."""

import numpy as np

from tilewright.jit import INT64, UINT8, Builder, Value
from tilewright.kernels.loops import share, whole_and_ragged

UINT32 = np.dtype(np.uint32)
UINT64 = np.dtype(np.uint64)

# A cache line, whatever the target's vectors hold, so that each step has one prefetch.
_STRIP_BYTES = 64
# Of 0 to 4 KiB, this read main memory fastest on a Zen 3: a fifth faster than with no prefetch.
_PREFETCH_BYTES = 1024


def hash_pieces(k: Builder, key_count: int) -> None:
    """hashes[piece, n] = sum over i of (x[2i] + keys[n, 2i]) * (x[2i + 1] + keys[n, 2i + 1])

    x is the piece as 32-bit words, padded with zeros to whole strips. The factors wrap at 32 bits, and the sum at 64.
    A row of `pieces` is an address and a number of bytes, which is at most that of a key. A task takes `each` pieces.
    """
    pieces = k.tensor("pieces", INT64, 2)
    keys = k.tensor("keys", UINT32, 2)
    hashes = k.tensor("hashes", UINT64, 2)
    each = k.size("each")
    with k.loop(*share(k, k.task, each, pieces.shape[0])) as piece:
        data = k.memory(pieces.load(piece, 0)).as_line(UINT8)
        sums = [k.variable(k.constant(0, UINT64, _STRIP_BYTES // 8)) for _ in range(key_count)]
        for strip_loop in whole_and_ragged(k, pieces.load(piece, 1), _STRIP_BYTES):
            with strip_loop as (start, count):
                data.prefetch(start + _PREFETCH_BYTES, level=1)
                words = data.vector(start, count=count, lanes=_STRIP_BYTES).reinterpret(UINT32)
                for number, total in enumerate(sums):
                    total.value += _products_of_pairs(words + keys.vector(number, start >> 2, lanes=words.lanes))
        for number, total in enumerate(sums):
            hashes.store(piece, number, value=k.sum_of_lanes(total.value))


def _products_of_pairs(words: Value) -> Value:
    """Each even 32-bit lane times the next one, in 64 bits."""
    pairs = words.reinterpret(UINT64)
    return (pairs & 0xFFFFFFFF) * (pairs >> 32)
