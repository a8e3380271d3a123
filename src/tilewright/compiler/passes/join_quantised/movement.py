"""Lets the ops that only move, pick or average elements work on the levels, and not on their floats."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.compiler.editor import Editor, Input
from tilewright.compiler.passes.join_quantised.levels import parameters_of
from tilewright.compiler.program import Node
from tilewright.jit import FLOAT32
from tilewright.ops.movement.arrangement import Blocks, Pad, Tile
from tilewright.ops.movement.indexing import Concat, Gather, GatherElements
from tilewright.ops.movement.shapes import Reshaping, ShapeOf, SizeOf
from tilewright.ops.movement.views import Expand, Slice, Split, StaticTranspose
from tilewright.ops.operator import KINDS
from tilewright.ops.pooling import AvgPool, MaxPool
from tilewright.ops.quantisation import DequantizeLinear, MultiplyAdd, QuantizeLinear
from tilewright.ops.reduction import GlobalAvgPool, ReduceMean
from tilewright.ops.sampling.resize import Resizing

# A maximum picks the same element from the levels as from their floats, because the scale is positive.
_MOVING = (Blocks, Expand, Gather, GatherElements, MaxPool, Pad, Reshaping, Slice, Split, StaticTranspose, Tile)
# A quantiser moves ahead of at most this many views, so that a long chain does not take quadratic time.
_MOST_VIEWS = 8


def move_levels(editor: Editor) -> None:
    for node in editor.visit():
        _move(editor, node)


def moved_inputs(node: Node) -> list[int]:
    """The inputs whose elements make up the node's results. There are none if it computes new values."""
    operator = node.operator
    if isinstance(operator, Concat):
        return node.reads
    if isinstance(operator, Resizing):
        picks = not operator.blends and operator.filter().coordinates != "tf_crop_and_resize"
        return node.reads[:1] if picks else []
    return node.reads[:1] if isinstance(operator, _MOVING) else []


def pad_constant(editor: Editor, node: Node, dtype: np.dtype) -> float | None:
    """The number that a Pad adds to a tensor of `dtype`, or None if that is unknown. It is 0 for any other op."""
    if not isinstance(node.operator, Pad):
        return 0
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return None if node.operator.value else 0
    value = editor.constants.get(node.inputs[2])
    return value.item() if value is not None and value.size == 1 and value.dtype == dtype else None


def add_moving(editor: Editor, node: Node, levels: Sequence[int], padding: np.generic) -> tuple[int, ...]:
    """Add a copy of `node` that moves `levels`, and give its results. A Pad adds the level `padding`."""
    inputs: list[Input] = [*levels, *node.inputs[len(levels) :]]
    if isinstance(node.operator, Pad):
        inputs[2:3] = [np.array(padding)]
    results = tuple(editor.new_tensor() for _ in node.outputs)
    editor.insert(node._replace(inputs=editor.tensors(inputs), outputs=results))
    return results


def _move(editor: Editor, node: Node) -> None:
    if isinstance(node.operator, QuantizeLinear):
        _quantise_before_concat(editor, node)
        _quantise_before_views(editor, node)
    elif isinstance(node.operator, ShapeOf | SizeOf):
        if dequantiser := editor.writer(node.reads[0], DequantizeLinear):
            editor.insert(node._replace(inputs=dequantiser.inputs[:1]))
    elif isinstance(node.operator, AvgPool | GlobalAvgPool | ReduceMean):
        _average_levels(editor, node, node.operator)
    elif isinstance(node.operator, StaticTranspose) and _transposes_weights(editor, node):
        _transpose_channels(editor, node, node.operator)
    else:
        _dequantise_after(editor, node)


