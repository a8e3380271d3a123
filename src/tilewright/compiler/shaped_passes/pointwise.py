"""Saves arithmetic and passes over memory around pointwise convolutions, by moving them past other linear ops."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.compiler.shaped_passes.projections import (
    Projection,
    as_dense_filters,
    as_image,
    as_pointwise,
    biased_projection,
    convolved,
    keeps_pixels,
    replace_result,
    sum_of_vectors,
    with_channels,
)
from tilewright.compiler.shaped_passes.views import is_same_shape, reshaped, stretches, views_before
from tilewright.ops.checks import image_order
from tilewright.ops.convolution import Convolution
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.operator import KINDS, Spec
from tilewright.ops.sampling.resize import Resize, Resizing
from tilewright.sizes.size import typical

# Writing an element of a large map takes about as long as this many multiply-adds, and reading one half as long.
_WRITE_COST = 40
# Each layer that reads an enlarged map gets a resize of its own. CSP blocks have two.
_MOST_READERS = 2
# Gated weights are multiplied and packed in every run.
_GATED_MAP_TO_WEIGHTS = 8


def project_before_resizing(editor: Editor) -> None:
    """Run a pointwise convolution on a map before that is enlarged, and not after.

    Feature pyramids enlarge maps and join them. Each map then meets its own rows of the weights, and the results add.
    """
    for layer in _visit_pointwise(editor):
        _project_before_resizing(editor, layer)


def _project_before_resizing(editor: Editor, layer: Projection) -> None:
    node = layer.node
    parts = _joined_parts(editor, layer)
    axis = layer.order[-1]
    resizes = {position: resize for position, x in enumerate(parts) if (resize := _costly_resize(editor, x, layer))}
    if not resizes:
        return
    channels = [int(editor.specs[x].shape[axis]) for x in parts]
    edges = [0, *accumulate(channels)]
    matrix = layer.matrix(editor)

    def rows(positions: Sequence[int]) -> int:
        return editor.derive(_rows, [matrix], tuple((edges[position], edges[position + 1]) for position in positions))

    terms = []
    for position, resize in resizes.items():
        small = convolved(editor, layer, resize.reads[0], rows([position]))
        terms.append(_resized(editor, resize, small, axis))
    if others := [position for position in range(len(parts)) if position not in resizes]:
        joined = parts[others[0]]
        if len(others) > 1:
            spec = with_channels(editor.specs[joined], axis, sum(channels[position] for position in others))
            concat = editor.writer(node.reads[0])
            assert concat is not None
            joined = editor.add(concat.operator, [parts[position] for position in others], concat.ops, spec)
        terms.append(convolved(editor, layer, joined, rows(others)))
    if len(node.reads) > 2:
        terms.append(editor.derive(_along_axis, [node.reads[2]], axis, len(layer.order)))
    total, *rest = terms
    for term in rest:
        total = editor.add(KINDS["Add"](), [total, term], node.ops, editor.specs[node.outputs[0]])
    replace_result(editor, node, total)


def merge_products(editor: Editor) -> None:
    """Join a pointwise convolution and the projection before it, where one matrix has fewer terms than the two."""
    for layer in _visit_pointwise(editor):
        _merge_products(editor, layer)


def _merge_products(editor: Editor, second: Projection) -> None:
    node = second.node
    views = views_before(editor, node.reads[0])
    first, biases = biased_projection(editor, views[0].reads[0] if views else node.reads[0])
    if first is None or not _saves_terms(editor, first, second):
        return
    if not keeps_pixels(editor, first.node.outputs[0], first.order, views, second.order):
        return
    left = first.matrix(editor)
    right = second.matrix(editor)
    x = as_image(editor, first.node.reads[0], first.order, node.reads[0], second.order, node)
    vectors = [*(editor.derive(_product, [bias, right]) for bias in biases), *node.reads[2:]]
    bias = editor.derive(sum_of_vectors, vectors) if vectors else None
    merged = second._replace(node=node._replace(ops=first.node.ops + node.ops))
    replace_result(editor, node, convolved(editor, merged, x, editor.derive(_product, [left, right]), bias))


def gate_weights(editor: Editor) -> None:
    """Let a squeeze-and-excitation gate scale the weights of the next layer, if they are far fewer than the map."""
    for layer in _visit_pointwise(editor):
        if product := editor.sole_writer(layer.node.reads[0], KINDS["Multiply"]):
            _gate_weights(editor, layer, product)


def _gate_weights(editor: Editor, layer: Projection, product: Node) -> None:
    node = layer.node
    shape = editor.specs[node.reads[0]].shape
    axis = layer.order[-1]
    if math.prod(typical(shape)) < _GATED_MAP_TO_WEIGHTS * layer.channels * layer.out_channels:
        return
    gate_shape = tuple(layer.channels if each == axis else 1 for each in range(len(shape)))
    weights = editor.specs[node.reads[1]]
    for x, gate in (product.reads, product.reads[::-1]):
        if not is_same_shape(editor.specs[x].shape, shape) or not is_same_shape(editor.specs[gate].shape, gate_shape):
            continue
        # Zeros are skipped only in constant weights.
        is_dense = weights.value is not None and np.count_nonzero(weights.value) > weights.value.size / 2
        # A constant gate costs nothing in the epilogue of the layer before.
        if is_dense and not editor.is_constant(gate):
            filters = editor.derive(as_dense_filters, [layer.matrix(editor)], len(shape))
            factors = reshaped(editor, gate, (layer.channels, 1), product)
            gated = editor.add(
                product.operator, [filters, factors], product.ops, editor.specs[filters]._replace(value=None)
            )
            assert isinstance(node.operator, Convolution)
            convolution = replace(node.operator, weights_format="XIO")
            editor.replace(node, convolution, [x, gated, *node.reads[2:]])
        return


def convolve_before_depthwise(editor: Editor) -> None:
    """Turn a linear layer that feeds a depthwise convolution into a pointwise one, so that the two can be a band."""
    for node in editor.visit(Convolution):
        if type(node.operator) is Convolution and node.operator.groups != 1:
            _convolve_before(editor, node, node.operator)


def _convolve_before(editor: Editor, node: Node, depthwise: Convolution) -> None:
    image = node.reads[0]
    views = views_before(editor, node.reads[0])
    layer, biases = biased_projection(editor, views[0].reads[0] if views else image)
    if layer is None or not isinstance(layer.node.operator, MatMul) or layer.out_channels != depthwise.groups:
        return
    order = image_order(depthwise.data_format, editor.specs[image].shape)
    if keeps_pixels(editor, layer.node.outputs[0], layer.order, views, order):
        x = as_image(editor, layer.node.reads[0], layer.order, image, order, layer.node)
        bias = editor.derive(sum_of_vectors, biases) if biases else None
        x = convolved(editor, layer._replace(order=order), x, layer.matrix(editor), bias)
        editor.replace(node, depthwise, [x, *node.inputs[1:]])


def _visit_pointwise(editor: Editor) -> Iterator[Projection]:
    return (layer for node in editor.visit(Convolution) if (layer := as_pointwise(editor, node)))


def _saves_terms(editor: Editor, first: Projection, second: Projection) -> bool:
    """Whether the merged matrix has fewer terms than the two. Their zeros do not count: pruned layers skip them."""
    merged = first.channels * second.out_channels
    if merged >= (first.channels + second.out_channels) * first.out_channels:
        return False
    weights = (editor.specs[layer.node.reads[1]].value for layer in (first, second))
    return merged < sum(int(np.count_nonzero(matrix)) for matrix in weights if matrix is not None)


def _joined_parts(editor: Editor, layer: Projection) -> list[int]:
    """The maps whose channels make up the layer's input. There are none unless the layer may move past them."""
    x = layer.node.reads[0]
    node = editor.writer(x)
    axis = layer.order[-1]
    if node is None or not isinstance(node.operator, Concat | Resizing) or editor.use_count(x) > _MOST_READERS:
        return []
    if not all(as_pointwise(editor, reader) for reader in editor.readers(x)):
        return []
    if type(node.operator) is not Concat or node.operator.axis % len(layer.order) != axis:
        return [x]
    return [part for part in node.reads if editor.specs[part].shape[axis] != 0]


