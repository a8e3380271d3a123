"""Saves arithmetic in pointwise convolutions, by moving them past the linear ops before them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Node
from tilewright.compiler.shaped_passes.editor import ShapedEditor
from tilewright.compiler.shaped_passes.views import is_same_shape, reshaped, stretches, transposed, views_before
from tilewright.ops.checks import image_order, inverse, permuted
from tilewright.ops.convolution import Convolution
from tilewright.ops.indexing import Concat
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import KINDS, Spec
from tilewright.ops.resize import Resize, Resizing
from tilewright.ops.views import StaticTranspose
from tilewright.runtime.array import Array, Buffer, Shape, dense_strides
from tilewright.runtime.sizes import typical

# Writing an element of a large map takes about as long as this many multiply-adds, and reading one half as long.
_WRITE_COST = 40


class Projection(NamedTuple):
    """A node that multiplies each pixel's channels by one constant matrix, and may add a constant vector."""

    node: Node
    order: Shape
    """The axes of its input and of its result, with the channels last."""
    weights_order: Shape
    """The axes of its weights, ending in channel and out channel."""
    channels: int
    out_channels: int

    def matrix(self, editor: ShapedEditor) -> int:
        """The weights as [channel, out channel]."""
        return editor.derive(_as_matrix, [self.node.reads[1]], self.weights_order)


def project_before_resizing(editor: ShapedEditor, node: Node) -> None:
    """Run a pointwise convolution on a map before that is enlarged, and not after.

    Feature pyramids enlarge maps and join them. Each map then meets its own rows of the weights, and the results add.
    """
    layer = _pointwise(editor, node)
    if layer is None:
        return
    parts, axis = _joined_parts(editor, layer), layer.order[-1]
    resizes = {position: resize for position, x in enumerate(parts) if (resize := _costly_resize(editor, x, layer))}
    if not resizes:
        return
    channels = [int(editor.specs[x].shape[axis]) for x in parts]
    edges, matrix = [0, *accumulate(channels)], layer.matrix(editor)

    def rows(positions: Sequence[int]) -> int:
        return editor.derive(_rows, [matrix], tuple((edges[position], edges[position + 1]) for position in positions))

    terms = []
    for position, resize in resizes.items():
        small = _convolved(editor, layer, resize.reads[0], rows([position]))
        terms.append(_resized(editor, resize, small, axis))
    if others := [position for position in range(len(parts)) if position not in resizes]:
        joined = parts[others[0]]
        if len(others) > 1:
            spec = _with_channels(editor.specs[joined], axis, sum(channels[position] for position in others))
            concat = editor.writer(node.reads[0])
            assert concat is not None
            joined = editor.add(concat.operator, [parts[position] for position in others], spec, concat.ops)
        terms.append(_convolved(editor, layer, joined, rows(others)))
    if len(node.reads) > 2:
        terms.append(editor.derive(_along_axis, [node.reads[2]], axis, len(layer.order)))
    total, *rest = terms
    for term in rest:
        total = editor.add(KINDS["Add"](), [total, term], editor.specs[node.outputs[0]], node.ops)
    _replace_result(editor, node, total)


def merge_products(editor: ShapedEditor, node: Node) -> None:
    """Join a pointwise convolution and the projection before it, where one matrix has fewer terms than the two."""
    second = _pointwise(editor, node)
    if second is None:
        return
    views = views_before(editor, node.reads[0])
    first, biases = _biased_projection(editor, views[0].reads[0] if views else node.reads[0])
    if first is None or not _saves_terms(editor, first, second) or not _keeps_pixels(editor, first, views, second):
        return
    left, right = first.matrix(editor), second.matrix(editor)
    image = (*permuted(editor.specs[node.reads[0]].shape, second.order)[:-1], first.channels)
    x = reshaped(editor, transposed(editor, first.node.reads[0], first.order, node), image, node)
    x = transposed(editor, x, inverse(second.order), node)
    vectors = [*(editor.derive(_product, [bias, right]) for bias in biases), *node.reads[2:]]
    bias = editor.derive(_sum, vectors) if vectors else None
    merged = second._replace(node=node._replace(ops=first.node.ops + node.ops))
    _replace_result(editor, node, _convolved(editor, merged, x, editor.derive(_product, [left, right]), bias))


def _pointwise(editor: ShapedEditor, node: Node | None) -> Projection | None:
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


def _linear(editor: ShapedEditor, node: Node | None) -> Projection | None:
    """The node as a projection, if it is a matrix product with constant weights and no bias."""
    if node is None or type(product := node.operator) is not MatMul or product.transpose_a or len(node.reads) > 2:
        return None
    x, weights = (editor.specs[tensor] for tensor in node.reads)
    if x.rank < 2 or weights.rank != 2 or 0 in weights.shape or not editor.is_constant(node.reads[1]):
        return None
    order = (1, 0) if product.transpose_b else (0, 1)
    return Projection(node, tuple(range(x.rank)), order, *permuted(weights.shape, order))


def _biased_projection(editor: ShapedEditor, tensor: int) -> tuple[Projection | None, list[int]]:
    """The projection that writes a tensor, perhaps by way of an Add, and the vectors that are added to its result."""
    node, added = editor.sole_writer(tensor), []
    if node is not None and type(node.operator) is KINDS["Add"] and sum(map(editor.is_constant, node.reads)) == 1:
        variable, *added = sorted(node.reads, key=editor.is_constant)
        node = editor.sole_writer(variable)
    projection = _pointwise(editor, node) or _linear(editor, node)
    if projection is None:
        return None, []
    for bias in added:
        shape, rank = editor.specs[bias].shape, len(projection.order)
        vector = (*(1,) * (rank - 1), projection.out_channels)
        if len(shape) > rank or permuted((1,) * (rank - len(shape)) + shape, projection.order) != vector:
            return None, []
    return projection, [*projection.node.reads[2:], *added]


