"""Ops that give a copy of a tensor with some of its elements updated."""

from functools import partial
from typing import Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.ops.checks import ANY, INTEGERS, NUMBERS, axis_of, common_type
from tilewright.ops.movement.indexing import check_indices, element_axis, element_index
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import copy
from tilewright.routines.scatter import Scatter, scatter_elements, scatter_mean, scatter_rows, scatter_runs
from tilewright.runtime.array import Array

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
# Each reduction's elementwise function: for numbers, and for booleans.
_FUNCTIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_BOOLEAN_FUNCTIONS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


class Scattering(Operator):
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none"
    """How an update joins the element that it lands on. With none, the update replaces the element."""

    keeps_first_shape = True

    def result_type(self, x: Spec, updates: Spec) -> np.dtype:
        if 0 in x.shape and 0 not in updates.shape:
            raise InvalidArgumentError(f"every index is out of range for the empty shape {x.shape}.")
        return common_type(NUMBERS if self.reduction == "mean" else ANY, x, updates)

    def lower_with(self, site: Site, scatter: Scatter, x: Array, updates: Array) -> Array:
        out = site.output()
        site.planner.forget_copies(out)
        if 0 in updates.shape:
            copy(site.planner, x, out)
        elif self.reduction == "mean":
            scatter_mean(site.planner, scatter, x, updates, out)
        else:
            copy(site.planner, x, out)
            scatter(out, updates, (_BOOLEAN_FUNCTIONS if x.dtype.kind == "b" else _FUNCTIONS).get(self.reduction))
        return out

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
        axis = element_axis(self.axis, x, indices)
        if indices.value is not None:
            check_indices(indices.value, x.shape, axis)
        if updates.shape != indices.shape:
            raise InvalidArgumentError(f"the updates have shape {updates.shape}, but the indices {indices.shape}.")
        return Spec(self.result_type(x, updates), x.shape)

    def lower(self, site: Site, x: Array, indices: Array, updates: Array) -> Array:
        return self.lower_with(site, partial(scatter_elements, site.planner, indices, self.axis % x.rank), x, updates)

    def evaluate(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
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
        if indices.value is not None:
            for axis in range(indices.shape[-1]):
                check_indices(indices.value[..., axis], x.shape, axis)
        return Spec(self.result_type(x, updates), x.shape)

    def lower(self, site: Site, x: Array, indices: Array, updates: Array) -> Array:
        return self.lower_with(site, partial(scatter_rows, site.planner, indices), x, updates)

    def evaluate(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        return self.updated(x, tuple(np.moveaxis(indices, -1, 0)), updates)


class TensorScatter(Operator, kind="TensorScatter"):
    """Writes a run of positions along `axis`, from a start of its own for each item of the batch."""

    axis: int = -2
    mode: Literal["linear", "circular"] = "linear"

    keeps_first_shape = True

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
        if starts is not None and starts.value is not None and self.mode == "linear":
            size = x.shape[axis]
            length = updates.shape[axis]
            for start in starts.value.tolist():
                if not 0 <= start <= size - length:
                    raise InvalidArgumentError(
                        f"{length} updates from index {start} do not fit an axis of size {size}."
                    )
        return Spec(common_type(ANY, x, updates), x.shape)

    def lower(self, site: Site, x: Array, updates: Array, starts: Array | None = None) -> Array:
        out = site.output()
        copy(site.planner, x, out)
        starts = starts or Array.of(np.zeros(1, INT64)).broadcast(x.shape[:1])
        scatter_runs(site.planner, starts, self.axis % x.rank, out, updates, self.mode == "circular")
        return out

    def evaluate(self, x: np.ndarray, updates: np.ndarray, starts: np.ndarray | None = None) -> np.ndarray:
        result = x.copy()
        size = x.shape[self.axis]
        length = updates.shape[self.axis]
        lines, runs = (np.moveaxis(each, self.axis, 1) for each in (result, updates))
        for item, start in enumerate([0] * len(x) if starts is None else starts.tolist()):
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