def _costly_resize(editor: Editor, part: int, layer: Projection) -> Node | None:
    """The resize that writes a part of the layer's input, if it is cheaper after the layer."""
    node = editor.writer(part) if part == layer.node.reads[0] else editor.sole_writer(part)
    if node is None or not isinstance(node.operator, Resizing):
        return None
    # A crop fills what lies outside with a value of its own, and the other policies scale the channels too.
    if isinstance(node.operator, Resize) and (node.operator.crops or node.operator.keeps_aspect_ratio):
        return None
    axis = layer.order[-1]
    small = editor.specs[node.reads[0]].shape
    large = editor.specs[part].shape
    # Only a Resize can be given another size for the channels, if it names one.
    stretch = stretches(editor, node).get(axis)
    if stretch is not None and not (isinstance(node.operator, Resize) and stretch.is_identity):
        return None
    resized_elements = math.prod(typical(large))
    result_elements = math.prod(typical(editor.specs[layer.node.outputs[0]].shape))
    saved = (resized_elements - math.prod(typical(small))) * layer.out_channels
    added = _WRITE_COST * (1.5 * result_elements - resized_elements)
    return node if saved > max(added, 0) else None


def _resized(editor: Editor, resize: Node, x: int, axis: int) -> int:
    """The same resize of a map with other channels."""
    spec = with_channels(editor.specs[resize.outputs[0]], axis, editor.specs[x].shape[axis])
    inputs = [x, *resize.inputs[1:]]
    if isinstance(resize.operator, Resize) and len(inputs) > 3 and inputs[3] is not None:
        if (listed := editor.specs[inputs[3]]).shape != (0,):
            sizes = [spec.shape[each] for each in resize.operator.axes or range(spec.rank)]
            inputs[3] = editor.new_tensor(Spec.of_sizes(sizes, listed.shape, listed.dtype))
    return editor.add(resize.operator, inputs, resize.ops, spec)


def _along_axis(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape(-1, *(1,) * (rank - 1 - axis))


def _rows(matrix: np.ndarray, ranges: Sequence[tuple[int, int]]) -> np.ndarray:
    parts = [matrix[start:stop] for start, stop in ranges]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ right, summed in float64 and so rounded once. `left` may be a vector with any axes of size 1."""
    return (left.reshape(-1, len(right)).astype(np.float64) @ right.astype(np.float64)).astype(right.dtype)
