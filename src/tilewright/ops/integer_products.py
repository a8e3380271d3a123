"""Convolutions and matrix products of 8-bit levels: the sum of (x - zero_point) * weights.

`x` is uint8, and so is its one zero point, which the padding counts as. The weights are int8 or int16, and their own
zero point is already subtracted. Scales, the bias and requantising are elementwise ops, which fuse into the epilogue.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT32, FLOAT64, INT32
from tilewright.kernels.formula import Formula, Term
from tilewright.ops.attributes import Ints
from tilewright.ops.convolution import Convolution, Convolving, ConvTranspose
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply
from tilewright.routines.tail import Tail
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner


class IntegerProduct(Operator):
    output_type: np.dtype = FLOAT32
    """An int32 result is always exact. A float32 one may come from Winograd, unless the settings say `exact`."""

    takes_tail = True
    float_twin: ClassVar[type[Operator]]

    def twin(self) -> Any:
        """The operator on floats that has the same attributes."""
        return self.float_twin(**{field.name: getattr(self, field.name) for field in fields(self.float_twin)})  # type: ignore[arg-type]

    def infer(self, x: Spec, weights: Spec, zero_point: Spec) -> Spec:
        if x.dtype != np.uint8 or zero_point.dtype != np.uint8 or weights.dtype not in (np.int8, np.int16):
            raise InvalidArgumentError(
                f"it multiplies uint8 by int8 or int16, but its input is {x.dtype}, "
                f"its zero point {zero_point.dtype} and its weights {weights.dtype}."
            )
        if math.prod(zero_point.shape) != 1:
            raise InvalidArgumentError(f"the input's zero point has shape {zero_point.shape}, but must be one number.")
        return Spec(self.output_type, self.twin().infer(Spec(FLOAT32, x.shape), Spec(FLOAT32, weights.shape)).shape)

    def lower(self, site: Site, x: Array, weights: Array, zero_point: Array) -> Array:
        planner = site.planner
        dtype = FLOAT64 if self.output_type == INT32 or planner.settings.exact else FLOAT32
        centred = planner.empty(x.shape, dtype, x.order)
        terms = (Term("cast", (0,), (dtype,)), Term("cast", (1,), (dtype,)), Term("subtract", (2, 3)))
        apply(planner, Formula(2, terms), [x, zero_point.view(())], centred)
        inner = _Temporary(planner, [Spec(dtype, site.specs[0].shape)], Tail())
        sums = self.twin().lower(inner, centred, _converted(planner, weights, dtype))
        out, tail = site.output(sums.order, gaps=True), site.tail.after(Formula.of("cast", 1, self.output_type))
        apply(planner, tail.formula, [sums, *tail.operands], out)
        return out


class IntegerConvolution(IntegerProduct, Convolving, kind="IntegerConvolution"):
    weights_format: Literal["XIO", "OIX"] = "XIO"
    banded: bool = False

    float_twin = Convolution


class IntegerConvTranspose(IntegerProduct, Convolving, kind="IntegerConvTranspose"):
    weights_format: Literal["XOI", "IOX"] = "XOI"
    output_padding: Ints | None = None
    output_shape: Ints | None = None

    float_twin = ConvTranspose


class IntegerMatMul(IntegerProduct, kind="IntegerMatMul"):
    transpose_a: bool = False
    transpose_b: bool = False
    accumulation_mode: str = "strict"

    float_twin = MatMul


@dataclass
class _Temporary:
    """The site of a result that lies in the arena."""

    planner: Planner
    specs: Sequence[Spec]
    tail: Tail

    def output(self, order: Sequence[int] | None = None, *, gaps: bool = False, number: int = 0) -> Array:
        return self.planner.empty(self.specs[0].shape, self.specs[0].dtype, order)

    def joined(self, order: Sequence[int]) -> Array:
        return self.output(order)


def _converted(planner: Planner, weights: Array, dtype: np.dtype) -> Array:
    if not weights.is_constant:
        out = planner.empty(weights.shape, dtype, weights.order)
        apply(planner, Formula.of("cast", 1, dtype), [weights], out)
        return out
    key, prepared = (weights[1:], dtype), weights.buffer.prepared
    if key not in prepared:
        prepared[key] = Array.of(weights.numpy().astype(dtype))
    return prepared[key]
