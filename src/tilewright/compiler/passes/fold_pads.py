"""Lets a convolution do the padding of a Pad of zeros before it, which saves a copy of the whole map."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.errors import Error
from tilewright.ops.checks import image_order
from tilewright.ops.convolution import Convolution, Convolving
from tilewright.ops.integer_products import IntegerConvolution
from tilewright.ops.movement.arrangement import Pad, pad_widths
from tilewright.ops.operator import Spec


def fold_pads(editor: Editor) -> None:
    constants = editor.constants
    for node in editor.visit(Convolution | IntegerConvolution):
        assert isinstance(node.operator, Convolving)
        pad = editor.writer(node.reads[0], Pad)
        weights = constants.get(node.reads[1])
        zero = constants.get(node.reads[2]) if isinstance(node.operator, IntegerConvolution) else np.zeros(())
        if pad is None or weights is None or zero is None or zero.size != 1:
            continue
        widths = _zeros_added(pad, constants, weights.ndim, zero.item())
        if widths and (convolution := _with_padding(node.operator, widths)):
            editor.replace(node, convolution, [pad.inputs[0], *node.inputs[1:]])


def _zeros_added(
    node: Node, constants: Mapping[int, np.ndarray], rank: int, zero: float
) -> list[tuple[int, int]] | None:
    """How many zeros a Pad puts before and after each axis, if it does nothing else. `zero` is what stands for 0."""
    pad = node.operator
    assert isinstance(pad, Pad)
    if pad.mode != "constant" or rank < 3 or not all(tensor in constants for tensor in node.reads[1:]):
        return None
    given = {number: constants[x] for number, x in enumerate(node.inputs) if number and x is not None}
    value = given.get(2, np.array(pad.value))
    axes = given.get(3)
    if value.size != 1 or value.item() != zero:
        return None
    try:
        widths = pad_widths(rank, Spec.of(constants[node.reads[1]]), None if axes is None else Spec.of(axes))
    except Error:
        return None  # The op reports it, under its own name.
    return widths if min(map(min, widths)) >= 0 else None


def _with_padding(convolution: Convolving, widths: list[tuple[int, int]]) -> Convolving | None:
    batch, *space, channels = (widths[axis] for axis in image_order(convolution.data_format, (1,) * len(widths)))
    if any((*batch, *channels)) or convolution.auto_pad not in ("none", "valid"):
        return None
    stated = (convolution.pads_begin, convolution.pads_end) if convolution.auto_pad == "none" else (None, None)
    sides = [(0,) * len(space) if side is None else side for side in stated]
    if any(len(side) != len(space) or min(side) < 0 for side in sides):
        return None
    begin = tuple(own + before for own, (before, _) in zip(sides[0], space))
    end = tuple(own + after for own, (_, after) in zip(sides[1], space))
    return replace(convolution, auto_pad="none", pads_begin=begin, pads_end=end)
