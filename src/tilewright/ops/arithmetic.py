"""Elementwise arithmetic, comparisons and logic."""

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.kernels.elementwise.functions import is_plain_exponent
from tilewright.ops.checks import ANY, BOOLEANS, FLOATS, INTEGERS, NUMBERS, DataFormat, common_type
from tilewright.ops.elementwise import (
    REQUIRED,
    Binary,
    Broadcasting,
    Elementwise,
    Unary,
    along_axis,
    channel_axis,
    declare,
)
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Shape

declare(Unary, "Abs", "abs", NUMBERS, public=True)
declare(Unary, "Clamp", "clamp", public=True, min=REQUIRED, max=REQUIRED)
declare(Unary, "Pow", "fixed_power", public=True, beta=REQUIRED)
declare(Unary, "Square", "square", NUMBERS, public=True)
for _kind in ("Exp", "Log", "Reciprocal", "Round", "Sqrt"):
    declare(Unary, _kind, _kind.lower(), public=True)

declare(Unary, "BitwiseNot", "not", INTEGERS)
declare(Unary, "Erf", "erf", NUMBERS)
declare(Unary, "IsNaN", "is_nan")
declare(Unary, "Linear", "affine", NUMBERS, alpha=1.0, beta=0.0)
declare(Unary, "Negate", "negate", NUMBERS)
declare(Unary, "Not", "not", BOOLEANS)
declare(Unary, "OnesLike", "one", ANY)
declare(Unary, "Sign", "sign", NUMBERS)
for _kind in "Ceil Floor Expm1 Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh".split():
    declare(Unary, _kind, _kind.lower())

for _kind in ("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum"):
    declare(Binary, _kind, _kind.lower(), NUMBERS, public=True)
declare(Binary, "GreaterEqual", "greater_equal", NUMBERS, public=True)
declare(Binary, "SquaredDifference", "squared_difference", NUMBERS, public=True)

declare(Binary, "Atan2", "atan2")
declare(Binary, "DivideOrZero", "divide_or_zero")
declare(Binary, "Equal", "equal", ANY)
declare(Binary, "LessEqual", "less_equal", NUMBERS)
declare(Binary, "ShiftLeft", "shift_left", INTEGERS)
declare(Binary, "ShiftRight", "shift_right", INTEGERS)
for _kind in ("Greater", "Less", "Modulo", "Remainder"):
    declare(Binary, _kind, _kind.lower(), NUMBERS)
for _kind in ("And", "Or", "Xor"):
    declare(Binary, _kind, _kind.lower(), BOOLEANS)
    declare(Binary, f"Bitwise{_kind}", _kind.lower(), INTEGERS)


class IsInf(Unary, kind="IsInf"):
    detect_negative: bool = True
    detect_positive: bool = True

    function = "is_inf"


class Power(Broadcasting, kind="Power"):
    """x to a power. The exponent is a tensor, of any type."""

    function = "power"

    def infer(self, x: Spec, exponent: Spec) -> Spec:
        common_type(NUMBERS, x)
        common_type(NUMBERS, exponent)
        return self.result(x, exponent)

    def formula(self, *inputs: Spec) -> Formula:
        x, exponent = inputs
        number = _known_number(exponent)
        if x.dtype.kind == "f" and number is not None and is_plain_exponent(number):
            return Formula(2, (Term("fixed_power", (0,), (float(number),)),))
        return super().formula(*inputs)


class Clip(Elementwise, kind="Clip"):
    """Clamps x between limits that are tensors. The upper limit wins where they cross."""

    def infer(self, x: Spec, low: Spec, high: Spec) -> Spec:
        common_type(NUMBERS, x, low, high)
        return self.result(x, low, high)

    def formula(self, *inputs: Spec) -> Formula:
        # The commonest limits are worth a kernel that keeps them in registers.
        if [_known_number(limit) for limit in inputs[1:]] == [0, 6]:
            return Formula(3, (Term("relu6", (0,)),))
        return Formula.of("clamp", 3)


class Select(Broadcasting, kind="Select", public=True):
    function = "where"

    def infer(self, condition: Spec, chosen: Spec, otherwise: Spec) -> Spec:
        if condition.dtype.kind != "b":
            raise InvalidArgumentError(f"the condition must be boolean, but is {condition.dtype}.")
        common_type(ANY, chosen, otherwise)
        return self.result(condition, chosen, otherwise)


class BiasAdd(Elementwise, kind="BiasAdd", public=True):
    data_format: DataFormat = "NXC"

    def infer(self, x: Spec, bias: Spec) -> Spec:
        common_type(FLOATS, x, bias)
        return self.result(x, bias)

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x, bias = inputs
        return [x.shape, along_axis(bias, x, channel_axis(self.data_format))]

    def formula(self, *inputs: Spec) -> Formula:
        return Formula.of("add", 2)


def _known_number(x: Spec) -> float | None:
    return x.value.item() if x.value is not None and x.value.size == 1 else None
