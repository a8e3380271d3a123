"""Convolutions and matrix products of 8-bit levels: the sum of (x - zero_point) * weights.

`x` is uint8, and so is its one zero point, which the padding counts as. The weights are int8 or int16, and their own
zero point is already subtracted. Scales, the bias and requantising are elementwise ops, which fuse into the epilogue.
"""

import math
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright.convolution.describing import IntegerParameters
from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT32, FLOAT64, INT32, UINT8
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.ops.attributes import Ints
from tilewright.ops.convolution import Banding, Convolution, Convolving, ConvTranspose, Parameters
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.packing import converted
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner

# No sum of this many products of two levels, each at most 255 from its zero point, passes 32 bits.
MOST_TERMS = (1 << 31) // (255 * 255)
_CENTRED = Formula(2, (Term("cast", (0,), (FLOAT64,)), Term("cast", (1,), (FLOAT64,)), Term("subtract", (2, 3))))


class IntegerProduct(Operator):
    output_type: np.dtype = FLOAT32
    needs_exact_sums: bool = True
    """Whether the sums must be exact. If not, a float32 result may come from Winograd, except under `exact`."""

    takes_epilogue = True
    float_twin: ClassVar[Any]

    @property
    def twin(self) -> Any:
        """The operator on floats that has the same attributes."""
        return self.float_twin(
            **{field.name: getattr(self, field.name) for field in self.float_twin.attribute_fields()}
        )

    def infer(self, x: Spec, weights: Spec, zero_point: Spec) -> Spec:
        if x.dtype != np.uint8 or zero_point.dtype != np.uint8 or weights.dtype not in (np.int8, np.int16):
            raise InvalidArgumentError(
                f"it multiplies uint8 by int8 or int16, but its input is {x.dtype}, "
                f"its zero point {zero_point.dtype} and its weights {weights.dtype}."
            )
        if math.prod(zero_point.shape) != 1:
            raise InvalidArgumentError(f"the input's zero point has shape {zero_point.shape}, but must be one number.")
        return Spec(self.output_type, self.twin.infer(Spec(FLOAT32, x.shape), Spec(FLOAT32, weights.shape)).shape)

    def lower(self, site: Site, x: Array, weights: Array, zero_point: Array) -> Array:
        site.epilogue = site.epilogue.after(Formula.of("cast", 1, self.output_type))
        if self.could_overflow(x, weights):
            result: Array = self.twin.lower(site, *_in_float64(site.planner, x, weights, zero_point))
        else:
            result = self.twin.lower_with(site, x, self.parameters(weights, zero_point))
        return result

    def parameters(self, weights: Array, zero_point: Array | None) -> Parameters:
        assert zero_point is not None
        return Parameters(weights, None, IntegerParameters(zero_point, self.output_type, self.needs_exact_sums))

    def could_overflow(self, x: Spec | Array, weights: Spec | Array) -> bool:
        """Whether a sum might not fit int32, though the result is a float. An int32 result wraps, as ONNX says."""
        return self.output_type != INT32 and self.twin.terms(x, weights) > MOST_TERMS


def _in_float64(planner: Planner, x: Array, weights: Array, zero_point: Array) -> tuple[Array, Array]:
    """The operands as floats, which hold any sum of theirs exactly."""
    centred = planner.empty(x.shape, FLOAT64, x.order)
    apply(planner, _CENTRED, [x, zero_point.view(())], centred)
    return centred, converted(planner, weights, FLOAT64)


class IntegerConvolution(IntegerProduct, Banding, kind="IntegerConvolution"):  # type: ignore[misc]
    weights_format: Literal["XIO", "OIX"] = "XIO"

    float_twin = Convolution

    def band_operator(self, x: Spec, weights: Spec) -> Convolution | None:
        twin: Convolution = self.twin
        return None if self.output_type == INT32 or self.could_overflow(x, weights) else twin


class QuantisingConvolution(IntegerConvolution, kind="QuantisingConvolution"):
    """An integer convolution of quantiser(x, *numbers)."""

    quantiser: Formula

    longest_chain = 1

    def infer(self, x: Spec, weights: Spec, zero_point: Spec, *numbers: Spec) -> Spec:  # type: ignore[override]
        return super().infer(Spec(UINT8, x.shape), weights, zero_point)

    def lower(self, site: Site, x: Array, weights: Array, zero_point: Array, *numbers: Array) -> Array:  # type: ignore[override]
        site.epilogue = site.epilogue.after(Formula.of("cast", 1, self.output_type))
        prologue = Epilogue(self.quantiser, numbers)
        result: Array = self.twin.lower_with(site, x, self.parameters(weights, zero_point), prologue)
        return result


class IntegerConvTranspose(IntegerProduct, Convolving, kind="IntegerConvTranspose"):  # type: ignore[misc]
    weights_format: Literal["XOI", "IOX"] = "XOI"
    output_padding: Ints | None = None
    output_shape: Ints | None = None

    float_twin = ConvTranspose


class IntegerMatMul(IntegerProduct, kind="IntegerMatMul"):
    transpose_a: bool = False
    transpose_b: bool = False
    accumulation_mode: str = "strict"
    input_zeros: float | None = None

    float_twin = MatMul
