"""The rules for ops that make constants, and that reshape, cut, join and resize tensors."""

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.logical_tensor import LogicalTensor


def _constant(node: OnnxNode) -> LogicalTensor:
    for name, kind, dtype in (
        ("value", np.ndarray, None),
        ("sparse_value", np.ndarray, None),
        ("value_float", float, np.float32),
        ("value_floats", tuple, np.float32),
        ("value_int", int, np.int64),
        ("value_ints", tuple, np.int64),
    ):
        if node.has(name):
            return node.constant(node.get(name, kind), dtype)
    raise UnsupportedError("only numbers are supported as its value. Handle text outside the model.")


def _constant_of_shape(node: OnnxNode) -> LogicalTensor:
    value = node.get("value", np.ndarray, np.zeros(1, np.float32))
    if value.size != 1:
        raise InvalidArgumentError(f"its value has shape {value.shape}, but must be one number.")
    return node.op("Expand", node.constant(value.reshape(())), *node.inputs)


def _slice(node: OnnxNode) -> LogicalTensor:
    lists = [node.list_input(number, name) for number, name in enumerate(("starts", "ends", "axes"), 1)]
    return node.op("Slice", node.input(0), *lists, node.input(4))


def _split(node: OnnxNode) -> list[LogicalTensor]:
    parts = len(node.output_names)
    inputs = [node.input(0), node.list_input(1, "split")]
    if node.get("num_outputs", int, parts) != parts:
        raise InvalidArgumentError(f"num_outputs is {node.get('num_outputs', int)}, but it has {parts} outputs.")
    axis = node.get("axis", int, 0)
    return node.op_with_outputs("Split", inputs, parts, axis=axis, parts=parts, uneven=node.opset >= 18)


def _blocks(kind: str) -> Rule:
    return lambda node: node.op(
        kind, *node.inputs, blocksize=node.get("blocksize", int), mode=node.get("mode", str, "DCR")
    )


def _pad(node: OnnxNode) -> LogicalTensor:
    inputs = node.input(0), node.list_input(1, "pads"), node.input(2), node.input(3)
    return node.op("Pad", *inputs, mode=node.get("mode", str, "constant"), value=node.get("value", float, 0.0))


def _upsample(node: OnnxNode) -> LogicalTensor:
    """The rule for Upsample, and for Resize before opset 11."""
    scales = node.constant(node.get("scales", tuple), np.float32) if node.has("scales") else node.input(1)
    mode = node.get("mode", str, "nearest")
    return node.op(
        "Resize",
        node.input(0),
        None,
        scales,
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="simple",
    )


def _resize(node: OnnxNode) -> LogicalTensor:
    if node.opset < 11:
        return _upsample(node)
    names = {
        "antialias": int,
        "axes": tuple,
        "coordinate_transformation_mode": str,
        "cubic_coeff_a": float,
        "exclude_outside": int,
        "extrapolation_value": float,
        "keep_aspect_ratio_policy": str,
        "mode": str,
        "nearest_mode": str,
    }
    attributes = {name: node.get(name, kind) for name, kind in names.items() if node.has(name)}
    roi = node.input(1) if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize" else None
    return node.op("Resize", node.input(0), roi, *node.inputs[2:], **attributes)


RULES: dict[str, Rule] = {
    "Concat": lambda node: node.op("Concat", *node.inputs, axis=node.get("axis", int)),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _blocks("DepthToSpace"),
    "Expand": same_as("Expand"),
    "Flatten": same_as("Flatten", axis=1),
    "Pad": _pad,
    "Reshape": lambda node: node.op("Reshape", *node.inputs, special_zero=not node.get("allowzero", int, 0)),
    "Resize": _resize,
    "Shape": lambda node: node.op(
        "Shape", *node.inputs, start=node.get("start", int, 0), end=node.get("end", int, None)
    ),
    "Size": same_as("Size"),
    "Slice": _slice,
    "SpaceToDepth": _blocks("SpaceToDepth"),
    "Split": _split,
    "Squeeze": lambda node: node.op("Squeeze", node.input(0), node.list_input(1, "axes")),
    "Tile": same_as("Tile"),
    "Transpose": lambda node: node.op("StaticTranspose", *node.inputs, order=node.get("perm", tuple, ())),
    "Unsqueeze": lambda node: node.op("Unsqueeze", node.input(0), node.list_input(1, "axes")),
    "Upsample": _upsample,
}
