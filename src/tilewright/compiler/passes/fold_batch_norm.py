"""Turns a batch norm with constant statistics into a scale and a shift, inside the weights before it where it can."""

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.ops.convolution import Convolution
from tilewright.ops.elementwise import ScaleShift
from tilewright.ops.normalisation import BatchNormInference

# In standard deviations. x * scale - mean * scale loses as many digits as the mean is larger than the spread.
_LARGEST_FOLDED_MEAN = 100


def fold_batch_norm(editor: Editor) -> None:
    constants = editor.constants
    for node in editor.visit(BatchNormInference):
        norm = node.operator
        assert isinstance(norm, BatchNormInference)
        x, *statistics = node.reads
        if not _are_alike([constants.get(tensor) for tensor in statistics]):
            continue
        dtype = constants[statistics[0]].dtype
        gamma, beta, mean, variance = (constants[tensor].astype(np.float64) for tensor in statistics)
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + norm.epsilon)
            before = editor.sole_writer(x)
            if before and (folded := _folded(before, norm, constants, scale.astype(dtype))):
                weights, bias = folded
                bias = ((bias - mean) * scale + beta).astype(dtype)
                editor.add(before.operator, [before.inputs[0], weights, bias], before.ops + node.ops, node.outputs[0])
            elif (np.abs(mean * scale) <= _LARGEST_FOLDED_MEAN * np.abs(gamma).max(initial=0)).all():
                shift = beta - mean * scale
                editor.replace(node, ScaleShift(axis=norm.axis), [x, scale.astype(dtype), shift.astype(dtype)])


def _are_alike(vectors: list[np.ndarray | None]) -> bool:
    """Whether all are constant vectors of floats with one length. Anything else is left for the op to judge."""
    forms = {None if vector is None or vector.dtype.kind != "f" else (vector.shape, vector.dtype) for vector in vectors}
    return len(forms) == 1 and vectors[0] is not None and None not in forms and vectors[0].ndim == 1


def _folded(
    node: Node, norm: BatchNormInference, constants: dict[int, np.ndarray], scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The scaled weights and the present bias, if `node` is a convolution that can take the scale."""
    convolution = node.operator
    if type(convolution) is not Convolution or convolution.data_format != norm.data_format:
        return None
    weights = constants.get(node.reads[1])
    bias = constants.get(node.reads[2]) if len(node.reads) > 2 else np.zeros_like(scale)
    if weights is None or bias is None or weights.ndim < 3 or weights.dtype != scale.dtype:
        return None
    axis = convolution.weights_order(weights.ndim)[-1]
    if not _are_alike([bias, scale]) or weights.shape[axis] != scale.size or not np.isfinite(scale).all():
        return None
    return weights * scale.reshape(-1, *(1,) * (weights.ndim - 1 - axis)), bias
