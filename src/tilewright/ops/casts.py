"""Conversions between element types."""

import numpy as np

from tilewright.dtypes import computed_type, narrowed, widened
from tilewright.errors import InvalidArgumentError
from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.checks import ANY
from tilewright.ops.elementwise import Unary
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import apply, copy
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


class BitCast(Operator, kind="BitCast"):
    """The same bits as another type of the same size."""

    output_type: np.dtype

    def infer(self, x: Spec) -> Spec:
        _check_sizes(x.dtype, self.output_type)
        return Spec(self.output_type, x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.view(np.uint8) != 0 if self.output_type.kind == "b" else x.view(self.output_type)

    def lower(self, site: Site, x: Array) -> Array:
        # A copy, because the elementwise kernel also makes a bool of any byte.
        out = site.output(x.order)
        copy(site.planner, x._replace(dtype=self.output_type), out)
        return out


class HalfBitCast(Operator, kind="HalfBitCast"):
    """A BitCast from or to a 16-bit float, which a program holds as float32."""

    input_type: np.dtype | None
    """The input's type, if that is a 16-bit float."""
    output_type: np.dtype

    def infer(self, x: Spec) -> Spec:
        _check_sizes(self.input_type or x.dtype, self.output_type)
        return Spec(computed_type(self.output_type), x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return widened(narrowed(x, self.input_type).view(self.output_type))


def _check_sizes(source: np.dtype, result: np.dtype) -> None:
    if source.itemsize != result.itemsize:
        raise InvalidArgumentError(f"{source} and {result} differ in their number of bits.")
