"""A window of stride 2 as a shorter one of stride 1, whose channels come from each phase of the input."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.runtime.array import Array


class Phases(NamedTuple):
    starts: tuple[tuple[int, int], ...]
    """The first row and column of each phase."""
    starts_table: Array
    spans: Array
    """For each point of a patch, the first phase that it sums over, and how many."""
    terms: int
    """The number of phases that are summed, over all the points of a patch."""


@lru_cache(maxsize=256)
def phases_of(scheme: Scheme, taps: tuple[int, int], strides: tuple[int, int]) -> Phases:
    """The phases of a window. An odd kernel leaves the second phase a tap short, so the last point skips that phase.

    In this order the phases that any point needs are neighbours, so 3x3 takes 81 products for 16 outputs, and not 100.
    """
    starts = tuple(
        start for start in ((0, 1), (0, 0), (1, 0), (1, 1)) if all(np.less(start, np.minimum(strides, taps)))
    )
    spans = []
    for point in product(*map(range, scheme.patch)):
        axes = list(zip(point, scheme.patch, scheme.taps, taps, strides))
        needed = [
            all(
                at < patch - 1 or first + (run - 1) * stride < whole
                for first, (at, patch, run, whole, stride) in zip(start, axes)
            )
            for start in starts
        ]
        spans.append((needed.index(True), sum(needed)))
    return Phases(
        starts, Array.of(np.array(starts, np.int64)), Array.of(np.array(spans, np.int64)), sum(n for _, n in spans)
    )
