"""Reductions and running totals over axes, and the positions of extremes."""

import math
from typing import ClassVar

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT32, FLOAT64, INT64
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.elementwise.functions import highest, lowest
from tilewright.kernels.reductions.reduce import sum_type
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import ANY, FLOATS, NUMBERS, DataFormat, axes_of, axis_of, common_type, image_order, integers
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.reduce import computed, locate, log_sum_exp, reduce, scan, value_range
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import always_equal

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def _without(shape: Shape, axes: Shape, keep_dims: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep_dims or axis not in axes)


def _without_repeats(x: Array) -> Array:
    """`x`, cut to one position on each axis that is broadcast, as in an attention's mask of zeros."""
    for axis in range(x.rank):
        if always_equal(x.strides[axis], 0) and x.shape[axis] > 1:
            x = x.sliced(axis, 0, 1)
    return x


class Reduction(Operator):
    """Folds term(x) with `function`, and applies `finish`. The axes are an attribute or a second input."""

    axes: Ints = ()
    keep_dims: bool = False
    all_if_empty: bool = internal(False)
    """Whether an empty list of axes means all of them, and not none."""
    reads_levels: bool = internal(False)
    """Whether the input is 8-bit levels, and the result float32."""

    term: ClassVar[str] = "identity"
    function: ClassVar[str] = "add"
    finish: ClassVar[str | None] = None
    mean: ClassVar[bool] = False
    kinds: ClassVar[str] = NUMBERS
    value_inputs = (1,)

    def reduced(self, shape: Shape, axes: Spec | None) -> Shape:
        if axes is not None and self.axes:
            raise InvalidArgumentError("the axes are given both as an attribute and as an input.")
        chosen = axes_of(self.axes if axes is None else integers(axes, "axes"), len(shape))
        return tuple(range(len(shape))) if self.all_if_empty and not chosen else chosen

    def infer(self, x: Spec, axes: Spec | None = None) -> Spec:
        dtype = FLOAT32 if self.reads_levels else common_type(self.kinds, x)
        return Spec(dtype, _without(x.shape, self.reduced(x.shape, axes), self.keep_dims))

    def needs_floats(self, dtype: np.dtype) -> bool:
        """Whether an input of this type is an integer that has to be reduced in float64."""
        return dtype.kind != "f" and not self.reads_levels and (self.mean or self.finish is not None)

    def lower(self, site: Site, x: Array, axes: Array | None = None) -> Array:
        planner = site.planner
        reduced = self.reduced(x.shape, None if axes is None else Spec.of(axes.numpy()))
        if self.function in ("maximum", "minimum"):
            distinct = _without_repeats(x)
            extremes = self.lower_total(planner, distinct, reduced)
            return extremes.view(_without(distinct.shape, reduced, self.keep_dims)).broadcast(site.specs[0].shape)
        if self.needs_floats(x.dtype):
            total = self.lower_total(planner, computed(planner, Formula.of("cast", 1, FLOAT64), x), reduced)
            return computed(planner, Formula.of("cast", 1, x.dtype), total).view(site.specs[0].shape)
        return self.lower_total(planner, x, reduced).view(site.specs[0].shape)

    def lower_total(self, planner: Planner, x: Array, axes: Shape) -> Array:
        dtype = FLOAT32 if self.reads_levels else x.dtype
        total = reduce(planner, x, axes, self.function, term=self.term, mean=self.mean, dtype=dtype)
        return computed(planner, Formula.of(self.finish), total) if self.finish else total

    def evaluate(self, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        reduced = self.reduced(x.shape, None if axes is None else Spec.of(axes))
        x = x.astype(FLOAT32) if self.reads_levels else x
        # NumPy sums all but the last axis one term at a time, which float32 would not bear.
        wide = x.astype(FLOAT64) if x.dtype.kind == "f" or self.needs_floats(x.dtype) else x
        return self.total(wide, reduced).astype(x.dtype).reshape(_without(x.shape, reduced, self.keep_dims))

    def total(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        start = {"add": 0, "multiply": 1, "maximum": lowest(x.dtype), "minimum": highest(x.dtype)}[self.function]
        total = _UFUNCS[self.function].reduce(Formula.of(self.term).compute(x), axes, keepdims=True, initial=start)
        if self.mean:
            total = total / math.prod(x.shape[axis] for axis in axes)
        return Formula.of(self.finish or "identity").compute(total)


class ReduceSum(Reduction, kind="ReduceSum", public=True):
    pass


class ReduceMean(Reduction, kind="ReduceMean", public=True):
    mean = True


class ReduceProd(Reduction, kind="ReduceProd", public=True):
    function = "multiply"


class ReduceMax(Reduction, kind="ReduceMax", public=True):
    function = "maximum"
    kinds = ANY


class ReduceMin(Reduction, kind="ReduceMin", public=True):
    function = "minimum"
    kinds = ANY


class ReduceL1(Reduction, kind="ReduceL1", public=True):
    term = "abs"


class ReduceL2(Reduction, kind="ReduceL2", public=True):
    term = "square"
    finish = "sqrt"


class ReduceSumSquare(Reduction, kind="ReduceSumSquare"):
    term = "square"


class ReduceLogSum(Reduction, kind="ReduceLogSum"):
    finish = "log"


class ReduceLogSumExp(ReduceLogSum, kind="ReduceLogSumExp"):
    def lower_total(self, planner: Planner, x: Array, axes: Shape) -> Array:
        return log_sum_exp(planner, x, axes)

    def total(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        largest = Formula.of("finite_or_zero").compute(x.max(axes, keepdims=True, initial=-np.inf))
        return super().total(np.exp(x - largest), axes) + largest


class GlobalPool(Reduction):
    keep_dims: bool = True
    data_format: DataFormat = "NCX"

    def reduced(self, shape: Shape, axes: Spec | None) -> Shape:
        return image_order(self.data_format, shape)[1:-1]


class GlobalAvgPool(GlobalPool, kind="GlobalAvgPool"):
    mean = True


class GlobalMaxPool(GlobalPool, kind="GlobalMaxPool"):
    function = "maximum"


class GlobalSumPool(GlobalPool, kind="GlobalSumPool"):
    pass


class ValueRange(Operator, kind="ValueRange"):
    """Two numbers: how far below 0 a tensor reaches, and how far above. Dynamic quantisation starts from them."""

    def output_count(self) -> int:
        return 2

    def infer(self, x: Spec) -> list[Spec]:
        return [Spec(common_type(FLOATS, x), ())] * 2

    def lower(self, site: Site, x: Array) -> list[Array]:
        both = value_range(site.planner, x) if x.size else Array.of(np.zeros(2, x.dtype))
        return [both.sliced(0, side, side + 1).view(()) for side in range(2)]

    def evaluate(self, x: np.ndarray) -> list[np.ndarray]:
        return [np.abs(np.nanmin(x, initial=0)), np.nanmax(x, initial=0)]


class ArgMax(Operator, kind="ArgMax"):
    """The position of the extreme along an axis. NaN counts as the extreme."""

    axis: int = 0
    keep_dims: bool = True
    last: bool = False
    """Whether the last of equal extremes is taken, and not the first."""

    function: ClassVar[str] = "maximum"

    def infer(self, x: Spec) -> Spec:
        common_type(NUMBERS, x)
        axis = axis_of(self.axis, x.rank)
        if not x.shape[axis]:
            raise InvalidArgumentError(f"axis {axis} of the input {x.shape} is empty, so it has no {self.function}.")
        return Spec(INT64, _without(x.shape, (axis,), self.keep_dims))

    def lower(self, site: Site, x: Array) -> Array:
        positions = locate(site.planner, x, axis_of(self.axis, x.rank), self.function, last=self.last)
        return positions.view(site.specs[0].shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        find = np.argmax if self.function == "maximum" else np.argmin
        found = find(np.flip(x, self.axis) if self.last else x, self.axis, keepdims=self.keep_dims)
        return np.asarray(x.shape[self.axis] - 1 - found if self.last else found, INT64)


class ArgMin(ArgMax, kind="ArgMin"):
    function = "minimum"


class CumSum(Operator, kind="CumSum"):
    exclusive: bool = False
    reverse: bool = False

    function: ClassVar[str] = "add"
    value_inputs = (1,)

    def infer(self, x: Spec, axis: Spec) -> Spec:
        axes = integers(axis, "the axis")
        if len(axes) != 1:
            raise InvalidArgumentError(f"the axis is {axes}, but must be one number.")
        axis_of(axes[0], x.rank)
        return Spec(common_type(NUMBERS, x), x.shape)

    def lower(self, site: Site, x: Array, axis: Array) -> Array:
        along = axis_of(axis.numpy().item(), x.rank)
        return scan(site.planner, x, along, self.function, exclusive=self.exclusive, reverse=self.reverse)

    def evaluate(self, x: np.ndarray, axis: np.ndarray) -> np.ndarray:
        result = np.empty(x.shape, sum_type(x.dtype))
        ufunc = _UFUNCS[self.function]
        step = -1 if self.reverse else 1
        terms, totals = (np.moveaxis(array, axis.item(), 0)[::step] for array in (x, result))
        if self.exclusive:
            totals[:1] = ufunc.identity
            terms = terms[:-1]
            totals = totals[1:]
        ufunc.accumulate(terms, dtype=result.dtype, out=totals)
        return result.astype(x.dtype, copy=False)


class CumProd(CumSum, kind="CumProd"):
    function = "multiply"
