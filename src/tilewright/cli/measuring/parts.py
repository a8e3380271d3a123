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
_BOX_VALUES = 4
# A shorter axis is taken to list kinds of values, and never a layer's channels.
_LEAST_CHANNELS = 16
NEAR_ONE = 1e-2
"""How near 1 a sum of probabilities or an embedding's length is, even in 16-bit floats."""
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
        runs = [f"{start}:{stop}" if stop > start + 1 else str(start) for start, stop in _runs(self.is_member)]
        shown = runs if len(runs) <= _MOST_RUNS_SHOWN else [*runs[:_MOST_RUNS_SHOWN], "..."]
        return f"[{':, ' * self.axis}{' '.join(shown)}]"


def find_parts(references: Sequence[np.ndarray]) -> list[Part]:
    """The parts of an output, judged by its values on some samples. There are none if it is of one size throughout."""
    arrays = [np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in references if x.size]
    # Small probabilities are not another kind of value than large ones.
    if len({x.ndim for x in arrays}) != 1 or all(probability_axis(x) is not None for x in arrays):
        return []
    shape = arrays[0].shape
    # The shortest axis is the likeliest to list kinds of values, and not places.
    for axis in sorted(range(len(shape)), key=shape.__getitem__):
        if shape[axis] > 1 and all(x.shape[axis] == shape[axis] for x in arrays):
            rows = np.concatenate([np.moveaxis(x, axis, 0).reshape(shape[axis], -1) for x in arrays], axis=1)
            if rows.shape[1] >= _LEAST_VALUES and len(kinds := _kinds(rows)) > 1:
                return [Part(axis, kind, len(shape)) for kind in kinds]
    return []


def probability_axis(x: np.ndarray) -> int | None:
    """The last axis along which the values are shares of 1."""
    axes = [axis for axis in range(x.ndim) if x.shape[axis] > 1] if x.min() >= 0 else []
    return next((axis for axis in reversed(axes) if np.allclose(x.sum(axis), 1, atol=NEAR_ONE)), None)


def _kinds(rows: np.ndarray) -> list[np.ndarray]:
    """Masks that divide the rows into large values, smaller ones such as mask coefficients, and scores of 0 to 1."""
    peaks = np.abs(rows).max(axis=1)
    is_active = _is_active(rows)
    is_score = (peaks <= 1) & (rows.min(axis=1) >= 0)
    if is_score.all():
        # Boxes may be shares of the image's sides, and then come first. Their four values are of one size.
        is_score[:_BOX_VALUES] = False
        sizes = np.linalg.norm(rows[:_BOX_VALUES], axis=1)
        has_boxes = sizes.max() < _LEAST_GAP * sizes.min() and _are_faint(rows, is_score)
        return [~is_score, is_score] if has_boxes else []
    if not is_active[is_score].any():
        is_score[:] = False
    # The scores of a rare class are of one kind with those of a common class.
    peaks[is_score] = peaks[is_score].max(initial=0)
    falling = np.sort(peaks[is_active])[::-1]
    (gaps,) = np.nonzero(falling[:-1] >= _LEAST_GAP * falling[1:])
    if not gaps.size:
        # Boxes that are not yet decoded are as small as scores, so only the order tells them apart.
        follow_a_box = _runs(is_score)[:, 0].tolist() == [_BOX_VALUES]
        return [~is_score, is_score] if follow_a_box or _are_faint(rows, is_score) else []
    is_small = is_active & ~is_score & (peaks < falling[gaps[0]])
    return [kind for kind in (~is_small & ~is_score, is_small, is_score) if kind.any()]


def _is_active(rows: np.ndarray) -> np.ndarray:
    """Which rows' sizes show their kind. A channel that a ReLU nearly always zeroes is small, but not another kind."""
    counts = np.count_nonzero(rows, axis=1)
    least = np.median(counts) / 2 if len(rows) >= _LEAST_CHANNELS else 0
    return np.asarray(counts > least)


def _are_faint(rows: np.ndarray, is_score: np.ndarray) -> bool:
    """Whether the scores lie side by side, and are mostly far smaller than the rest, even if a few are as large."""
    if len(_runs(is_score)) != 1:
        return False
    mean_squares = np.square(rows).mean(axis=1)
    return bool(0 < _LEAST_GAP**2 * mean_squares[is_score].mean() <= np.median(mean_squares[~is_score]))


def _runs(mask: np.ndarray) -> np.ndarray:
    """The start and the stop of each stretch of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
