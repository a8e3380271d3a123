"""The convolutions that take their weights in each call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.convolution.selector import AlgorithmName
from tilewright.errors import InvalidArgumentError
from tilewright.layers.calls import Keywords, call
from tilewright.layers.options import (
    ACTIVATIONS,
    Padding,
    Sizes,
    kernel_size,
    layer_settings,
    one_of,
    per_axis,
    remembered,
    surroundings,
    window_attributes,
)
from tilewright.layers.stack import Recipe, StackLayer, float_array, recipe_of, weight_array
from tilewright.ops.attributes import checked
from tilewright.ops.checks import DataFormat
from tilewright.runtime.array import Shape


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    data_format: str = "NCX",
    weights_format: str = "OIX",
    algorithm: str = "auto",
    exact: bool = False,
    precision: str = "float32",
    threads: int | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """activation(x convolved with weight + bias), in 1-D, 2-D or 3-D. `Conv` packs the weights once for many calls."""
    common = (groups, data_format, weights_format, algorithm)
    keywords = ((stride, padding, dilation), padding_mode, activation, common, (threads, exact, precision))
    return call(_prepare_conv, keywords, (x, weight) if bias is None else (x, weight, bias), out)


@remembered
def conv_recipe(
    weight: Shape,
    has_bias: bool,
    window: Keywords,
    padding_mode: str,
    activation: str | None,
    common: Keywords,
    settings: Keywords,
    _surroundings: object,
) -> Recipe:
    attributes = common_attributes(*common)
    taps = kernel_size("weight", weight, attributes["weights_format"])
    attributes |= window_attributes(taps, *window)
    layer = StackLayer.of("Convolution", "conv", has_bias, activation, **attributes).padded_by(padding_mode, taps)
    return recipe_of((layer,), layer_settings(*settings))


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
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The transpose of `conv`, as torch defines it. Padding crops the result; `output_padding` lengthens its end."""
    common = (groups, data_format, weights_format, algorithm)
    keywords = ((stride, padding, dilation), output_padding, activation, common, (threads, exact, precision))
    return call(_prepare_transposed, keywords, (x, weight) if bias is None else (x, weight, bias), out)


@remembered
def transposed_recipe(
    weight: Shape,
    has_bias: bool,
    window: Keywords,
    output_padding: Sizes,
    activation: str | None,
    common: Keywords,
    settings: Keywords,
    _surroundings: object,
) -> Recipe:
    attributes = common_attributes(*common)
    taps = kernel_size("weight", weight, attributes["weights_format"])
    attributes |= window_attributes(taps, *window)
    attributes["output_padding"] = per_axis("output_padding", output_padding, len(taps), 0)
    layer = StackLayer.of("ConvTranspose", "conv_transpose", has_bias, activation, **attributes)
    return recipe_of((layer,), layer_settings(*settings))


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
    padding_mode: str = "zeros",
    dilation: Sizes = 1,
    activation: str | None = None,
    data_format: str = "NCX",
    weights_format: str = "OIX",
    exact: bool = False,
    precision: str = "float32",
    threads: int | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """A depthwise convolution and then a pointwise one, band by band: the tensor between them never exists whole.

    Both weights are as `conv` takes them. The keywords of stride, padding and dilation are the depthwise one's.
    """
    depthwise = weight_array("depthwise", depthwise)
    dtype = depthwise.dtype
    x = float_array("x", x, dtype)
    pointwise = weight_array("pointwise", pointwise, dtype)
    arrays = [x, depthwise]
    if depthwise_bias is not None:
        arrays.append(weight_array("depthwise_bias", depthwise_bias, dtype))
    arrays.append(pointwise)
    if bias is not None:
        arrays.append(weight_array("bias", bias, dtype))
    recipe = _separable_recipe(
        (x.shape, depthwise.shape, pointwise.shape),
        (depthwise_bias is not None, bias is not None),
        (stride, padding, dilation),
        padding_mode,
        (depthwise_activation, activation),
        (data_format, weights_format),
        (threads, exact, precision),
        surroundings(x.size * (depthwise.size + pointwise.size)),
    )
    return recipe.run(arrays, out)


