"""Ops that select elements by their values. All but TopK are host steps, whose shapes only the data gives."""

import math
from typing import cast

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.kernels.top_k import top_k
from tilewright.ops.checks import BOOLEANS, INTEGERS, NUMBERS, axis_of, common_type, scalar
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import as_rows
from tilewright.runtime.array import Array
from tilewright.runtime.memory import ceil_div
from tilewright.runtime.sizes import typical


class NonZero(Operator, kind="NonZero"):
    is_dynamic = True

    def infer(self, x: Spec) -> Spec:
        return Spec(INT64, (x.rank, 0))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.array(np.nonzero(x), INT64) if x.ndim else np.empty((0, int(x != 0)), INT64)


class Compress(Operator, kind="Compress"):
    """The slices along `axis`, or the elements of the flattened input, for which the condition holds."""

    axis: int | None = None

    is_dynamic = True

    def infer(self, x: Spec, condition: Spec) -> Spec:
        common_type(BOOLEANS, condition)
        if condition.rank != 1:
            raise InvalidArgumentError(f"the condition has shape {condition.shape}, but must have one axis.")
        return Spec(x.dtype, _without_slices(x, self.axis))

    def evaluate(self, x: np.ndarray, condition: np.ndarray) -> np.ndarray:
        """Slices past the condition's end are dropped, and a condition past the input's end is ignored."""
        return np.compress(condition[: x.size if self.axis is None else x.shape[self.axis]], x, self.axis)


class Unique(Operator, kind="Unique"):
    """The distinct slices along `axis`, or the distinct elements, in ascending order or in order of appearance.

    Then come the first position of each, the number of the one at each position, and their counts.
    """

    axis: int | None = None
    sorted: bool = True

    is_dynamic = True

    def output_count(self) -> int:
        return 4

    def infer(self, x: Spec) -> list[Spec]:
        return [Spec(x.dtype, _without_slices(x, self.axis)), *[Spec(INT64, (0,))] * 3]

    def evaluate(self, x: np.ndarray) -> list[np.ndarray]:
        # Empty slices are all alike, and NumPy would take time for each element that their shape speaks of.
        keys, axis = (x, self.axis) if x.size or self.axis is None else (np.zeros(x.shape[self.axis]), None)
        _, firsts, numbers, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True, axis=axis
        )
        if not self.sorted:
            order = np.argsort(firsts)
            firsts, numbers, counts = firsts[order], np.argsort(order)[numbers], counts[order]
        return [x.take(firsts, self.axis), *(y.reshape(-1).astype(INT64) for y in (firsts, numbers, counts))]


def _without_slices(x: Spec, axis: int | None) -> tuple[int, ...]:
    if axis is None:
        return (0,)
    axis = axis_of(axis, x.rank)
    return (*x.shape[:axis], 0, *x.shape[axis + 1 :])


class TopK(Operator, kind="TopK"):
    """The results are always sorted. Of equal elements the first comes first, and NaN counts as the largest."""

    axis: int = -1
    largest: bool = True

    value_inputs, size_inputs = (1,), (1,)

    def output_count(self) -> int:
        return 2

    def infer(self, x: Spec, k: Spec) -> list[Spec]:
        common_type(INTEGERS, k)
        axis, count = axis_of(self.axis, x.rank), cast(int, scalar(k, "k"))
        if not 0 <= count <= x.shape[axis]:
            raise InvalidArgumentError(
                f"k is {count}, but axis {axis} of shape {x.shape} has {x.shape[axis]} elements."
            )
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return [Spec(common_type(NUMBERS, x), shape), Spec(INT64, shape)]

    def lower(self, site: Site, x: Array, k: Array) -> list[Array]:
        planner, axis = site.planner, axis_of(self.axis, x.rank)
        order = (*(other for other in range(x.rank) if other != axis), axis)
        values, positions = site.output(order), site.output(order, number=1)
        rows, length, count = math.prod(x.shape[other] for other in order[:-1]), x.shape[axis], values.shape[axis]
        each = planner.share(rows, typical(length) / 2 + 200 * typical(count))
        planner.call(
            planner.kernel(top_k, x.dtype, self.largest),
            ceil_div(rows, each),
            x=as_rows(planner, x.transposed(order), (rows, length)),
            values=values.transposed(order).view((rows, count)),
            positions=positions.transposed(order).view((rows, count)),
            heap=planner.scratch((count, 2), INT64),
            each=each,
        )
        return [values, positions]

    def evaluate(self, x: np.ndarray, k: np.ndarray) -> list[np.ndarray]:
        keys = _sort_keys(x)
        order = np.argsort(~keys if self.largest else keys, self.axis, kind="stable")
        positions = order.take(range(k.item()), self.axis).astype(INT64)
        return [np.take_along_axis(x, positions, self.axis), positions]


def _sort_keys(x: np.ndarray) -> np.ndarray:
    """Integers in the same order as `x`, with NaN above all."""
    if x.dtype.kind != "f":
        return x
    bits = np.where(np.isnan(x), np.nan, x + 0).view(f"i{x.itemsize}")
    return bits ^ ((bits >> (8 * x.itemsize - 1)) & np.iinfo(bits.dtype).max)
