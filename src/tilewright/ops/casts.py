"""Conversions between element types."""

import numpy as np

from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.checks import ANY
from tilewright.ops.elementwise import Unary
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import apply
from tilewright.runtime.array import Array

# A known value is converted again for each new plan, so large ones, such as weights, are left to the kernel.
_FEW_ELEMENTS = 1 << 10


class TypeCast(Unary, kind="TypeCast", public=True):
    output_type: np.dtype = internal(np.dtype(np.float32))
    """For a 16-bit float, the result is rounded to that type, and then held as a float32."""

    function = "cast"
    kinds = ANY


class CastLike(Operator, kind="CastLike"):
    """Casts the first input to the type of the second. A small constant stays constant, even if `like` is not."""

    def infer(self, x: Spec, like: Spec) -> Spec:
        if x.value is None or x.value.size > _FEW_ELEMENTS:
            return Spec(like.dtype, x.shape)
        return Spec.of(self.evaluate(x.value, np.empty(0, like.dtype)))

    def evaluate(self, x: np.ndarray, like: np.ndarray) -> np.ndarray:
        return Formula.of("cast", 1, like.dtype).compute(x)

    def lower(self, site: Site, x: Array, like: Array) -> Array:
        if x.dtype == like.dtype:
            return x
        out = site.output(x.order, gaps=True)
        apply(site.planner, Formula.of("cast", 1, like.dtype), [x], out)
        return out
