"""Turns a batch norm with constant statistics into a scale and a shift, inside the weights before it where it can."""

from dataclasses import replace
from itertools import count

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.ops.convolution import Convolution
from tilewright.ops.elementwise import ScaleShift
from tilewright.ops.normalisation import BatchNormInference

# In deviations. x * scale - mean * scale loses as many digits as the mean is larger than the spread.
_LARGEST_FOLDED_MEAN = 100


def fold_batch_norm(program: Program) -> Program:
    nodes: list[Node | None] = list(program.nodes)
    constants = dict(program.constants)
    readers = program.readers()
    writers = program.writers()
    ids = count(program.unused_id())

    def constant(value: np.ndarray) -> int:
        # Always a new tensor: another node may share the old weights.
        constants[tensor := next(ids)] = value
        return tensor

    for position, node in enumerate(program.nodes):
        norm = node.operator
        if not isinstance(norm, BatchNormInference) or not _are_alike([constants.get(x) for x in node.reads[1:]]):
            continue
        x = node.reads[0]
        dtype = constants[node.reads[1]].dtype
        gamma, beta, mean, variance = (constants[tensor].astype(np.float64) for tensor in node.reads[1:])
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + norm.epsilon)
            before = nodes[writers[x]] if x in writers and len(readers[x]) == 1 else None
            folded = before and _folded(before, norm, constants, scale.astype(dtype))
            if before and folded:
                weights, bias = folded
                inputs = (before.inputs[0], constant(weights), constant(((bias - mean) * scale + beta).astype(dtype)))
                nodes[writers[x]], nodes[position] = (
                    None,
                    Node(before.operator, inputs, node.outputs, before.ops + node.ops),
                )
            elif (np.abs(mean * scale) <= _LARGEST_FOLDED_MEAN * np.abs(gamma).max(initial=0)).all():
                inputs = (x, constant(scale.astype(dtype)), constant((beta - mean * scale).astype(dtype)))
                nodes[position] = node._replace(operator=ScaleShift(axis=norm.axis), inputs=inputs)
    return replace(program, nodes=tuple(node for node in nodes if node), constants=constants)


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
