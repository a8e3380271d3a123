"""Softmax and its relatives."""

import math
from typing import Literal

import numpy as np

from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.checks import FLOATS, axis_of, common_type, inverse, permuted
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import apply, as_rows
from tilewright.routines.reduce import computed, locate, log_sum_exp, softmax
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner


class RowWise(Operator):
    """An op that treats each line along `axis` alone."""

    axis: int = -1
    flatten: bool = internal(False)
    """Whether the axes after `axis` are taken together with it."""

    def inner(self, rank: int) -> range:
        axis = axis_of(self.axis, rank)
        return range(axis, rank if self.flatten else axis + 1)

    def infer(self, x: Spec) -> Spec | list[Spec]:
        self.inner(x.rank)
        return Spec(common_type(FLOATS, x), x.shape)

    def lower(self, site: Site, x: Array) -> list[Array]:
        inner = self.inner(x.rank)
        outer = [other for other in x.order if other not in inner]
        order = [*outer, *inner]
        matrix = [math.prod(x.shape[axis] for axis in part) for part in (outer, inner)]
        out = site.output(order)
        rows = as_rows(site.planner, x.transposed(order), matrix)
        if x.size:
            self.lower_rows(site.planner, rows, out.transposed(order).view(matrix))
        if len(site.specs) == 1:
            return [out]
        totals = self.lower_totals(site.planner, rows).view(permuted(site.specs[1].shape, tuple(order)))
        return [out, totals.transposed(inverse(tuple(order)))]

    def lower_totals(self, planner: Planner, x: Array) -> Array:
        """The second output, of an op that has one: a number for each row."""
        raise NotImplementedError

    def lower_rows(self, planner: Planner, x: Array, out: Array) -> None:
        raise NotImplementedError


class SoftMax(RowWise, kind="SoftMax", public=True):
    """The softmax along an axis. Its second output is the logarithm of each line's sum of exponentials."""

    axis: int = 1
    mode: Literal["none", "inf_as_zero"] = "none"
    """With inf_as_zero, a line that is all minus infinity gives zeros in both outputs."""

    def output_count(self) -> int:
        return 2

    def infer(self, x: Spec) -> list[Spec]:
        dtype = common_type(FLOATS, x)
        inner = self.inner(x.rank)
        return [Spec(dtype, x.shape), Spec(dtype, tuple(1 if a in inner else size for a, size in enumerate(x.shape)))]

    def lower_totals(self, planner: Planner, x: Array) -> Array:
        totals = log_sum_exp(planner, x, [1])
        return totals if self.mode == "none" else computed(planner, Formula.of("unmask"), totals)

    def lower_rows(self, planner: Planner, x: Array, out: Array) -> None:
        softmax(planner, x, out, logarithm=False, may_be_masked=self.mode == "inf_as_zero")


class LogSoftmax(RowWise, kind="LogSoftmax", public=True):
    def lower_rows(self, planner: Planner, x: Array, out: Array) -> None:
        softmax(planner, x, out, logarithm=True)


class Hardmax(RowWise, kind="Hardmax"):
    def lower_rows(self, planner: Planner, x: Array, out: Array) -> None:
        positions = Array.of(np.arange(x.shape[1], dtype=np.int64))
        formula = Formula.of("equal", 2).then(Formula.of("cast", 1, x.dtype))
        apply(planner, formula, [locate(planner, x, 1, "maximum"), positions], out)