def _saves_terms(editor: ShapedEditor, first: Projection, second: Projection) -> bool:
    """Zeros do not count, because pruned layers skip them and their product has few."""
    merged = first.channels * second.out_channels
    if merged >= (first.channels + second.out_channels) * first.out_channels:
        return False
    weights = (editor.specs[layer.node.reads[1]].value for layer in (first, second))
    return merged < sum(int(np.count_nonzero(matrix)) for matrix in weights if matrix is not None)


def _keeps_pixels(editor: ShapedEditor, first: Projection, views: Sequence[Node], second: Projection) -> bool:
    """Whether the views hand the result of `first` to `second` with each pixel whole, and in the same order."""
    start = editor.specs[first.node.outputs[0]]
    x: Array | None = Array(Buffer(0), start.dtype, start.shape, dense_strides(start.shape, first.order))
    for view in views:
        if x is not None and isinstance(view.operator, StaticTranspose):
            x = x.transposed(view.operator.axes(x.rank))
        elif x is not None:
            x = x.reshaped(editor.specs[view.outputs[0]].shape)
    return x is not None and first.out_channels == second.channels and x.is_dense(second.order)


def _joined_parts(editor: ShapedEditor, layer: Projection) -> list[int]:
    """The maps whose channels make up the layer's input. There are none if another kind of op needs that input."""
    x = layer.node.reads[0]
    if not all(_pointwise(editor, reader) for reader in editor.readers(x)):
        return []
    node, axis = editor.writer(x), layer.order[-1]
    if node is None or type(node.operator) is not Concat or node.operator.axis % len(layer.order) != axis:
        return [x]
    return [part for part in node.reads if editor.specs[part].shape[axis] != 0]


def _costly_resize(editor: ShapedEditor, part: int, layer: Projection) -> Node | None:
    """The resize that writes a part of the layer's input, if it is cheaper after the layer."""
    node = editor.writer(part) if part == layer.node.reads[0] else editor.sole_writer(part)
    if node is None or not isinstance(node.operator, Resizing):
        return None
    # A crop fills what lies outside with a value of its own, and the other policies scale the channels too.
    if isinstance(node.operator, Resize) and (node.operator.crops or node.operator.keeps_aspect_ratio):
        return None
    axis, small, large = layer.order[-1], editor.specs[node.reads[0]].shape, editor.specs[part].shape
    if (stretch := stretches(editor, node).get(axis)) is not None and not stretch.is_identity:
        return None
    resized_elements = math.prod(typical(large))
    result_elements = math.prod(typical(editor.specs[layer.node.outputs[0]].shape))
    saved = (resized_elements - math.prod(typical(small))) * layer.out_channels
    added = _WRITE_COST * (1.5 * result_elements - resized_elements)
    return node if saved > max(added, 0) else None


def _convolved(editor: ShapedEditor, layer: Projection, x: int, matrix: int, bias: int | None = None) -> int:
    """A convolution like `layer`, with another input and other weights."""
    assert isinstance(layer.node.operator, Convolution)
    convolution = Convolution(data_format=layer.node.operator.data_format, weights_format="XIO")
    inputs = [x, editor.derive(_as_filters, [matrix], len(layer.order)), *([] if bias is None else [bias])]
    spec = _with_channels(editor.specs[x], layer.order[-1], layer.out_channels)
    return editor.add(convolution, inputs, spec, layer.node.ops)


def _resized(editor: ShapedEditor, resize: Node, x: int, axis: int) -> int:
    """The same resize of a map with other channels."""
    spec = _with_channels(editor.specs[resize.outputs[0]], axis, editor.specs[x].shape[axis])
    inputs = [x, *resize.inputs[1:]]
    if isinstance(resize.operator, Resize) and len(inputs) > 3 and inputs[3] is not None:
        if (listed := editor.specs[inputs[3]]).shape != (0,):
            sizes = [spec.shape[each] for each in resize.operator.axes or range(spec.rank)]
            inputs[3] = editor.tensor(Spec.of_sizes(sizes, listed.shape, listed.dtype))
    return editor.add(resize.operator, inputs, spec, resize.ops)


def _replace_result(editor: ShapedEditor, node: Node, tensor: int) -> None:
    """Add the writer of a new tensor again, as the writer of the node's result."""
    last = editor.writer(tensor)
    assert last is not None and is_same_shape(editor.specs[tensor].shape, editor.specs[node.outputs[0]].shape)
    editor.add(last.operator, last.inputs, node.outputs[0], last.ops)


def _with_channels(x: Spec, axis: int, channels: int) -> Spec:
    return Spec(x.dtype, (*x.shape[:axis], channels, *x.shape[axis + 1 :]))


def _as_matrix(weights: np.ndarray, order: Shape) -> np.ndarray:
    weights = weights.transpose(order)
    return weights.reshape(weights.shape[-2:])


def _as_filters(matrix: np.ndarray, rank: int) -> np.ndarray:
    return matrix.reshape(*(1,) * (rank - 2), *matrix.shape)


def _along_axis(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape(-1, *(1,) * (rank - 1 - axis))


def _rows(matrix: np.ndarray, ranges: Sequence[tuple[int, int]]) -> np.ndarray:
    parts = [matrix[start:stop] for start, stop in ranges]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """In float64, so that the result is rounded once. `left` may be a vector with any axes of size 1."""
    return (left.reshape(-1, len(right)).astype(np.float64) @ right.astype(np.float64)).astype(right.dtype)


def _sum(*vectors: np.ndarray) -> np.ndarray:
    return np.sum([vector.reshape(-1) for vector in vectors], axis=0)
