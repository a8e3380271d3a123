"""The rules for experimental ops that ONNX has dropped, but that ONNX Runtime still runs. Old converters wrote them."""

import numpy as np

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.logical_tensor import LogicalTensor


def _between_scales(kind: str) -> Rule:
    """The rule for alpha * kind(beta * x)."""

    def translate(node: OnnxNode) -> LogicalTensor:
        inner = node.op("Linear", *node.inputs, alpha=node.get("beta", float))
        return node.op("Linear", node.op(kind, inner), alpha=node.get("alpha", float))

    return translate


def _image_scaler(node: OnnxNode) -> LogicalTensor:
    scaled = node.op("Linear", *node.inputs, alpha=node.get("scale", float, 1.0))
    if not node.has("bias"):
        return scaled
    bias = node.op("CastLike", node.constant(node.get("bias", tuple), np.float32), scaled)
    return node.op("BiasAdd", scaled, bias, data_format="NCX")


def _crop(node: OnnxNode) -> LogicalTensor:
    return node.op("Crop", *node.inputs, border=node.get("border", tuple), size=node.get("scale", tuple, ()))


RULES: dict[str, Rule] = {
    "Affine": same_as("Linear", alpha=1.0, beta=0.0),
    "Crop": _crop,
    "DynamicSlice": same_as("Slice"),
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _between_scales("SoftPlus"),
    "Scale": lambda node: node.op("Linear", *node.inputs, alpha=node.get("scale", float, 1.0)),
    "ScaledTanh": _between_scales("Tanh"),
}
