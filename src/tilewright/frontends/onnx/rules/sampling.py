"""The rules for ops that sample images at given places, that fold blocks into images, and that transform signals."""

from typing import Any

from tilewright.dtypes import computed_type
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.frontends.onnx.tensors import element_type
from tilewright.logical_tensor import LogicalTensor

_FLOAT32 = 1
_SLIDING: dict[str, Any] = {"strides": (), "dilations": (), "pads": ()}
# The names of GridSample's modes before opset 20.
_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _grid_sample(node: OnnxNode) -> LogicalTensor:
    mode = node.get("mode", str, "linear")
    padding = node.get("padding_mode", str, "zeros")
    align_corners = node.get("align_corners", int, 0)
    return node.op(
        "GridSample", *node.inputs, mode=_OLD_MODES.get(mode, mode), padding_mode=padding, align_corners=align_corners
    )


def _roi_align(node: OnnxNode) -> LogicalTensor | list[LogicalTensor]:
    return same_as(
        "RoiAlign",
        coordinate_transformation_mode="half_pixel" if node.opset >= 16 else "output_half_pixel",
        mode="avg",
        output_height=1,
        output_width=1,
        sampling_ratio=0,
        spatial_scale=1.0,
    )(node)


def _dft(node: OnnxNode) -> LogicalTensor:
    axis = node.input(2) if node.opset >= 20 else node.constant(node.get("axis", int, 1), "int64")
    inverse = node.get("inverse", int, 0)
    onesided = node.get("onesided", int, 0)
    return node.op("DFT", node.input(0), node.input(1), axis, inverse=inverse, onesided=onesided)


def _mel_weight_matrix(node: OnnxNode) -> LogicalTensor:
    number = node.get("output_datatype", int, _FLOAT32)
    result = node.op("MelWeightMatrix", *node.inputs, dtype=computed_type(element_type(number)))
    node.draft.types.state(result, number)
    return result


RULES: dict[str, Rule] = {
    "Col2Im": same_as("Col2Im", **_SLIDING),
    "DeformConv": same_as("DeformConv", group=1, offset_group=1, kernel_shape=(), **_SLIDING),
    "DFT": _dft,
    "GridSample": _grid_sample,
    "MelWeightMatrix": _mel_weight_matrix,
    "RoiAlign": _roi_align,
    "STFT": same_as("STFT", onesided=1),
}
