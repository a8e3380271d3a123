"""Chooses the passes that sort a tensor's entries, from their number, their keys and the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import Target, current_target
from tilewright.runtime.memory import CACHE_LINE
from tilewright.sizes.rounding import ceil_div

KEY_BITS = 63
MAX_FIELDS = 16
"""A kernel's code grows with the number of fields, so more than these are sorted in groups."""
SMALL_BYTES = 8 << 20
"""Writes all over a result of this size stay in L3, beside the input: most CPUs have 16 MB or more."""
ONE_TASK_SIZE = 400_000
"""On a matrix of fewer entries, a second thread gains nothing: it has to wake, and its cache is cold."""
FEW_ENTRIES = 1 << 16
"""One kernel sorts fewer COO entries than this. They are too few for two threads, and their keys fit L2."""

# Each bucket is a stream of writes to every array. At 40 million entries on Zen 3, scattering to 128, 256, 512 and
# 1024 buckets took 142, 160, 221 and 320 ms, while sorting the buckets took 103, 95, 90 and 80 ms.
_MAX_BUCKET_BITS = 8
# A digit's counters then take 128 kB, which L2 holds. That costs less than another pass.
_MAX_DIGIT_BITS = 15
_SAMPLES = 8
_SAMPLE_LENGTH = 256


class Passes(NamedTuple):
    """How a key's bits are split, from the top: the bucket's number, a digit for each pass, and bits already sorted."""

    bucket_bits: int
    digits: int
    digit_bits: int


def axes_to_sort(perm: Sequence[int], ordered_axes: int) -> int:
    """How many of the result's leading axes a stable sort must look at. The rest are in order among themselves."""
    count = len(perm)
    bound = ordered_axes
    while count and perm[count - 1] < bound:
        count -= 1
        bound = perm[count]
    return count


def field_width(size: int, dtype: np.dtype) -> int:
    return min(max(size - 1, 0).bit_length(), 8 * dtype.itemsize - 1)


def key_groups(widths: Sequence[int]) -> list[list[int]]:
    """The fields, in runs that each fit one key."""
    groups: list[list[int]] = [[]]
    for field, width in enumerate(widths):
        if len(groups[-1]) == MAX_FIELDS or sum(widths[other] for other in groups[-1]) + width > KEY_BITS:
            groups.append([])
        groups[-1].append(field)
    return groups


def suits_one_pass(keys: np.ndarray, buckets: int, arrays: int, result_bytes: int) -> bool:
    """Whether a counting sort by `keys`, straight into the result's arrays, writes to few enough places at a time."""
    return result_bytes <= SMALL_BYTES or streams_fit(buckets, arrays, current_target()) or is_clustered(keys)


def streams_fit(buckets: int, arrays: int, target: Target) -> bool:
    """Whether L2 holds the line that each bucket is filling in each array, and the line after it."""
    return 2 * buckets * arrays * CACHE_LINE <= target.l2_bytes


def is_clustered(keys: np.ndarray) -> bool:
    """Whether neighbouring entries go to neighbouring places, as in a band or a mesh, judging by a few samples."""
    length = min(_SAMPLE_LENGTH, len(keys))
    starts = np.arange(_SAMPLES) * ((len(keys) - length) // _SAMPLES)
    # Sixteen counters share a line.
    lines = np.sort(keys[starts[:, None] + np.arange(length)] >> 4, axis=1)
    return bool(np.count_nonzero(lines[:, 1:] != lines[:, :-1]) < lines.size // 2)


def choose_passes(entries: int, entry_bytes: int, sort_bits: int, most_bucket_bits: int, target: Target) -> Passes:
    """Choose buckets of half of L2 each, up to a limit on their number, and the fewest digits whose counters fit L2."""
    wanted = (ceil_div(entries * entry_bytes, target.l2_bytes // 2) - 1).bit_length()
    bucket_bits = min(wanted, _MAX_BUCKET_BITS, most_bucket_bits)
    # A pass costs as much for each counter as for each entry, so a small bucket gets a small digit.
    widest = min(_MAX_DIGIT_BITS, max(4, (entries >> bucket_bits).bit_length()))
    count = max(1, ceil_div(sort_bits - bucket_bits, widest))
    return Passes(bucket_bits, count, ceil_div(sort_bits - bucket_bits, count))
