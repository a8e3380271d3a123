"""Ops that select elements by their values.

Only the data says how many elements NonZero and Compress select. So each is two ops: one counts them, and the other
takes that count as the size of its result. Unique is a host step.
"""

import math
from typing import cast

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.kernels.reductions.heap import sift_cycles
from tilewright.kernels.reductions.top_k import top_k, top_k_steps
from tilewright.ops.checks import BOOLEANS, INTEGERS, NUMBERS, axis_of, common_type, integers, scalar
from tilewright.ops.movement.indexing import Gather
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.distinct import element_ranks, row_ranks
from tilewright.routines.elementwise import as_rows, reshaped
from tilewright.routines.long_rows import LongRows
from tilewright.routines.nonzero import count_nonzero, list_nonzero
from tilewright.runtime.array import Array, Shape
from tilewright.sizes.size import minimum, typical


class Counting(Operator):
    """An op whose one result says how many elements a later op selects."""

    def largest_count(self, *inputs: Spec) -> int:
        """The last input is the one whose elements are counted."""
        return math.prod(inputs[-1].shape)


class CountNonZero(Counting, kind="CountNonZero"):
    def infer(self, x: Spec) -> Spec:
        return Spec(INT64, (1,))

    def lower(self, site: Site, x: Array) -> Array:
        out = site.output()
        count_nonzero(site.planner, x, out)
        return out

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.array([np.count_nonzero(x)], INT64)


class NonZero(Operator, kind="NonZero"):
    """The indices of the elements that are not zero, as columns. `count` comes from CountNonZero."""

    value_inputs = size_inputs = (1,)

    def infer(self, x: Spec, count: Spec) -> Spec:
        return Spec(INT64, (x.rank, *integers(count, "the count")))

    def lower(self, site: Site, x: Array, count: Array) -> Array:
        out = site.output()
        list_nonzero(site.planner, x, out)
        return out

    def evaluate(self, x: np.ndarray, count: np.ndarray) -> np.ndarray:
        return np.array(np.nonzero(x), INT64) if x.ndim else np.empty((0, count.item()), INT64)


class Compressing(Operator):
    """An op on the slices along `axis`, or the elements of the flattened input, for which a condition holds.

    Slices past the condition's end are dropped, and surplus conditions are ignored.
    """

    axis: int | None = None

    def slices(self, shape: Shape) -> int:
        return math.prod(shape) if self.axis is None else shape[axis_of(self.axis, len(shape))]

    def used_part(self, condition: Array, x: Array) -> Array:
        return condition.sliced(0, 0, minimum(condition.size, self.slices(x.shape)))


class CountCompressed(Compressing, Counting, kind="CountCompressed"):
    def infer(self, x: Spec, condition: Spec) -> Spec:
        common_type(BOOLEANS, condition)
        if condition.rank != 1:
            raise InvalidArgumentError(f"the condition has shape {condition.shape}, but must have one axis.")
        self.slices(x.shape)
        return Spec(INT64, (1,))

    def lower(self, site: Site, x: Array, condition: Array) -> Array:
        return CountNonZero().lower(site, self.used_part(condition, x))

    def evaluate(self, x: np.ndarray, condition: np.ndarray) -> np.ndarray:
        return CountNonZero().evaluate(condition[: self.slices(x.shape)])


class Compress(Compressing, kind="Compress"):
    """The chosen slices. `count` comes from CountCompressed."""

    value_inputs = size_inputs = (2,)

    def infer(self, x: Spec, condition: Spec, count: Spec) -> Spec:
        return Spec(x.dtype, _with_slices(x, self.axis, *integers(count, "the count")))

    def lower(self, site: Site, x: Array, condition: Array, count: Array) -> Array:
        planner = site.planner
        (length,) = count.tolist()
        positions = planner.empty((length,), INT64)
        list_nonzero(planner, self.used_part(condition, x), positions.view((1, length)))
        if self.axis is None:
            x = reshaped(planner, x, (x.size,))
        return Gather(axis=self.axis or 0).lower(site, x, positions)

    def evaluate(self, x: np.ndarray, condition: np.ndarray, count: np.ndarray) -> np.ndarray:
        return np.compress(condition[: self.slices(x.shape)], x, self.axis)


class Unique(Operator, kind="Unique"):
    """The distinct slices along `axis`, or the distinct elements, in ascending order or in order of appearance.

    The other outputs are each value's first position, the number of the value at each position, and each value's count.
    """

    axis: int | None = None
    sorted: bool = True

    is_dynamic = True

    def output_count(self) -> int:
        return 4

    def infer(self, x: Spec) -> list[Spec]:
        return [Spec(x.dtype, _with_slices(x, self.axis, 0)), *[Spec(INT64, (0,))] * 3]

    def evaluate(self, x: np.ndarray) -> list[np.ndarray]:
        slices = x.reshape(-1) if self.axis is None else np.moveaxis(x, self.axis, 0)
        length = len(slices)
        numbers = row_ranks(slices.reshape(length, x.size // max(length, 1)))
        firsts = np.full(numbers.max(initial=-1) + 1, length)
        np.minimum.at(firsts, numbers, np.arange(length))
        if not self.sorted:
            numbers = element_ranks(firsts)[numbers]
            firsts.sort()
        counts = np.bincount(numbers)
        return [x.take(firsts, self.axis), *(y.astype(INT64, copy=False) for y in (firsts, numbers, counts))]


def _with_slices(x: Spec, axis: int | None, count: int) -> Shape:
    """The shape of so many slices of `x` along `axis`, or of so many elements."""
    if axis is None:
        return (count,)
    axis = axis_of(axis, x.rank)
    return (*x.shape[:axis], count, *x.shape[axis + 1 :])


class TopK(Operator, kind="TopK"):
    """The k best elements, always sorted. Equal elements keep their order, and NaN counts as the largest."""

    axis: int = -1
    largest: bool = True

    value_inputs = (1,)
    size_inputs = (1,)

    def output_count(self) -> int:
        return 2

    def infer(self, x: Spec, k: Spec) -> list[Spec]:
        common_type(INTEGERS, k)
        axis = axis_of(self.axis, x.rank)
        count = cast(int, scalar(k, "k"))
        if not 0 <= count <= x.shape[axis]:
            raise InvalidArgumentError(
                f"k is {count}, but axis {axis} of shape {x.shape} has {x.shape[axis]} elements."
            )
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return [Spec(common_type(NUMBERS, x), shape), Spec(INT64, shape)]

    def lower(self, site: Site, x: Array, k: Array) -> list[Array]:
        planner = site.planner
        axis = axis_of(self.axis, x.rank)
        order = (*(other for other in range(x.rank) if other != axis), axis)
        values = site.output(order)
        positions = site.output(order, number=1)
        rows = math.prod(x.shape[other] for other in order[:-1])
        length = x.shape[axis]
        count = values.shape[axis]
        work = LongRows(planner, rows, top_k_steps(length, count), sift_cycles(typical(count)))
        work.call(
            planner.kernel(top_k, x.dtype, self.largest, work.is_cut),
            each=planner.share(rows, typical(length) / 2 + 200 * typical(count)),
            x=as_rows(planner, x.transposed(order), (rows, length)),
            values=values.transposed(order).view((rows, count)),
            positions=positions.transposed(order).view((rows, count)),
            heap=work.state((count, 2), INT64),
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
