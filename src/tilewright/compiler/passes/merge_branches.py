"""Turns the sum of two convolutions of one input into one convolution. RepVGG's blocks are often exported unmerged."""

from collections.abc import Mapping

import numpy as np

from tilewright.compiler.editor import Editor, Input
from tilewright.compiler.program import Node
from tilewright.ops.convolution import Convolution
from tilewright.ops.operator import KINDS

_SHARED_ATTRIBUTES = ("strides", "dilations", "groups", "data_format", "weights_format", "algorithm")


def merge_branches(editor: Editor) -> None:
    for node in editor.visit(KINDS["Add"]):
        _merge(editor, node)


def _merge(editor: Editor, node: Node) -> None:
    if not all(map(editor.only_reader, node.reads)):
        return
    branches = [branch for x in node.reads if (branch := editor.writer(x)) and _is_plain(branch, editor.constants)]
    if len(branches) != 2 or branches[0].reads[0] != branches[1].reads[0]:
        return
    small, large = sorted(branches, key=lambda branch: editor.constants[branch.reads[1]].size)
    weights = _summed_weights(small, large, editor.constants)
    biases = [editor.constants[x] for branch in branches for x in branch.reads[2:]]
    if weights is not None and len({(bias.shape, bias.dtype) for bias in biases}) <= 1:
        inputs: list[Input] = [large.reads[0], weights, *([sum(biases[1:], biases[0])] if biases else [])]
        editor.add(large.operator, inputs, large.ops + small.ops + node.ops, node.outputs[0])


def _is_plain(node: Node, constants: Mapping[int, np.ndarray]) -> bool:
    """Whether the node is a convolution with constant parameters, and padding that is the same at all sizes."""
    if type(node.operator) is not Convolution or node.operator.auto_pad != "none":
        return False
    return all(x in constants for x in node.reads[1:]) and constants[node.reads[1]].ndim > 2


def _summed_weights(small: Node, large: Node, constants: Mapping[int, np.ndarray]) -> np.ndarray | None:
    """The weights of `large` with those of `small` added, if each window of `small` lies inside that of `large`."""
    inner = small.operator
    outer = large.operator
    assert isinstance(inner, Convolution) and isinstance(outer, Convolution)
    if any(getattr(inner, name) != getattr(outer, name) for name in _SHARED_ATTRIBUTES):
        return None
    added = constants[small.reads[1]]
    weights = constants[large.reads[1]]
    if added.ndim != weights.ndim or added.dtype != weights.dtype or set(outer.dilations or [1]) != {1}:
        return None
    order = outer.weights_order(weights.ndim)
    zeros = (0,) * (weights.ndim - 2)
    pads = [side or zeros for side in (inner.pads_begin, inner.pads_end, outer.pads_begin, outer.pads_end)]
    if any(len(side) != len(zeros) or min(side) < 0 for side in pads):
        return None  # The op reports it, under its own name.
    margins = [(0, 0)] * weights.ndim
    for axis, inner_begin, inner_end, outer_begin, outer_end in zip(order, *pads):
        margins[axis] = (outer_begin - inner_begin, outer_end - inner_end)
    padded_shape = tuple(size + sum(margin) for size, margin in zip(added.shape, margins))
    if min(map(min, margins)) < 0 or padded_shape != weights.shape or not added.size:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(weights + np.pad(added, margins))
