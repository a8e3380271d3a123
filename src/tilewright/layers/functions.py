"""The convolutions that take their weights in each call."""

from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.convolution.selector import AlgorithmName
from tilewright.dtypes import widened
from tilewright.errors import InvalidArgumentError
from tilewright.jit import current_target
from tilewright.layers.options import ACTIVATIONS, Padding, Sizes, one_of, per_axis, remembered, window_attributes
from tilewright.layers.stack import Stack, StackLayer, float_array, shared_stack, spatial_rank, weight_array
from tilewright.ops.attributes import checked
from tilewright.ops.checks import DataFormat
from tilewright.runtime.planner import Settings
from tilewright.runtime.precision import checked_precision
from tilewright.runtime.threads import resolve_threads


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    data_format: str = "NCX",
    weights_format: str = "OIX",
    algorithm: str = "auto",
    exact: bool = False,
    precision: str = "float32",
    threads: int | None = None,
) -> np.ndarray:
    """activation(x convolved with weight + bias), in 1-D, 2-D or 3-D. `Conv` packs the weights once for many calls."""
    weight = weight_array("weight", weight)
    window = (spatial_rank("weight", weight), stride, padding, dilation)
    layer = _conv_layer(window, (groups, data_format, weights_format, algorithm), activation, bias is not None)
    return _run((layer,), layer_settings(threads, exact, precision), weight.dtype, x=x, weight=weight, bias=bias)


@remembered
def _conv_layer(window: tuple[Any, ...], common: tuple[Any, ...], activation: str | None, has_bias: bool) -> StackLayer:
    attributes = window_attributes(*window) | common_attributes(*common)
    return StackLayer.of("Convolution", "conv", has_bias, activation, **attributes)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    data_format: str = "NCX",
    weights_format: str = "IOX",
    algorithm: str = "auto",
    exact: bool = False,
    precision: str = "float32",
    threads: int | None = None,
) -> np.ndarray:
    """The transpose of `conv`, as torch defines it. Padding crops the result; `output_padding` lengthens its end."""
    weight = weight_array("weight", weight)
    rank = spatial_rank("weight", weight)
    attributes = window_attributes(rank, stride, padding, dilation)
    attributes["output_padding"] = per_axis("output_padding", output_padding, rank, 0)
    attributes |= common_attributes(groups, data_format, weights_format, algorithm)
    layer = StackLayer.of("ConvTranspose", "conv_transpose", bias is not None, activation, **attributes)
    return _run((layer,), layer_settings(threads, exact, precision), weight.dtype, x=x, weight=weight, bias=bias)


def separable_conv(
    x: Any,
    depthwise: Any,
    pointwise: Any,
    bias: Any = None,
    *,
    depthwise_bias: Any = None,
    depthwise_activation: str | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    activation: str | None = None,
    data_format: str = "NCX",
    weights_format: str = "OIX",
    exact: bool = False,
    precision: str = "float32",
    threads: int | None = None,
) -> np.ndarray:
    """A depthwise convolution and then a pointwise one, band by band: the tensor between them never exists whole.

    Both weights are as `conv` takes them. `stride`, `padding` and `dilation` are the depthwise one's.
    """
    depthwise = weight_array("depthwise", depthwise)
    x = float_array("x", x, depthwise.dtype)
    pointwise = weight_array("pointwise", pointwise, depthwise.dtype)
    rank = spatial_rank("depthwise", depthwise)
    is_oix = one_of("weights_format", ("OIX", "XIO"), weights_format) == "OIX"
    if x.ndim != depthwise.ndim or depthwise.shape[1 if is_oix else -2] != 1:
        raise InvalidArgumentError(
            f"depthwise has shape {depthwise.shape}, but needs the rank of x {x.shape} and 1 input channel in a group."
        )
    if (pointwise.shape[2:] if is_oix else pointwise.shape[:-2]) != (1,) * rank:
        raise InvalidArgumentError(f"pointwise has shape {pointwise.shape}, but its kernel must be {(1,) * rank}.")
    channels = x.shape[1 if checked("data_format", DataFormat, data_format) == "NCX" else -1]
    # The ops would speak of `groups` and `activation`, which are not what this caller wrote.
    if not channels or (filters := depthwise.shape[0 if is_oix else -1]) % channels:
        raise InvalidArgumentError(
            f"x has {channels} channels, but depthwise {depthwise.shape} needs the same number of filters for each."
        )
    if (needed := pointwise.shape[1 if is_oix else -2]) != filters:
        raise InvalidArgumentError(
            f"depthwise {depthwise.shape} gives {filters} channels, but pointwise {pointwise.shape} needs {needed}."
        )
    if depthwise_activation is not None:
        one_of("depthwise_activation", ACTIVATIONS, depthwise_activation)
    first = window_attributes(rank, stride, padding, dilation) | {"banded": True}
    first |= common_attributes(channels, data_format, weights_format, "auto")
    second = common_attributes(1, data_format, weights_format, "auto")
    layers = (
        StackLayer.of("Convolution", "depthwise", depthwise_bias is not None, depthwise_activation, **first),
        StackLayer.of("Convolution", "pointwise", bias is not None, activation, **second),
    )
    arrays = {"depthwise": depthwise, "depthwise_bias": depthwise_bias, "pointwise": pointwise, "bias": bias}
    return _run(layers, layer_settings(threads, exact, precision), depthwise.dtype, x=x, **arrays)


def common_attributes(groups: int, data_format: str, weights_format: str, algorithm: str) -> dict[str, Any]:
    return {
        "groups": checked("groups", int, groups),
        "data_format": checked("data_format", DataFormat, data_format),
        "weights_format": checked("weights_format", str, weights_format),
        "algorithm": checked("algorithm", AlgorithmName, algorithm),
    }


def layer_settings(threads: int | None, exact: bool, precision: str, tune: bool = False) -> Settings:
    precision = checked_precision(precision, exact)
    return _settings(resolve_threads(threads), bool(exact), bool(tune), current_target(), precision)


# Making a frozen dataclass, and comparing two of them, would take as long as a small convolution.
_settings = lru_cache(maxsize=16)(Settings)


def _run(layers: tuple[StackLayer, ...], settings: Settings, dtype: np.dtype, **arrays: Any) -> np.ndarray:
    given = [float_array(name, value, dtype) for name, value in arrays.items() if value is not None or name == "x"]
    if ("algorithm", "pruned") in layers[0].attributes:
        # Its plan depends on the weights' values, so none can be kept for the next call.
        return Stack(layers, settings, [widened(array) for array in given[1:]])(given[0])
    return shared_stack(layers, settings)(*given)