@remembered
def _separable_recipe(
    shapes: tuple[Shape, Shape, Shape],
    has_bias: tuple[bool, bool],
    window: Keywords,
    padding_mode: str,
    activations: Keywords,
    formats: tuple[str, str],
    settings: Keywords,
    _surroundings: object,
) -> Recipe:
    x, depthwise, pointwise = shapes
    data_format, weights_format = formats
    taps = kernel_size("depthwise", depthwise, weights_format)
    channels = _separable_channels(x, depthwise, pointwise, data_format, weights_format)
    if activations[0] is not None:
        one_of("depthwise_activation", ACTIVATIONS, activations[0])
    first = window_attributes(taps, *window) | {"banded": True}
    first |= common_attributes(channels, data_format, weights_format, "auto")
    second = common_attributes(1, data_format, weights_format, "auto")
    layers = (
        StackLayer.of("Convolution", "depthwise", has_bias[0], activations[0], **first).padded_by(padding_mode, taps),
        StackLayer.of("Convolution", "pointwise", has_bias[1], activations[1], **second),
    )
    return recipe_of(layers, layer_settings(*settings))


def _separable_channels(x: Shape, depthwise: Shape, pointwise: Shape, data_format: str, weights_format: str) -> int:
    """The input's channels, once the shapes are checked. The ops would speak of `groups`, which no caller wrote."""
    rank = len(depthwise) - 2
    is_oix = one_of("weights_format", ("OIX", "XIO"), weights_format) == "OIX"
    if len(x) != len(depthwise) or depthwise[1 if is_oix else -2] != 1:
        raise InvalidArgumentError(
            f"depthwise has shape {depthwise}, but needs the rank of x {x} and 1 input channel in a group."
        )
    if (pointwise[2:] if is_oix else pointwise[:-2]) != (1,) * rank:
        raise InvalidArgumentError(f"pointwise has shape {pointwise}, but its kernel must be {(1,) * rank}.")
    channels = x[1 if checked("data_format", DataFormat, data_format) == "NCX" else -1]
    if not channels or (filters := depthwise[0 if is_oix else -1]) % channels:
        raise InvalidArgumentError(
            f"x has {channels} channels, but depthwise {depthwise} needs the same number of filters for each."
        )
    if (needed := pointwise[1 if is_oix else -2]) != filters:
        raise InvalidArgumentError(
            f"depthwise {depthwise} gives {filters} channels, but pointwise {pointwise} needs {needed}."
        )
    return channels


def common_attributes(groups: int, data_format: str, weights_format: str, algorithm: str) -> dict[str, Any]:
    return {
        "groups": checked("groups", int, groups),
        "data_format": checked("data_format", DataFormat, data_format),
        "weights_format": checked("weights_format", str, weights_format),
        "algorithm": checked("algorithm", AlgorithmName, algorithm),
    }


def _arrays(x: Any, weight: Any, bias: Any = None) -> tuple[np.ndarray, ...]:
    """The arguments as arrays of the weight's type, less a bias that is None."""
    weight = weight_array("weight", weight)
    x = float_array("x", x, weight.dtype)
    return (x, weight) if bias is None else (x, weight, weight_array("bias", bias, weight.dtype))


def _prepare(recipe: Callable[..., Recipe], keywords: Keywords, *given: Any) -> tuple[Recipe, tuple[np.ndarray, ...]]:
    x, weight, *bias = arrays = _arrays(*given)
    return recipe(weight.shape, bool(bias), *keywords, surroundings(x.size * weight.size)), arrays


_prepare_conv = partial(_prepare, conv_recipe)
_prepare_transposed = partial(_prepare, transposed_recipe)
