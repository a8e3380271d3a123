"""Lets an integer convolution take Winograd, where the next quantiser's step is larger than its rounding error.

That error follows the largest sum in a patch, so it can swamp a small result beside a large one, or a window of zeros.
But levels are bounded, so the weights alone bound it. Every other integer product keeps its exact sums.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.passes.join_quantised.movement import moved_inputs
from tilewright.compiler.program import Node
from tilewright.ops.integer_products import IntegerConvolution, IntegerConvTranspose
from tilewright.ops.operator import KINDS
from tilewright.ops.quantisation import MultiplyAdd, QuantizeLinear

# The error, as a share of the largest sum that a filter can make. Large levels and weights give about 1e-6. It takes
# the same extremes in every channel to reach 5e-6 in int16, or 1.4e-5 in float32.
_TRANSFORM_ERROR = 1e-5
_WIDEST_LEVEL = 255
# The steepest slope of an op, in any of its inputs.
_SLOPES = {
    **dict.fromkeys(("Add", "BiasAdd", "Subtract", "Clamp", "Clip", "ReLU", "ReLU6", "Sigmoid", "Tanh"), 1.0),
    **dict.fromkeys(("GELU", "HardSwish", "Mish", "SiLU"), 1.5),
}


def allow_transforms(editor: Editor) -> None:
    """This pass runs while each product is still followed by the one MultiplyAdd that scales its sums."""
    tolerances = _tolerances(editor)
    for product in editor.visit(IntegerConvolution | IntegerConvTranspose):
        operator = product.operator
        assert isinstance(operator, IntegerConvolution | IntegerConvTranspose)
        scaling = editor.only_reader(product.outputs[0])
        if scaling is None or not isinstance(scaling.operator, MultiplyAdd) or scaling.reads[0] != product.outputs[0]:
            continue
        weights, scales = (editor.constants.get(node.reads[1]) for node in (product, scaling))
        if weights is None or scales is None or weights.ndim < 3:
            continue
        if _worst_error(operator, weights, scales) < tolerances[scaling.outputs[0]]:
            editor.replace(product, replace(operator, needs_exact_sums=False), product.inputs)


def _worst_error(operator: IntegerConvolution | IntegerConvTranspose, weights: np.ndarray, scales: np.ndarray) -> float:
    """The most that a transform adds to any filter's scaled sum."""
    *summed_axes, _ = operator.twin.weights_order(weights.ndim)
    filter_sizes = np.abs(weights, dtype=np.int16).sum(axis=tuple(summed_axes))
    # The groups of a transposed convolution share one axis of filters, but have their own scales.
    scaled_sizes = np.resize(filter_sizes, max(filter_sizes.size, scales.size)) * np.abs(scales).ravel()
    return _TRANSFORM_ERROR * _WIDEST_LEVEL * float(scaled_sizes.max(initial=0))


def _tolerances(editor: Editor) -> dict[int, float]:
    """For each tensor, the error that moves no later quantiser's result by more than a step. It is 0 if unknown."""
    tolerances = defaultdict(lambda: math.inf, dict.fromkeys(editor.outputs, 0.0))
    sigmoids = {node.outputs[0]: node.reads[0] for node in editor.nodes(KINDS["Sigmoid"])}
    for node in reversed(editor.nodes()):
        tolerance = min(tolerances[output] for output in node.outputs)
        if isinstance(node.operator, QuantizeLinear) and node.reads[1] in editor.constants:
            step = float(np.abs(editor.constants[node.reads[1]]).min(initial=math.inf))
            tolerated = {node.reads[0]: step}
        elif slope := _steepest_slope(node, sigmoids):
            tolerated = dict.fromkeys(node.reads, tolerance / slope)
        else:
            tolerated = dict.fromkeys(moved_inputs(node), tolerance)
        for x in node.reads:
            tolerances[x] = min(tolerances[x], tolerated.get(x, 0.0))
    return tolerances


def _steepest_slope(node: Node, sigmoids: Mapping[int, int]) -> float | None:
    """How many times an op can magnify an error in an input. `sigmoids` has the input of each Sigmoid's result."""
    kind = type(node.operator)
    if kind is KINDS["LeakyReLU"]:
        return float(max(1, abs(vars(node.operator)["alpha"])))
    if kind is KINDS["Multiply"] and any(sigmoids.get(gate) == x for x, gate in (node.reads, node.reads[::-1])):
        return _SLOPES["SiLU"]
    return next((slope for name, slope in _SLOPES.items() if kind is KINDS[name]), None)
