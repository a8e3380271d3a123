"""Finds the parts of an output that differ far in size, such as a detector's boxes and its scores.

An error that ruins the scores is lost in the root mean square of the whole, so each part is measured by itself too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Boxes are hundreds of times as large as scores. Ordinary channels leave no such gap among their peaks.
_LEAST_GAP = 8
# With fewer values at each position, a gap may be chance.
_LEAST_VALUES = 8
_MOST_RUNS_SHOWN = 3


class Part(NamedTuple):
    """Some positions along one axis of an output."""

    axis: int
    is_member: np.ndarray
    rank: int

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == self.rank and shape[self.axis] == len(self.is_member)

    def of(self, x: np.ndarray) -> np.ndarray:
        return np.compress(self.is_member, x, self.axis)

    def __str__(self) -> str:
        """The part as an index, such as `[:, 4:84]`."""
        edges = np.flatnonzero(np.diff(self.is_member, prepend=False, append=False)).reshape(-1, 2)
        runs = [f"{start}:{stop}" if stop > start + 1 else str(start) for start, stop in edges]
        shown = runs if len(runs) <= _MOST_RUNS_SHOWN else [*runs[:_MOST_RUNS_SHOWN], "..."]
        return f"[{':, ' * self.axis}{' '.join(shown)}]"


def find_parts(references: Sequence[np.ndarray]) -> list[Part]:
    """The parts of an output, judged by its values on some samples. There are none if it is of one size throughout."""
    rank = references[0].ndim
    arrays = [np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in references if x.size]
    # Small probabilities are not another kind of value than large ones.
    if any(x.ndim != rank for x in arrays) or all(0 <= x.min() and x.max() <= 1 for x in arrays):
        return []
    # The shortest axis is the likeliest to list kinds of values, and not places.
    for axis in sorted(range(rank), key=arrays[0].shape.__getitem__):
        if parts := _parts_along(axis, arrays):
            return parts
    return []


def _parts_along(axis: int, arrays: Sequence[np.ndarray]) -> list[Part]:
    length = arrays[0].shape[axis]
    if any(x.shape[axis] != length for x in arrays):
        return []
    rows = np.concatenate([np.moveaxis(x, axis, 0).reshape(length, -1) for x in arrays], axis=1)
    peaks = np.abs(rows).max(axis=1)
    falling = np.sort(peaks[peaks > 0])[::-1]
    (gaps,) = np.nonzero(falling[:-1] >= _LEAST_GAP * falling[1:])
    if not gaps.size or rows.shape[1] < _LEAST_VALUES:
        return []
    is_large = peaks >= falling[gaps[0]]
    # Scores may in turn stand beside larger values, such as a segmenting detector's mask coefficients.
    is_score = ~is_large & (peaks <= 1) & (rows.min(axis=1) >= 0)
    groups = is_large, ~is_large & ~is_score, is_score
    return [Part(axis, group, arrays[0].ndim) for group in groups if peaks[group].any()]
