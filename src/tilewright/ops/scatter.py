"""Ops that give a copy of a tensor with some of its elements updated. They are host steps."""

from typing import Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.ops.indexing import check_indices, element_axis, element_index
from tilewright.ops.operator import Operator, Spec
from tilewright.ops.rules import ANY, INTEGERS, NUMBERS, common_type

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Scattering(Operator):
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none"
    """How an update joins the element that it lands on. With none, it replaces that."""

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
    """The last axis of the indices holds a position on the first axes of the input."""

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


def _mean(x: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray) -> np.ndarray:
    """The mean of each element and its updates. Integers are summed as Python's, which cannot overflow."""
    counts = np.ones(x.shape, np.int64)
    np.add.at(counts, index, 1)
    if x.dtype.kind == "f":
        means = x / counts
        np.add.at(means, index, updates / counts[index])
        return means.astype(x.dtype)
    totals = x.astype(object)
    np.add.at(totals, index, updates.astype(object))
    return (totals // counts.astype(object)).astype(x.dtype)
