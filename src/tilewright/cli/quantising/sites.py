"""Finds the places where a float model can be quantised."""

from collections import Counter
from typing import NamedTuple

import onnx

PRODUCTS = ("Conv", "Gemm", "MatMul")


class Layer(NamedTuple):
    name: str
    weights: onnx.TensorProto
    filter_axis: int
    """The axis of the weights that has a scale for each position."""
    groups: int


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
        weights = constants.get(node.input[1])
        if weights is None or weights.data_type != onnx.TensorProto.FLOAT or 0 in weights.dims:
            continue
        if not all(name in constants for name in node.input[2:]):
            continue
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == "Conv":
            layer = Layer(node.name, weights, 0, numbers.get("group", 1))
            channel_axis = 1 - len(weights.dims)
        elif len(weights.dims) == 2:
            layer = Layer(node.name, weights, 0 if numbers.get("transB") else 1, 1)
            channel_axis = -2 if numbers.get("transA") else -1
        else:
            continue
        site = sites.setdefault(node.input[0], Site(node.input[0], [], channel_axis))
        if site.channel_axis == channel_axis:
            site.layers.append(layer)
    return list(sites.values())


def count_uses(model: onnx.ModelProto) -> Counter[str]:
    """How often each tensor is an output, or the input of a node in the main graph."""
    uses = Counter(name for node in model.graph.node for name in node.input)
    uses.update(value.name for value in model.graph.output)
    return uses
