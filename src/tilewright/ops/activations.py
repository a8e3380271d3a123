"""The activation functions as ops."""

from typing import Literal

from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.checks import NUMBERS, DataFormat, common_type
from tilewright.ops.elementwise import (
    REQUIRED,
    Elementwise,
    Unary,
    along_axis,
    channel_axis,
    check_broadcasts_to,
    declare,
)
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Shape

declare(Unary, "Elu", "elu", public=True, alpha=REQUIRED)
declare(Unary, "HardSigmoid", "hardsigmoid", public=True, alpha=REQUIRED, beta=REQUIRED)
declare(Unary, "HardSwish", "hardswish", public=True)
declare(Unary, "LeakyReLU", "leaky_relu", public=True, alpha=0.01)
declare(Unary, "Mish", "mish", public=True)
declare(Unary, "ReLU", "relu", NUMBERS, public=True)
declare(Unary, "Sigmoid", "sigmoid", public=True)
declare(Unary, "SoftPlus", "softplus", public=True, beta=1.0)
declare(Unary, "Tanh", "tanh", public=True)

declare(Unary, "Celu", "celu", alpha=REQUIRED)
declare(Unary, "ReLU6", "relu6")
declare(Unary, "Selu", "selu", alpha=REQUIRED, gamma=REQUIRED)
declare(Unary, "Shrink", "shrink", NUMBERS, bias=REQUIRED, lambd=REQUIRED)
declare(Unary, "SiLU", "silu")
declare(Unary, "Softsign", "softsign")
declare(Unary, "Swish", "swish", alpha=REQUIRED)
declare(Unary, "ThresholdedReLU", "thresholded_relu", alpha=REQUIRED)


class GELU(Unary, kind="GELU", public=True):
    mode: Literal["gelu_erf", "gelu_tanh"] = "gelu_erf"

    def formula(self, *inputs: Spec) -> Formula:
        return Formula.of(self.mode.removesuffix("_erf"))


class PReLU(Elementwise, kind="PReLU", public=True):
    data_format: DataFormat = "NXC"
    per_channel_broadcast: bool = True
    """Whether a vector of slopes runs along the channels, and not along the last axis."""

    def infer(self, x: Spec, slope: Spec) -> Spec:
        common_type(NUMBERS, x, slope)
        check_broadcasts_to(x.shape, "the slope", self.aligned(x, slope)[1])
        return self.result(x, slope)

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x, slope = inputs
        if self.per_channel_broadcast and slope.rank == 1 and x.rank > 1 and slope.shape != (1,):
            return [x.shape, along_axis(slope, x, channel_axis(self.data_format))]
        return [x.shape, slope.shape]

    def formula(self, *inputs: Spec) -> Formula:
        return Formula.of("leaky_relu", 2)
