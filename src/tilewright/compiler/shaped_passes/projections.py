"""Pointwise convolutions and linear layers as one kind of op, and the pieces that rewrites of them share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.compiler.shaped_passes.views import is_same_shape, reshaped, transposed
from tilewright.ops.checks import image_order, inverse, permuted
from tilewright.ops.convolution import Convolution
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.operator import KINDS, Spec
from tilewright.runtime.array import Array, Buffer, Shape, dense_strides
from tilewright.sizes.size import always_equal


class Projection(NamedTuple):
    """A node that multiplies each pixel's channels by one constant matrix, and may add a constant vector."""

    node: Node
    order: Shape
    """The axes of its input and of its result, with the channels last."""
    weights_order: Shape
    """The axes of its weights, ending in channel and out channel."""
    channels: int
    out_channels: int

    def matrix(self, editor: Editor) -> int:
        """The weights as [channel, out channel]."""
        return editor.derive(_as_matrix, [self.node.reads[1]], self.weights_order)


def as_pointwise(editor: Editor, node: Node | None) -> Projection | None:
    """The node as a projection, if it is a pointwise convolution whose algorithm the user has left open."""
    if node is None or type(convolution := node.operator) is not Convolution:
        return None
    if convolution.algorithm != "auto" or convolution.groups != 1 or not all(map(editor.is_constant, node.reads[1:])):
        return None
    x, weights = (editor.specs[tensor] for tensor in node.reads[:2])
    weights_order = convolution.weights_order(weights.rank)
    *taps, channels, out_channels = permuted(weights.shape, weights_order)
    if math.prod(taps) != 1 or not channels * out_channels or not convolution.problem(x, weights).window.is_pointwise:
        return None
    return Projection(node, image_order(convolution.data_format, x.shape), weights_order, channels, out_channels)


def as_linear(editor: Editor, node: Node | None) -> Projection | None:
    """The node as a projection, if it is a matrix product with constant weights and no bias."""
    if node is None or type(product := node.operator) is not MatMul or product.transpose_a or len(node.reads) > 2:
        return None
    x, weights = (editor.specs[tensor] for tensor in node.reads)
    if x.rank < 2 or weights.rank != 2 or 0 in weights.shape or not editor.is_constant(node.reads[1]):
        return None
    order = (1, 0) if product.transpose_b else (0, 1)
    return Projection(node, tuple(range(x.rank)), order, *permuted(weights.shape, order))


def biased_projection(editor: Editor, tensor: int) -> tuple[Projection | None, list[int]]:
    """The projection that writes a tensor, perhaps by way of an Add, and the vectors that are added to its result."""
    node = last = editor.sole_writer(tensor)
    added: list[int] = []
    if node is not None and type(node.operator) is KINDS["Add"] and sum(map(editor.is_constant, node.reads)) == 1:
        variable, *added = sorted(node.reads, key=editor.is_constant)
        node = editor.sole_writer(variable)
    projection = as_pointwise(editor, node) or as_linear(editor, node)
    if projection is None:
        return None, []
    for bias in added:
        shape = editor.specs[bias].shape
        rank = len(projection.order)
        vector = (*(1,) * (rank - 1), projection.out_channels)
        if len(shape) > rank or permuted((1,) * (rank - len(shape)) + shape, projection.order) != vector:
            return None, []
    if added and last is not None:
        projection = projection._replace(node=projection.node._replace(ops=projection.node.ops + last.ops))
    return projection, [*projection.node.reads[2:], *added]


def keeps_pixels(editor: Editor, tensor: int, order: Shape, views: Sequence[Node], later_order: Shape) -> bool:
    """Whether the views of a tensor leave each pixel whole, and the pixels in order. Orders end in the channels."""
    start = editor.specs[tensor]
    x: Array | None = Array(Buffer(0), start.dtype, start.shape, dense_strides(start.shape, order))
    for view in views:
        if x is not None and isinstance(view.operator, StaticTranspose):
            x = x.transposed(view.operator.axes(x.rank))
        elif x is not None:
            x = x.reshaped(editor.specs[view.outputs[0]].shape)
    return x is not None and always_equal(x.shape[later_order[-1]], start.shape[order[-1]]) and x.is_dense(later_order)


def as_image(editor: Editor, x: int, order: Shape, model: int, model_order: Shape, origin: Node) -> int:
    """The pixels of `x`, arranged as those of the tensor `model` are. Each order ends in the channels."""
    shape = (*permuted(editor.specs[model].shape, model_order)[:-1], editor.specs[x].shape[order[-1]])
    if order == model_order and is_same_shape(permuted(editor.specs[x].shape, order), shape):
        return x
    pixels = reshaped(editor, transposed(editor, x, order, origin), shape, origin)
    return transposed(editor, pixels, inverse(model_order), origin)


def convolved(editor: Editor, layer: Projection, x: int, matrix: int, bias: int | None = None) -> int:
    """A pointwise convolution with the axes of `layer`, and another input and other weights."""
    convolution = Convolution(data_format="NCX" if layer.order[-1] == 1 else "NXC", weights_format="XIO")
    inputs = [x, editor.derive(_as_filters, [matrix], len(layer.order)), *([] if bias is None else [bias])]
    spec = with_channels(editor.specs[x], layer.order[-1], layer.out_channels)
    return editor.add(convolution, inputs, layer.node.ops, spec)


def replace_result(editor: Editor, node: Node, tensor: int) -> None:
    """Let the node that writes the new `tensor` write the result of `node` instead."""
    last = editor.writer(tensor)
    assert last is not None and is_same_shape(editor.specs[tensor].shape, editor.specs[node.outputs[0]].shape)
    editor.add(last.operator, last.inputs, last.ops, node.outputs[0])


def with_channels(x: Spec, axis: int, channels: int) -> Spec:
    return Spec(x.dtype, (*x.shape[:axis], channels, *x.shape[axis + 1 :]))


def _as_matrix(weights: np.ndarray, order: Shape) -> np.ndarray:
    weights = weights.transpose(order)
    return weights.reshape(weights.shape[-2:])


def as_dense_filters(matrix: np.ndarray, rank: int) -> np.ndarray:
    return np.ascontiguousarray(_as_filters(matrix, rank))


def _as_filters(matrix: np.ndarray, rank: int) -> np.ndarray:
    return matrix.reshape(*(1,) * (rank - 2), *matrix.shape)


def sum_of_vectors(*vectors: np.ndarray) -> np.ndarray:
    return np.sum([vector.reshape(-1) for vector in vectors], axis=0)
