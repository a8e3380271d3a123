"""Ops that give a copy of a tensor with some of its elements updated. They are host steps."""

from typing import Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.ops.checks import ANY, INTEGERS, NUMBERS, axis_of, common_type
from tilewright.ops.movement.indexing import check_indices, element_axis, element_index
from tilewright.ops.operator import Operator, Spec

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Scattering(Operator):
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none"
    """How an update joins the element that it lands on. With none, the update replaces the element."""

    def result_type(self, x: Spec, updates: Spec) -> np.dtype:
        return common_type(NUMBERS if self.reduction == "mean" else ANY, x, updates)

    def updated(self, x: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray) -> np.ndarray:
        if self.reduction == "mean":
            return _mean(x, index, updates)
        result = x.copy()
        if self.reduction == "none":
            result[index] = updates
        else:
            _REDUCTIONS[self.reduction].at(result, index, updates)
        return result


class ScatterElements(Scattering, kind="ScatterElements"):
    axis: int = 0

    def infer(self, x: Spec, indices: Spec, updates: Spec) -> Spec:
        element_axis(self.axis, x, indices)
        if updates.shape != indices.shape:
            raise InvalidArgumentError(f"the updates have shape {updates.shape}, but the indices {indices.shape}.")
        return Spec(self.result_type(x, updates), x.shape)

    def evaluate(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        check_indices(indices, x.shape, self.axis % x.ndim)
        return self.updated(x, element_index(indices, self.axis), updates)


class ScatterND(Scattering, kind="ScatterND"):
    """Updates slices. The last axis of the indices holds a position on the first axes of the input."""

    def infer(self, x: Spec, indices: Spec, updates: Spec) -> Spec:
        common_type(INTEGERS, indices)
        if not indices.rank or not 1 <= indices.shape[-1] <= x.rank:
            raise InvalidArgumentError(f"indices of shape {indices.shape} do not fit the shape {x.shape}.")
        needed = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
        if updates.shape != needed:
            raise InvalidArgumentError(
                f"the updates have shape {updates.shape}, but indices {indices.shape} into {x.shape} need {needed}."
            )
        return Spec(self.result_type(x, updates), x.shape)

    def evaluate(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        index = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
        for axis, positions in enumerate(index):
            check_indices(positions, x.shape, axis)
        return self.updated(x, index, updates)


class TensorScatter(Operator, kind="TensorScatter"):
    """Writes a run of positions along `axis`, from a start of its own for each item of the batch."""

    axis: int = -2
    mode: Literal["linear", "circular"] = "linear"

    def infer(self, x: Spec, updates: Spec, starts: Spec | None = None) -> Spec:
        if (axis := axis_of(self.axis, x.rank)) == 0:
            raise InvalidArgumentError(f"axis {self.axis} is the batch of the shape {x.shape}.")
        if updates.rank != x.rank or any(
            size > whole if other == axis else size != whole
            for other, (size, whole) in enumerate(zip(updates.shape, x.shape))
        ):
            raise InvalidArgumentError(f"updates of shape {updates.shape} do not fit axis {axis} of {x.shape}.")
        if starts is not None and (starts.dtype.kind not in INTEGERS or starts.shape != x.shape[:1]):
            raise InvalidArgumentError(
                f"write_indices is {starts.dtype} of shape {starts.shape}, but must be {x.shape[0]} integers."
            )
        return Spec(common_type(ANY, x, updates), x.shape)

    def evaluate(self, x: np.ndarray, updates: np.ndarray, starts: np.ndarray | None = None) -> np.ndarray:
        result = x.copy()
        size = x.shape[self.axis]
        length = updates.shape[self.axis]
        lines, runs = (np.moveaxis(each, self.axis, 1) for each in (result, updates))
        for item, start in enumerate([0] * len(x) if starts is None else starts.tolist()):
            if self.mode == "linear" and not 0 <= start <= size - length:
                raise InvalidArgumentError(f"{length} updates from index {start} do not fit an axis of size {size}.")
            if length:
                lines[item, (start % size + np.arange(length)) % size] = runs[item]
        return result


def _mean(x: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray) -> np.ndarray:
    """The mean of each element and its updates. Integers are summed as Python ints, which cannot overflow."""
    counts = np.ones(x.shape, np.int64)
    np.add.at(counts, index, 1)
    if x.dtype.kind == "f":
        means = x / counts
        np.add.at(means, index, updates / counts[index])
        return means.astype(x.dtype)
    totals = x.astype(object)
    np.add.at(totals, index, updates.astype(object))
    return (totals // counts.astype(object)).astype(x.dtype)
