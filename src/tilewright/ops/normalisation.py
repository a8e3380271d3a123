"""Normalisations and softmaxes."""

import math
from typing import ClassVar

from tilewright.kernels.formula import Formula, Term
from tilewright.lowering.elementwise import as_rows
from tilewright.lowering.reduce import softmax
from tilewright.ops.elementwise import Elementwise, along_axis
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.rules import FLOATS, DataFormat, axis_of, common_type
from tilewright.runtime.array import Array, Shape


class BatchNormInference(Elementwise, kind="BatchNormInference"):
    epsilon: float
    data_format: DataFormat = "NXC"

    @property
    def axis(self) -> int:
        return 1 if self.data_format == "NCX" else -1

    def infer(self, x: Spec, scale: Spec, shift: Spec, mean: Spec, variance: Spec) -> Spec:
        common_type(FLOATS, x, scale, shift, mean, variance)
        return self.result(x, scale, shift, mean, variance)

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x, *vectors = inputs
        return [x.shape, *(along_axis(vector, x, self.axis) for vector in vectors)]

    def formula(self, *inputs: Spec) -> Formula:
        x, scale, shift, mean, variance, padded, deviation, factor, centred = range(9)
        terms = (
            Term("affine", (variance,), (1.0, self.epsilon)),
            Term("sqrt", (padded,)),
            Term("divide", (scale, deviation)),
            Term("subtract", (x, mean)),
            Term("multiply_add", (centred, factor, shift)),
        )
        return Formula(5, terms)


class SoftMax(Operator, kind="SoftMax"):
    axis: int = 1
    flatten: bool = False
    """Whether the axes after `axis` are taken together with it."""

    logarithm: ClassVar[bool] = False

    def infer(self, x: Spec) -> Spec:
        axis_of(self.axis, x.rank)
        return Spec(common_type(FLOATS, x), x.shape)

    def lower(self, site: Site, x: Array) -> Array:
        axis = axis_of(self.axis, x.rank)
        inner = range(axis, x.rank if self.flatten else axis + 1)
        order = [*(other for other in x.order if other not in inner), *inner]
        length = math.prod(x.shape[other] for other in inner)
        out, matrix = site.output(order), (x.size // length, length)
        rows = as_rows(site.planner, x.transposed(order), matrix)
        softmax(site.planner, rows, out.transposed(order).view(matrix), logarithm=self.logarithm)
        return out
