"""The rules for experimental ops that ONNX has dropped, but that ONNX Runtime still runs. Old converters wrote them."""

import numpy as np

from tilewright.errors import InvalidArgumentError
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
    """`border` is the left, top, right and bottom. `scale`, if it is given, is the result's height and width."""
    size = node.get("scale", tuple, ())
    border = node.get("border", tuple)
    if len(border) != 4 or len(size) not in (0, 2) or not all(type(n) is int and n >= 0 for n in (*border, *size)):
        raise InvalidArgumentError(f"border is {border} and scale {size}, but they must be four sizes and two.")
    left, top, right, bottom = border
    x = node.input(0)
    starts = node.integer([top, left])
    if size:
        ends = node.op("Add", starts, node.integer(size))
    else:
        ends = node.op("Subtract", node.op("Shape", x, start=2), node.integer([bottom, right]))
    cropped = node.op("Slice", x, starts, ends, node.integer([2, 3]))
    # A Slice would only stop at the image's edge, so a Reshape refuses a crop that passes it.
    shape = node.op("Concat", node.op("Shape", x, end=2), node.op("Subtract", ends, starts), axis=0)
    return node.op("Reshape", cropped, shape, special_zero=False)


RULES: dict[str, Rule] = {
    "Affine": same_as("Linear", alpha=1.0, beta=0.0),
    "Crop": _crop,
    "DynamicSlice": same_as("Slice"),
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _between_scales("SoftPlus"),
    "Scale": lambda node: node.op("Linear", *node.inputs, alpha=node.get("scale", float, 1.0)),
    "ScaledTanh": _between_scales("Tanh"),
}
