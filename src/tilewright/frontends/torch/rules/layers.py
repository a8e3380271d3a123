"""The rules for convolutions, products, pools, norms and interpolation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.frontends.torch.call import Call, Operand, Rule, TorchSize, require, same_as, symbols_in
from tilewright.logical_tensor import LogicalTensor

Ints = Sequence[int]


def each_axis(values: Ints, rank: int) -> list[int]:
    """A number for each axis. ATen lets one number stand for them all."""
    return list(values) * rank if len(values) == 1 else list(values)


def window_attributes(rank: int, strides: Ints, padding: Ints, dilations: Ints = (1,)) -> dict[str, Any]:
    lists = {"strides": strides, "pads_begin": padding, "pads_end": padding, "dilations": dilations}
    return {name: each_axis(values, rank) for name, values in lists.items()} | {"data_format": "NCX"}


def _convolution(
    call: Call,
    x: Operand,
    weights: Operand,
    bias: Operand | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> LogicalTensor:
    window = window_attributes(x.rank - 2, strides, padding, dilations)
    if not transposed:
        return call.op("Convolution", x, weights, bias, groups=groups, weights_format="OIX", **window)
    window["output_padding"] = each_axis(output_padding, x.rank - 2)
    return call.op("ConvTranspose", x, weights, bias, groups=groups, weights_format="IOX", **window)


def _product(call: Call, a: Operand, b: Operand, bias: Operand | None = None) -> LogicalTensor:
    """A matrix product, whose rows are split into the leading axes of the call's result."""
    return call.op("MatMul", call.reshaped(a, [*call.shape[:-1], a.shape[-1]]), b, bias)


def _add_product(call: Call, bias: Operand, a: Operand, b: Operand, beta: float, alpha: float) -> LogicalTensor:
    require(alpha == beta == 1, "it scales its terms")
    return _product(call, a, b, bias)


def pool_attributes(rank: int, x: Operand, kernel: Ints, ceil: bool) -> dict[str, Any]:
    require(x.rank == rank + 2, "its input has no batch axis")
    return {"kernel": each_axis(kernel, rank), "rounding_type": "ceil" if ceil else "floor"}


def _pool(kind: str, rank: int, call: Call, x: Operand, kernel: Ints, ceil: bool, **attributes: Any) -> LogicalTensor:
    return call.op(kind, x, **pool_attributes(rank, x, kernel, ceil), **attributes)


def _max_pool(
    rank: int, call: Call, x: Operand, kernel: Ints, strides: Ints, padding: Ints, dilations: Ints, ceil: bool
) -> LogicalTensor:
    return _pool(
        "MaxPool", rank, call, x, kernel, ceil, **window_attributes(rank, strides or kernel, padding, dilations)
    )