def _dequantise_after(editor: Editor, node: Node) -> None:
    dequantisers = [found for x in moved_inputs(node) if (found := editor.writer(x, DequantizeLinear))]
    if not dequantisers or len(dequantisers) < len(moved_inputs(node)) or pad_constant(editor, node, FLOAT32) != 0:
        return
    parameters, *others = (parameters_of(editor, dequantiser) for dequantiser in dequantisers)
    if parameters is None or any(other != parameters for other in others):
        return
    levels = [dequantiser.reads[0] for dequantiser in dequantisers]
    results = add_moving(editor, node, levels, parameters.dtype.type(parameters.zero))
    for result, output in zip(results, node.outputs):
        editor.add(dequantisers[0].operator, [result, *parameters.inputs()], dequantisers[0].ops, output)


def _average_levels(editor: Editor, node: Node, mean: AvgPool | GlobalAvgPool | ReduceMean) -> None:
    dequantiser = editor.writer(node.reads[0], DequantizeLinear)
    given = parameters_of(editor, dequantiser)
    if dequantiser is None or given is None:
        return
    # Among levels, padding would count as level 0 and not as the zero point.
    if isinstance(mean, AvgPool) and given.zero and _counts_padding(mean):
        return
    levels = editor.add(replace(mean, reads_levels=True), [dequantiser.reads[0], *node.inputs[1:]], node.ops)
    centred = editor.add(KINDS["Subtract"](), [levels, np.array(given.zero, FLOAT32)], node.ops)
    editor.add(
        MultiplyAdd(), [centred, np.array(given.scale, FLOAT32), np.zeros((), FLOAT32)], node.ops, node.outputs[0]
    )


def _counts_padding(pool: AvgPool) -> bool:
    is_padded = pool.auto_pad.startswith("same") or any(pool.pads_begin or ()) or any(pool.pads_end or ())
    return not pool.exclude_pad and (is_padded or pool.counts_overhang)


def _quantise_before_concat(editor: Editor, quantiser: Node) -> None:
    """Quantise the parts of a Concat, so that the op that makes each part writes its levels straight into place."""
    x, *parameters = quantiser.reads
    concat = editor.writer(x, Concat)
    if concat is not None and editor.only_reader(x) and parameters_of(editor, quantiser):
        parts = tuple(editor.add(quantiser.operator, [part, *parameters], quantiser.ops) for part in concat.reads)
        editor.insert(concat._replace(inputs=parts, outputs=quantiser.outputs))


def _quantise_before_views(editor: Editor, quantiser: Node) -> None:
    """Quantise before reshapes and transposes, so that the quantiser joins the op that makes the floats."""
    x, *parameters = quantiser.reads
    views: list[Node] = []
    while len(views) < _MOST_VIEWS and (view := editor.sole_writer(x, Reshaping | StaticTranspose)) is not None:
        views.insert(0, view)
        x = view.reads[0]
    wanted = parameters_of(editor, quantiser)
    if not views or wanted is None or editor.is_constant(x):
        return
    levels = editor.add(quantiser.operator, [x, *parameters], quantiser.ops)
    for view in views:
        output = quantiser.outputs[0] if view is views[-1] else None
        levels = editor.add(view.operator, [levels, *view.inputs[1:]], view.ops, output)


def _transposes_weights(editor: Editor, node: Node) -> bool:
    """Whether the node transposes a dequantised constant matrix, which is how PyTorch exports a linear layer."""
    dequantiser = editor.writer(node.reads[0], DequantizeLinear)
    if dequantiser is None or not all(x in editor.constants for x in dequantiser.reads):
        return False
    levels, *parameters = (editor.constants[x] for x in dequantiser.reads)
    return levels.ndim == 2 and all(parameter.ndim <= 1 for parameter in parameters)


def _transpose_channels(editor: Editor, node: Node, transpose: StaticTranspose) -> None:
    dequantiser = editor.writer(node.reads[0])
    assert dequantiser is not None and isinstance(dequantiser.operator, DequantizeLinear)
    levels, *parameters = dequantiser.reads
    axis = dequantiser.operator.axis
    if transpose.order in ((), (1, 0)) and -2 <= axis < 2:
        transposed = editor.add(transpose, [levels], node.ops)
        operator = replace(dequantiser.operator, axis=1 - axis % 2)
        editor.add(operator, [transposed, *parameters], dequantiser.ops, node.outputs[0])
