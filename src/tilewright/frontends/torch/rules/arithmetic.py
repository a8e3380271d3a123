"""The rules for elementwise ops and reductions."""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.frontends.torch.call import Call, Operand, Rule, require, same_as
from tilewright.logical_tensor import LogicalTensor

_SAME = {
    "abs": "Abs",
    "cos": "Cos",
    "erf": "Erf",
    "exp": "Exp",
    "hardswish": "HardSwish",
    "log": "Log",
    "maximum": "Maximum",
    "minimum": "Minimum",
    "mish": "Mish",
    "neg": "Negate",
    "reciprocal": "Reciprocal",
    "relu": "ReLU",
    "sigmoid": "Sigmoid",
    "silu": "SiLU",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
}
# Past this, log(1 + exp(x)) is x in float32, so torch's switch to x changes nothing.
_SOFTPLUS_IS_LINEAR = 17


def _sum(kind: str, call: Call, left: Operand | float, right: Operand | float, alpha: float) -> LogicalTensor:
    return call.op(kind, left, right if alpha == 1 else call.op("Multiply", right, alpha))


def _clamp(call: Call, x: Operand, low: float | None, high: float | None) -> LogicalTensor:
    require(not any(isinstance(x, float) and math.isnan(x) for x in (low, high)), "a bound is NaN")
    if (low, high) == (0, 6):
        return call.op("ReLU6", x)
    if low is None or high is None:
        return call.op("Minimum", x, high) if low is None else call.op("Maximum", x, low)
    return call.op("Clip", x, low, high)


def _elu(call: Call, x: Operand, alpha: float, scale: float, input_scale: float) -> LogicalTensor:
    require(input_scale == 1, "it scales its input")
    return call.op("Elu", x, alpha=alpha) if scale == 1 else call.op("Selu", x, alpha=alpha, gamma=scale)


def check_softplus(threshold: float) -> None:
    require(isinstance(threshold, int | float) and threshold >= _SOFTPLUS_IS_LINEAR, "its threshold is low")


def _softplus(call: Call, x: Operand, beta: float, threshold: float) -> LogicalTensor:
    check_softplus(threshold)
    return call.op("SoftPlus", x, beta=beta)


def _power(call: Call, x: Operand, exponent: float) -> LogicalTensor:
    require(isinstance(exponent, int | float) and math.isfinite(exponent), "its exponent is not a fixed number")
    # torch takes roots for these two, which differ from powers at -0 and at minus infinity.
    if exponent == 0.5:
        return call.op("Sqrt", x)
    if exponent == -0.5:
        return call.op("Reciprocal", call.op("Sqrt", x))
    return call.op("Power", x, exponent)


def _reduce(
    kind: str, call: Call, x: Operand, axes: Sequence[int] | None = None, keep_dims: bool = False, *_: object
) -> LogicalTensor:
    return call.op(kind, x, axes=axes or (), keep_dims=keep_dims, all_if_empty=True)


RULES: dict[str, Rule] = {
    **{f"aten.{name}.default": same_as(kind) for name, kind in _SAME.items()},
    **{f"aten.add.{form}": partial(_sum, "Add") for form in ("Tensor", "Scalar")},
    **{f"aten.sub.{form}": partial(_sum, "Subtract") for form in ("Tensor", "Scalar")},
    **{f"aten.mul.{form}": same_as("Multiply") for form in ("Tensor", "Scalar")},
    **{f"aten.div.{form}": same_as("Divide") for form in ("Tensor", "Scalar")},
    "aten._log_softmax.default": lambda call, x, axis, _: call.op("LogSoftmax", x, axis=axis),
    "aten._prelu_kernel.default": same_as("PReLU", per_channel_broadcast=False),
    "aten._softmax.default": lambda call, x, axis, _: call.op("SoftMax", x, axis=axis),
    "aten.amax.default": partial(_reduce, "ReduceMax"),
    "aten.amin.default": partial(_reduce, "ReduceMin"),
    "aten.clamp.default": _clamp,
    "aten.clamp_min.default": same_as("Maximum"),
    "aten.elu.default": _elu,
    "aten.gelu.default": lambda call, x, form: call.op("GELU", x, mode="gelu_tanh" if form == "tanh" else "gelu_erf"),
    "aten.hardsigmoid.default": same_as("HardSigmoid", alpha=1 / 6, beta=0.5),
    "aten.hardtanh.default": _clamp,
    "aten.leaky_relu.default": lambda call, x, slope: call.op("LeakyReLU", x, alpha=slope),
    "aten.max.dim": lambda call, x, axis, keep_dims: _reduce("ReduceMax", call, x, [axis], keep_dims),
    "aten.mean.default": lambda call, x, _: _reduce("ReduceMean", call, x),
    "aten.mean.dim": partial(_reduce, "ReduceMean"),
    "aten.pow.Tensor_Scalar": _power,
    "aten.rsqrt.default": lambda call, x: call.op("Reciprocal", call.op("Sqrt", x)),
    "aten.rsub.Scalar": lambda call, x, other, alpha: _sum("Subtract", call, other, x, alpha),
    "aten.softplus.default": _softplus,
    "aten.sum.dim_IntList": partial(_reduce, "ReduceSum"),
}