def _average_pool(
    rank: int,
    call: Call,
    x: Operand,
    kernel: Ints,
    strides: Ints,
    padding: Ints,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> LogicalTensor:
    require(divisor is None, "it has a divisor of its own")
    window = window_attributes(rank, strides or kernel, padding)
    return _pool("AvgPool", rank, call, x, kernel, ceil, exclude_pad=not counts_padding, **window)


def even_kernel(x: Operand, sizes: Sequence[TorchSize]) -> Ints:
    """The one size of the windows with which an adaptive pool gives these sizes."""
    whole = x.shape[-len(sizes) :]
    is_even = not symbols_in([*whole, *sizes]) and all(size % parts == 0 for size, parts in zip(whole, sizes))
    require(is_even, "its windows may differ in size")
    return [size // parts for size, parts in zip(whole, sizes)]


def _adaptive_pool(kind: str, whole: str, call: Call, x: Operand, sizes: Ints, **attributes: Any) -> LogicalTensor:
    rank = len(sizes)
    if all(size == 1 for size in sizes):
        return call.op(whole, x, axes=range(-rank, 0), keep_dims=True)
    kernel = even_kernel(x, sizes)
    return _pool(kind, rank, call, x, kernel, False, **window_attributes(rank, kernel, [0]), **attributes)


def _affine(call: Call, shape: Sequence[Any], scale: Operand | None, shift: Operand | None) -> list[Any]:
    return [scale or call.filled(shape, 1), shift or call.filled(shape, 0)]


def _batch_norm(
    call: Call,
    x: Operand,
    scale: Operand | None,
    shift: Operand | None,
    mean: Operand,
    variance: Operand,
    momentum: float,
    epsilon: float,
) -> LogicalTensor:
    parameters = _affine(call, mean.shape, scale, shift)
    return call.op("BatchNormInference", x, *parameters, mean, variance, epsilon=epsilon, data_format="NCX")


def _own_norm(
    kind: str, call: Call, x: Operand, scale: Operand | None, shift: Operand | None, **attributes: Any
) -> LogicalTensor:
    """A norm by the input's own moments."""
    given = scale or shift
    parameters = _affine(call, given.shape, scale, shift) if given else []
    return call.op(kind, x, *parameters, use_affine=bool(given), keep_stats=False, **attributes)


def _training_batch_norm(
    call: Call,
    x: Operand,
    scale: Operand | None,
    shift: Operand | None,
    mean: Operand | LogicalTensor,
    variance: Operand | LogicalTensor,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[LogicalTensor]:
    """The result, the batch's mean and inverse deviation, and the new running mean and variance."""
    require(training, "it is in eval mode, and was traced as an update")
    attributes = {"momentum": 1 - momentum, "epsilon": epsilon, "data_format": "NCX", "like_torch": True}
    y, *statistics = call.results("BatchNormForwardTraining", 5, x, mean, variance, scale, shift, **attributes)
    return [y, *statistics[2:], *statistics[:2]]


def _untracked_batch_norm(
    call: Call,
    x: Operand,
    scale: Operand | None,
    shift: Operand | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> LogicalTensor | list[LogicalTensor]:
    """torch writes an instance norm as a batch norm of one image, which has the channels of the whole batch."""
    if training and x.shape[0] == 1 and call.used_results == 1:
        return _own_norm("InstanceNorm", call, x, scale, shift, epsilon=epsilon, data_format="NCX")
    unused = call.filled(x.shape[1:2], 0)
    return _training_batch_norm(call, x, scale, shift, unused, unused, training, momentum, epsilon)[:3]


def _group_norm(call: Call, x: Operand, scale: Operand | None, shift: Operand | None, *numbers: Any) -> LogicalTensor:
    *_, groups, epsilon = numbers
    return _own_norm("GroupNorm", call, x, scale, shift, groups=groups, epsilon=epsilon, data_format="NCX")


def _layer_norm(
    call: Call, x: Operand, shape: Ints, scale: Operand | None, shift: Operand | None, epsilon: float
) -> LogicalTensor:
    return _own_norm("LayerNorm", call, x, scale, shift, begin_norm_axis=-len(shape), epsilon=epsilon)


def _weight_norm(call: Call, direction: Operand, length: Operand, axis: int) -> LogicalTensor:
    others = [other for other in range(direction.rank) if other != axis % direction.rank]
    norm = call.op("ReduceL2", direction, axes=others, keep_dims=True)
    return call.op("Multiply", direction, call.op("Divide", length, norm))


def _interpolate(
    call: Call,
    x: Operand,
    sizes: Ints | None,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    recompute: bool | None,
) -> LogicalTensor:
    for size, scale in zip(x.shape[2:], () if recompute else scales or ()):
        # Only some of torch's kernels then ignore the scale. A size that varies may be as low as 2.
        rounds_to_integer = 1 < scale < 3 and 0 < scale % 1 * (size if isinstance(size, int) else 2) < 1
        require(not rounds_to_integer, "its scale may round to exactly 1 or 2")
    mode = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    attributes = {"mode": mode, "align_corners": bool(align_corners), "scales": None if recompute else scales}
    return call.op("Upsample", x, call.integers(call.shape[2:]), **attributes)


_adaptive_average = partial(_adaptive_pool, "AvgPool", "ReduceMean", exclude_pad=True)
_adaptive_max = partial(_adaptive_pool, "MaxPool", "ReduceMax")

RULES: dict[str, Rule] = {
    **{f"aten._adaptive_avg_pool{rank}d.default": _adaptive_average for rank in (2, 3)},
    **{f"aten.adaptive_max_pool{rank}d.default": _adaptive_max for rank in (2, 3)},
    **{f"aten.avg_pool{rank}d.default": partial(_average_pool, rank) for rank in (2, 3)},
    **{f"aten.max_pool{rank}d_with_indices.default": partial(_max_pool, rank) for rank in (2, 3)},
    "aten._native_batch_norm_legit.no_stats": _untracked_batch_norm,
    "aten._native_batch_norm_legit_functional.default": _training_batch_norm,
    "aten._native_batch_norm_legit_no_training.default": _batch_norm,
    "aten._weight_norm_interface.default": _weight_norm,
    "aten.addmm.default": _add_product,
    "aten.bmm.default": same_as("MatMul"),
    "aten.convolution.default": _convolution,
    "aten.mm.default": _product,
    "aten.native_group_norm.default": _group_norm,
    "aten.native_layer_norm.default": _layer_norm,
    "tilewright.interpolate.default": _interpolate,
}
