"""The activations' backward kinds. They are elementwise, so they fuse with the op that gives `dy`."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.checks import FLOATS, common_rank, common_type
from tilewright.ops.elementwise import REQUIRED, Elementwise, declare
from tilewright.ops.gradients.checks import check_upstream
from tilewright.ops.operator import Spec


class ActivationBackward(Elementwise):
    """dx, from the activation's input and `dy`."""

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        return [common_rank(ranks)] * len(ranks)

    def infer(self, x: Spec, dy: Spec) -> Spec:
        common_type(FLOATS, x)
        check_upstream(dy, x)
        return self.result(x, dy)


class FromInputOrResult(ActivationBackward):
    use_dst: bool = True
    """Whether the first input is the activation's result, and not its input."""

    has_form_for_result: ClassVar[bool] = True
    """False where one function serves the input and the result alike."""

    def formula(self, *inputs: Spec) -> Formula:
        suffix = "_from_result" if self.use_dst and self.has_form_for_result else ""
        parameters = [value for name, value in vars(self).items() if name != "use_dst"]
        return Formula.of(self.function + suffix, 2, *parameters)


class ReLUBackward(FromInputOrResult, kind="ReLUBackward", public=True):
    function = "relu_gradient"
    has_form_for_result = False


class ClampBackward(FromInputOrResult, kind="ClampBackward", public=True):
    min: float
    max: float

    function = "clamp_gradient"
    has_form_for_result = False


class GELUBackward(ActivationBackward, kind="GELUBackward", public=True):
    mode: Literal["gelu_erf", "gelu_tanh"] = "gelu_erf"

    def formula(self, *inputs: Spec) -> Formula:
        return Formula.of(f"{self.mode.removesuffix('_erf')}_gradient", 2)


declare(FromInputOrResult, "EluBackward", "elu_gradient", public=True, alpha=REQUIRED)
declare(FromInputOrResult, "SigmoidBackward", "sigmoid_gradient", public=True)
declare(FromInputOrResult, "SqrtBackward", "sqrt_gradient", public=True)
declare(FromInputOrResult, "TanhBackward", "tanh_gradient", public=True)

declare(ActivationBackward, "AbsBackward", "abs_gradient", public=True)
declare(ActivationBackward, "HardSigmoidBackward", "hardsigmoid_gradient", public=True, alpha=REQUIRED, beta=REQUIRED)
declare(ActivationBackward, "HardSwishBackward", "hardswish_gradient", public=True)
declare(ActivationBackward, "MishBackward", "mish_gradient", public=True)
declare(ActivationBackward, "SoftPlusBackward", "softplus_gradient", public=True, beta=1.0)

declare(ActivationBackward, "LeakyReLUBackward", "leaky_relu_gradient", alpha=0.01)
declare(ActivationBackward, "SiLUBackward", "silu_gradient")
