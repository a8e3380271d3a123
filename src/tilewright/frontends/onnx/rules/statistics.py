"""The rules for reductions, normalisations and softmaxes."""

from functools import partial

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.frontends.onnx.tensors import element_type
from tilewright.logical_tensor import LogicalTensor

_FLOAT32 = 1
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


def _reduce(kind: str, node: OnnxNode) -> LogicalTensor:
    keep_dims = node.get("keepdims", int, 1) != 0
    all_if_empty = not node.get("noop_with_empty_axes", int, 0)
    return node.op(kind, node.input(0), node.list_input(1, "axes"), keep_dims=keep_dims, all_if_empty=all_if_empty)


def _position(kind: str, node: OnnxNode) -> LogicalTensor:
    keep_dims = node.get("keepdims", int, 1) != 0
    last = node.get("select_last_index", int, 0) != 0
    return node.op(kind, *node.inputs, axis=node.get("axis", int, 0), keep_dims=keep_dims, last=last)


def _softmax(kind: str, node: OnnxNode) -> LogicalTensor:
    is_old = node.opset < 13
    return node.op(kind, *node.inputs, axis=node.get("axis", int, 1 if is_old else -1), flatten=is_old)


def _epsilon(node: OnnxNode) -> float:
    return node.get("epsilon", float, 1e-5)


def _inverse_deviation(node: OnnxNode, variance: LogicalTensor | None) -> LogicalTensor:
    return node.op("Pow", node.op("Linear", variance, beta=_epsilon(node)), beta=-0.5)


def _as_wide_as(node: OnnxNode, x: LogicalTensor | None, like: LogicalTensor | None) -> LogicalTensor | None:
    """`x`, cast to the float width of `like`. Some norms may mix float32 and float64."""
    have, want = map(node.draft.types.width, (x, like))
    return node.op("TypeCast", x, output_type=np.dtype(f"f{want}")) if have and want and have != want else x


def _batch_norm(node: OnnxNode) -> list[LogicalTensor]:
    inputs = [_as_wide_as(node, x, node.input(0)) for x in node.inputs]
    spatial = node.get("spatial", int, 1) != 0
    # Before opset 14, only its further outputs show that a node is in training mode.
    if not node.get("training_mode", int, 0) and not any(node.output_names[1:]):
        return [node.op("BatchNormInference", *inputs, epsilon=_epsilon(node), data_format="NCX", spatial=spatial)]
    if not spatial:
        raise UnsupportedError("training mode is not supported with spatial=0. Export the model in eval mode.")
    # The running statistics may be wider than the input, so they are updated here.
    reads = [*inputs[:1], *inputs[3:], *inputs[1:3]]
    attributes = {"epsilon": _epsilon(node), "data_format": "NCX"}
    y, _, _, mean, variance = node.op_with_outputs("BatchNormForwardTraining", reads, 5, **attributes)
    momentum = node.get("momentum", float, 0.9)

    def running(old: LogicalTensor | None, new: LogicalTensor) -> LogicalTensor:
        step = node.op("Linear", _as_wide_as(node, new, old), alpha=1 - momentum)
        return node.op("Add", node.op("Linear", old, alpha=momentum), step)

    # The last two are what ONNX Runtime saves for the gradient.
    results = [y, running(node.input(3), mean), running(node.input(4), variance)]
    return [*results, mean, _inverse_deviation(node, variance)][: len(node.output_names)]


def _layer_norm(node: OnnxNode) -> list[LogicalTensor]:
    keep_stats = any(node.output_names[1:])
    attributes = {"begin_norm_axis": node.get("axis", int, -1), "epsilon": _epsilon(node), "keep_stats": keep_stats}
    results = node.op_with_outputs("LayerNorm", node.inputs, 3 if keep_stats else 1, keep_dims=True, **attributes)
    stats = [*results[1:2], *(_inverse_deviation(node, variance) for variance in results[2:])]
    stats_type = node.get("stash_type", int, _FLOAT32)
    if stats_type != _FLOAT32 or node.draft.types.width(node.input(0)) == 8:
        stats = [node.op("TypeCast", x, output_type=element_type(stats_type)) for x in stats]
    for x in stats:
        node.draft.types.state(x, stats_type)
    return [results[0], *stats]


def _rms_norm(node: OnnxNode) -> LogicalTensor:
    inputs = _as_wide_as(node, node.input(0), node.input(1)), *node.inputs[1:]
    return node.op("RMSNorm", *inputs, begin_norm_axis=node.get("axis", int, -1), epsilon=_epsilon(node))


def _group_norm(node: OnnxNode) -> LogicalTensor:
    attributes = {"groups": node.get("num_groups", int), "epsilon": _epsilon(node), "scales_groups": node.opset < 21}
    return node.op("GroupNorm", *node.inputs, keep_stats=False, data_format="NCX", **attributes)


def _lp_norm(node: OnnxNode) -> LogicalTensor:
    x = node.input(0)
    order = node.get("p", int, 2)
    if order not in (1, 2):
        raise InvalidArgumentError(f"p is {order}, but must be 1 or 2.")
    return node.op("DivideOrZero", x, node.op(f"ReduceL{order}", x, axes=[node.get("axis", int, -1)], keep_dims=True))


def _mean_variance_norm(node: OnnxNode) -> LogicalTensor:
    # across_channels and normalize_variance are from the experimental op that ONNX Runtime runs before opset 9.
    axes = node.get("axes", tuple, (0, 1, 2, 3) if node.get("across_channels", int, 0) else (0, 2, 3))
    mean = partial(node.op, "ReduceMean", axes=axes, keep_dims=True, all_if_empty=True)
    nearly_centred = node.op("Subtract", node.input(0), mean(node.input(0)))
    # The second mean is what rounding took from the first, which matters if the spread is small beside it.
    centred = node.op("Subtract", nearly_centred, mean(nearly_centred))
    if not node.get("normalize_variance", int, 1):
        return centred
    deviation = node.op("Sqrt", mean(node.op("Square", centred)))
    return node.op("Divide", centred, node.op("Linear", deviation, beta=node.get("epsilon", float, 1e-9)))


def _lrn(node: OnnxNode) -> LogicalTensor:
    numbers = {name: node.get(name, float, value) for name, value in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0))}
    return node.op("LRN", *node.inputs, size=node.get("size", int), **numbers)


RULES: dict[str, Rule] = {
    **{f"Reduce{name}": partial(_reduce, f"Reduce{name}") for name in _REDUCTIONS},
    "ArgMax": partial(_position, "ArgMax"),
    "ArgMin": partial(_position, "ArgMin"),
    "BatchNormalization": _batch_norm,
    "CumProd": same_as("CumProd", exclusive=0, reverse=0),
    "CumSum": same_as("CumSum", exclusive=0, reverse=0),
    "GroupNormalization": _group_norm,
    "Hardmax": partial(_softmax, "Hardmax"),
    "InstanceNormalization": lambda node: node.op(
        "InstanceNorm", *node.inputs, epsilon=_epsilon(node), data_format="NCX"
    ),
    "LayerNormalization": _layer_norm,
    "LogSoftmax": partial(_softmax, "LogSoftmax"),
    "LpNormalization": _lp_norm,
    "LRN": _lrn,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
    "Softmax": partial(_softmax, "SoftMax"),
}
