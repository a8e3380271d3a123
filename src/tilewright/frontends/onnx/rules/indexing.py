"""The rules for ops that gather, scatter and select elements, and for ops that generate tensors."""

from tilewright.dtypes import computed_type
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.frontends.onnx.tensors import element_type
from tilewright.logical_tensor import LogicalTensor


def _top_k(node: OnnxNode) -> list[LogicalTensor]:
    k = node.constant(node.get("k", int), "int64") if node.has("k") else node.input(1)
    axis = node.get("axis", int, -1)
    largest = node.get("largest", int, 1) != 0
    return node.op_with_outputs("TopK", [node.input(0), k], 2, axis=axis, largest=largest)


def _suppression(node: OnnxNode) -> LogicalTensor:
    is_centred = node.get("center_point_box", int, 0)
    kept = node.op_with_outputs("NonMaxSuppression", node.inputs, 3, center_point_box=is_centred)
    return node.op("NonMaxSuppressionRows", *kept)


def _compress(node: OnnxNode) -> LogicalTensor:
    axis = node.get("axis", int, None)
    return node.op("Compress", *node.inputs, node.op("CountCompressed", *node.inputs, axis=axis), axis=axis)


def _unique(node: OnnxNode) -> list[LogicalTensor]:
    return node.op_with_outputs(
        "Unique", node.inputs, 4, axis=node.get("axis", int, None), sorted=node.get("sorted", int, 1)
    )


def _eye_like(node: OnnxNode) -> LogicalTensor:
    """EyeLike reads only its input's shape, so with a stated type it is computed in advance."""
    like = node.input(0)
    if node.has("dtype"):
        like = node.constant(0, computed_type(element_type(node.get("dtype", int))))
    return node.op("EyeLike", node.op("Shape", *node.inputs), like, column=node.get("k", int, 0))


def _random(node: OnnxNode, distribution: str, offset: float, scale: float) -> LogicalTensor:
    seed = {"seed": node.get("seed", float)} if node.has("seed") else {}
    return node.op(
        "SeededRandom" if seed else "Random",
        *node.inputs,
        distribution=distribution,
        offset=offset,
        scale=scale,
        shape=() if node.input(0) else node.get("shape", tuple),
        dtype=computed_type(element_type(node.get("dtype", int))) if node.has("dtype") else None,
        **seed,
    )


def _normal(node: OnnxNode) -> LogicalTensor:
    return _random(node, "normal", node.get("mean", float, 0.0), node.get("scale", float, 1.0))


def _uniform(node: OnnxNode) -> LogicalTensor:
    low = node.get("low", float, 0.0)
    return _random(node, "uniform", low, node.get("high", float, 1.0) - low)


RULES: dict[str, Rule] = {
    "Compress": _compress,
    "EyeLike": _eye_like,
    "Gather": same_as("Gather", axis=0),
    "GatherElements": same_as("GatherElements", axis=0),
    "GatherND": same_as("GatherND", batch_dims=0),
    "NonMaxSuppression": _suppression,
    "NonZero": lambda node: node.op("NonZero", *node.inputs, node.op("CountNonZero", *node.inputs)),
    "OneHot": lambda node: node.op("OneHot", *node.inputs, axis=node.get("axis", int, -1), wraps=node.opset >= 11),
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "Range": same_as("Range"),
    "ReverseSequence": same_as("ReverseSequence", batch_axis=1, time_axis=0),
    "Scatter": same_as("ScatterElements", axis=0),
    "ScatterElements": same_as("ScatterElements", axis=0, reduction="none"),
    "ScatterND": same_as("ScatterND", reduction="none"),
    "TensorScatter": same_as("TensorScatter", axis=-2, mode="linear"),
    "TopK": _top_k,
    "Trilu": same_as("Trilu", upper=1),
    "Unique": _unique,
}
