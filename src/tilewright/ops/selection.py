"""Ops that select elements by their values. They are host steps, and some have shapes that only the data gives."""

import math

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.ops.checks import FLOATS, INTEGERS, NUMBERS, axis_of, common_type, scalar
from tilewright.ops.operator import Operator, Spec

# Up to this many, one sort of everything is quicker than the several passes that avoid it.
_FEW_TO_SORT = 512


class NonZero(Operator, kind="NonZero"):
    is_dynamic = True

    def infer(self, x: Spec) -> Spec:
        return Spec(INT64, (x.rank, 0))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.array(np.nonzero(x), INT64) if x.ndim else np.empty((0, int(x != 0)), INT64)


class TopK(Operator, kind="TopK"):
    """The results are always sorted. Of equal elements the first comes first, and NaN counts as the largest."""

    axis: int = -1
    largest: bool = True

    value_inputs = (1,)

    def output_count(self) -> int:
        return 2

    def infer(self, x: Spec, k: Spec) -> list[Spec]:
        common_type(INTEGERS, k)
        axis, count = axis_of(self.axis, x.rank), int(scalar(k, "k"))
        if not 0 <= count <= x.shape[axis]:
            raise InvalidArgumentError(
                f"k is {count}, but axis {axis} of shape {x.shape} has {x.shape[axis]} elements."
            )
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return [Spec(common_type(NUMBERS, x), shape), Spec(INT64, shape)]

    def evaluate(self, x: np.ndarray, k: np.ndarray) -> list[np.ndarray]:
        lines = np.moveaxis(x, self.axis, -1)
        keys = _sortable(lines)
        indices = _smallest(~keys if self.largest else keys, int(k.item()))
        return [np.moveaxis(result, -1, self.axis) for result in (np.take_along_axis(lines, indices, -1), indices)]


class NonMaxSuppression(Operator, kind="NonMaxSuppression"):
    """For each image and class, takes boxes by falling score, but for those that overlap one already taken."""

    center_point_box: bool = False
    """Whether a box is its centre and size. Otherwise it is any two opposite corners."""

    is_dynamic = True

    def infer(
        self,
        boxes: Spec,
        scores: Spec,
        most: Spec | None = None,
        overlap: Spec | None = None,
        least: Spec | None = None,
    ) -> Spec:
        common_type(FLOATS, boxes, scores)
        if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise InvalidArgumentError(
                f"boxes and scores have shapes {boxes.shape} and {scores.shape}, "
                "but need (batch, boxes, 4) and (batch, classes, boxes)."
            )
        for name, x in {"max_output_boxes_per_class": most, "iou_threshold": overlap, "score_threshold": least}.items():
            if x is not None and math.prod(x.shape) != 1:
                raise InvalidArgumentError(f"{name} has shape {x.shape}, but must be one number.")
        if most is not None:
            common_type(INTEGERS, most)
        return Spec(INT64, (0, 3))

    def evaluate(self, boxes: np.ndarray, scores: np.ndarray, *limits: np.ndarray | None) -> np.ndarray:
        most, overlap, least = (None if x is None else x.item() for x in (*limits, None, None, None)[:3])
        if overlap is not None and not 0 <= overlap <= 1:
            raise InvalidArgumentError(f"iou_threshold is {overlap}, but must be from 0 to 1.")
        passes = np.ones(scores.shape, bool) if least is None else scores > least
        selected = []
        for image, label in np.argwhere(passes.any(-1)).tolist():
            candidates = np.flatnonzero(passes[image, label])
            candidates = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
            taken = _suppress(*self._corners(boxes[image, candidates].T), most or 0, overlap or 0)
            selected += [(image, label, box) for box in candidates[taken].tolist()]
        return np.array(selected, INT64).reshape(-1, 3)

    def _corners(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = np.ascontiguousarray(boxes).reshape(2, 2, -1)
        if self.center_point_box:
            return first - second / 2, first + second / 2
        return np.minimum(first, second), np.maximum(first, second)


def _suppress(low: np.ndarray, high: np.ndarray, most: int, overlap: float) -> list[int]:
    """The boxes to take, of those with the corners low[:, box] and high[:, box], which are in order of merit."""
    areas, alive = (high - low).prod(0), np.ones(low.shape[1] + 1, bool)
    taken: list[int] = []
    box = 0
    while box < areas.size and len(taken) < most:
        taken.append(box)
        rest = slice(box + 1, areas.size)
        sides = np.minimum(high[:, rest], high[:, box, None]) - np.maximum(low[:, rest], low[:, box, None])
        shared = np.maximum(sides[0], 0) * np.maximum(sides[1], 0)
        alive[rest] &= ~(shared / (areas[box] + areas[rest] - shared) > overlap)
        # One more entry than there are boxes stays alive, and ends the search.
        box += 1 + int(alive[box + 1 :].argmax())
    return taken


def _sortable(x: np.ndarray) -> np.ndarray:
    """Integers in the same order as `x`, with NaN above all."""
    if x.dtype.kind != "f":
        return x
    bits = np.where(np.isnan(x), np.nan, x + 0).view(f"i{x.itemsize}")
    return bits ^ ((bits >> (8 * x.itemsize - 1)) & np.iinfo(bits.dtype).max)


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """The first `count` indices of a stable sort along the last axis."""
    if not count or keys.size <= _FEW_TO_SORT:
        return np.argsort(keys, -1, kind="stable")[..., :count].astype(INT64)
    limit = np.partition(keys, count - 1, -1)[..., count - 1 : count]
    chosen = keys <= limit
    surplus = np.count_nonzero(chosen, axis=-1, keepdims=True) - count
    if surplus.any():
        ties = keys == limit
        chosen &= ~ties | (np.cumsum(ties[..., ::-1], -1)[..., ::-1] > surplus)
    indices = (np.flatnonzero(chosen) % keys.shape[-1]).reshape(*keys.shape[:-1], count)
    order = np.argsort(np.take_along_axis(keys, indices, -1), -1, kind="stable")
    return np.take_along_axis(indices, order, -1).astype(INT64)
