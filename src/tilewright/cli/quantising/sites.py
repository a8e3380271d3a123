"""Finds the places where a float model can be quantised."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from tilewright.frontends.onnx.ordering import names_read

PRODUCTS = ("Conv", "Gemm", "MatMul")


class Layer(NamedTuple):
    name: str
    weights: onnx.TensorProto
    filter_axis: int
    """The axis of the weights that has a scale for each position."""
    groups: int
    bias: np.ndarray | None
    """What is added to each filter's sum. A Gemm's `beta` is part of it."""


class Site(NamedTuple):
    """A tensor, and the layers that multiply it by constant weights. They are all quantised, or all kept in float32.

    No other tensor is rounded, so a model's outputs and whatever follows its last layers stay float32.
    """

    tensor: str
    layers: list[Layer]
    channel_axis: int
    """The tensor's axis that its layers sum over, counted from the end."""


def find_sites(model: onnx.ModelProto) -> list[Site]:
    """The sites of the main graph, in running order."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    sites: dict[str, Site] = {}
    for node in model.graph.node:
        if node.op_type not in PRODUCTS or node.domain not in ("", "ai.onnx") or node.input[0] in constants:
            continue
        if (layer := _layer(node, constants)) is None:
            continue
        if node.op_type == "Conv":
            channel_axis = 1 - len(layer.weights.dims)
        else:
            channel_axis = -2 if _attribute(node, "transA", 0) else -1
        site = sites.setdefault(node.input[0], Site(node.input[0], [], channel_axis))
        if site.channel_axis == channel_axis:
            site.layers.append(layer)
    return list(sites.values())


def _layer(node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto]) -> Layer | None:
    """A product as a layer, if its weights are constant floats, and it adds only one constant to each filter's sums."""
    weights = constants.get(node.input[1])
    if weights is None or weights.data_type != onnx.TensorProto.FLOAT or 0 in weights.dims:
        return None
    if node.op_type != "Conv" and len(weights.dims) != 2:
        return None
    filter_axis = 0 if node.op_type == "Conv" or _attribute(node, "transB", 0) else 1
    layer = Layer(node.name, weights, filter_axis, int(_attribute(node, "group", 1)), None)
    if not any(node.input[2:]):
        return layer
    bias = constants.get(node.input[2])
    if bias is None or any(size != 1 for size in bias.dims[:-1]):
        return None
    values = np.broadcast_to(numpy_helper.to_array(bias).ravel(), weights.dims[filter_axis])
    return layer._replace(bias=values * np.float32(_attribute(node, "beta", 1)))


def _attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    return next((onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def count_uses(model: onnx.ModelProto) -> Counter[str]:
    """For each tensor of the main graph, how many nodes read it, and one more if it is an output."""
    uses = Counter(name for node in model.graph.node for name in names_read(node))
    uses.update(value.name for value in model.graph.output)
    return uses
