"""The rules for the ops of a backward graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.frontends.torch.call import Call, Operand, Rule, TorchSize, require, symbols_in
from tilewright.frontends.torch.rules.arithmetic import check_softplus
from tilewright.frontends.torch.rules.layers import Ints, each_axis, even_kernel, pool_attributes, window_attributes
from tilewright.logical_tensor import LogicalTensor

_FROM_INPUT = {"hardswish": "HardSwish", "mish": "Mish", "silu": "SiLU"}
_FROM_RESULT = {"sigmoid": "Sigmoid", "tanh": "Tanh"}


def _convolution(
    call: Call,
    dy: Operand,
    x: Operand,
    weights: Operand,
    bias_shape: object,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> list[LogicalTensor]:
    """All three gradients. The importer drops those that nothing reads, such as a frozen layer's."""
    attributes = window_attributes(x.rank - 2, strides, padding, dilations) | {"groups": groups}
    attributes["weights_format"] = "IOX" if transposed else "OIX"
    if transposed:
        attributes["output_padding"] = each_axis(output_padding, x.rank - 2)
    kind = "ConvTranspose" if transposed else "Convolution"
    return [
        call.op(f"{kind}BackwardData", dy, weights, call.integers(x.shape), **attributes),
        call.op(f"{kind}BackwardWeights", x, dy, call.integers(weights.shape), **attributes),
        call.op("BiasAddBackward", dy, data_format="NCX"),
    ]


def _batch_norm(
    call: Call,
    dy: Operand,
    x: Operand,
    scale: Operand | None,
    running_mean: Operand,
    running_variance: Operand,
    mean: Operand,
    inverse_deviation: Operand,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> list[LogicalTensor]:
    attributes: dict[str, Any] = {"epsilon": epsilon, "data_format": "NCX"}
    if training:
        inputs = (x, dy, mean, inverse_deviation, scale)
        return call.results("BatchNormTrainingBackward", 3, *inputs, like_torch=True, **attributes)
    # In eval mode the norm is a fixed scale and shift for each channel.
    zeros, ones = (partial(call.filled, running_mean.shape, value) for value in (0, 1))
    normalised = call.op("BatchNormInference", x, ones(), zeros(), running_mean, running_variance, **attributes)
    return [
        call.op("BatchNormInference", dy, scale or ones(), zeros(), zeros(), running_variance, **attributes),
        call.op("BiasAddBackward", call.op("Multiply", dy, normalised), data_format="NCX"),
        call.op("BiasAddBackward", dy, data_format="NCX"),
    ]


def _max_pool(
    call: Call, dy: Operand, x: Operand, kernel: Ints, strides: Ints, padding: Ints, dilations: Ints, ceil: bool
) -> LogicalTensor:
    rank = x.rank - 2
    window = window_attributes(rank, strides or kernel, padding, dilations)
    return call.op("MaxPoolBackward", x, dy, **pool_attributes(rank, x, kernel, ceil), **window)


def _average_pool(
    rank: int,
    call: Call,
    dy: Operand,
    x: Operand,
    kernel: Ints,
    strides: Ints,
    padding: Ints,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> LogicalTensor:
    require(divisor is None, "it has a divisor of its own")
    attributes = pool_attributes(rank, x, kernel, ceil) | window_attributes(rank, strides or kernel, padding)
    return call.op("AvgPoolBackward", dy, call.integers(x.shape), exclude_pad=not counts_padding, **attributes)


def _adaptive_average_pool(rank: int, call: Call, dy: Operand, x: Operand) -> LogicalTensor:
    kernel = even_kernel(x, dy.shape[-rank:])
    return _average_pool(rank, call, dy, x, kernel, kernel, [0], False, False, None)


def _activation(kind: str, call: Call, dy: Operand, x: Operand, **attributes: Any) -> LogicalTensor:
    return call.op(f"{kind}Backward", x, dy, **attributes)


def _threshold(call: Call, dy: Operand, x: Operand, threshold: float) -> LogicalTensor:
    require(threshold == 0, "its threshold is not 0")
    return call.op("ReLUBackward", x, dy)


def _elu(
    call: Call, dy: Operand, alpha: float, scale: float, input_scale: float, is_result: bool, x: Operand
) -> LogicalTensor:
    require(scale == input_scale == 1, "it scales its input or its result")
    return call.op("EluBackward", x, dy, alpha=alpha, use_dst=is_result)


def _gelu(call: Call, dy: Operand, x: Operand, form: str) -> LogicalTensor:
    return call.op("GELUBackward", x, dy, mode="gelu_tanh" if form == "tanh" else "gelu_erf")


def _softplus(call: Call, dy: Operand, x: Operand, beta: float, threshold: float) -> LogicalTensor:
    check_softplus(threshold)
    return call.op("SoftPlusBackward", x, dy, beta=beta)


def _softmax(call: Call, dy: Operand, y: Operand, axis: int, _: object) -> LogicalTensor:
    total = call.op("ReduceSum", call.op("Multiply", dy, y), axes=[axis], keep_dims=True)
    return call.op("Multiply", call.op("Subtract", dy, total), y)


def _log_softmax(call: Call, dy: Operand, y: Operand, axis: int, _: object) -> LogicalTensor:
    total = call.op("ReduceSum", dy, axes=[axis], keep_dims=True)
    return call.op("Subtract", dy, call.op("Multiply", call.op("Exp", y), total))


def _slice(
    call: Call, dy: Operand, shape: Sequence[TorchSize], axis: int, start: int, stop: int, step: int
) -> LogicalTensor:
    """Zeros where the slice left elements out."""
    require(step == 1, "it skips elements")
    require(not symbols_in([start, stop, shape[axis]]), "its bounds change from call to call")
    before = slice(start, stop).indices(int(shape[axis]))[0]
    pads = call.integers([before, shape[axis] - before - dy.shape[axis]])
    return call.op("Pad", dy, pads, None, call.integers([axis]), mode="constant", value=0.0)


RULES: dict[str, Rule] = {
    **{f"aten.{name}_backward.default": partial(_activation, kind) for name, kind in _FROM_INPUT.items()},
    **{
        f"aten.{name}_backward.default": partial(_activation, kind, use_dst=True) for name, kind in _FROM_RESULT.items()
    },
    **{f"aten._adaptive_avg_pool{rank}d_backward.default": partial(_adaptive_average_pool, rank) for rank in (2, 3)},
    **{f"aten.avg_pool{rank}d_backward.default": partial(_average_pool, rank) for rank in (2, 3)},
    "aten._log_softmax_backward_data.default": _log_softmax,
    "aten._softmax_backward_data.default": _softmax,
    "aten.convolution_backward.default": _convolution,
    "aten.elu_backward.default": _elu,
    "aten.gelu_backward.default": _gelu,
    "aten.hardsigmoid_backward.default": partial(_activation, "HardSigmoid", alpha=1 / 6, beta=0.5),
    "aten.hardtanh_backward.default": lambda call, dy, x, low, high: _activation(
        "Clamp", call, dy, x, min=low, max=high
    ),
    "aten.leaky_relu_backward.default": lambda call, dy, x, slope, _: _activation(
        "LeakyReLU", call, dy, x, alpha=slope
    ),
    "aten.native_batch_norm_backward.default": _batch_norm,
    "aten.slice_backward.default": _slice,
    "aten.softplus_backward.default": _softplus,
    "aten.threshold_backward.default": _threshold,
    "tilewright.max_pool_backward.default": _max_pool,
}
