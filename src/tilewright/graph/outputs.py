"""Settles the description of a compiled partition's outputs, and chooses the layouts that were left to it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.compiler.executable import Executable
from tilewright.compiler.inference import shaping_tensors
from tilewright.compiler.program import Program
from tilewright.dtypes import computed_type, numpy_type
from tilewright.errors import Error, InvalidArgumentError
from tilewright.graph.layouts import as_opaque, check_writable_strides, opaque_id, strides_for, with_shape
from tilewright.graph.translation import Deduced
from tilewright.logical_tensor import Dims, LayoutType, LogicalTensor, agree, known, row_major
from tilewright.ops.movement.shapes import Reorder
from tilewright.runtime.array import Shape, dense_strides, memory_order
from tilewright.runtime.planner import Settings

# A size for unknown dims. Any that the ops accept gives a correct result: a poor choice costs only a reorder.
_TYPICAL_SIZE = 256


def described_outputs(
    program: Program,
    inputs: Sequence[LogicalTensor],
    outputs: Sequence[LogicalTensor],
    deduced: Mapping[int, Deduced],
    settings: Settings,
) -> list[LogicalTensor]:
    is_open = any(x.layout_type == LayoutType.ANY for x in outputs)
    orders = _best_orders(program, inputs, settings) if is_open else {}
    return [_described(x, deduced[x.id], orders.get(x.id)) for x in outputs]


def bound_output(tensor: LogicalTensor, shape: Shape) -> LogicalTensor:
    """An output's description, now that its shape is known."""
    if not agree(tensor.dims, shape):
        raise InvalidArgumentError(
            f"These inputs give the output {tensor.id} the shape {shape}, but {tensor.dims} is stated."
        )
    check_writable_strides(tensor.id, shape, strides_for(tensor, shape))
    return with_shape(tensor, shape)


def _described(stated: LogicalTensor, deduced: Deduced, order: Shape | None) -> LogicalTensor:
    data_type, dims = deduced
    strides = None
    if stated.layout_type == LayoutType.STRIDED:
        strides = _stated_strides(stated)
    tensor = LogicalTensor(stated.id, data_type, dims, strides=strides, property=stated.property)
    if stated.layout_type == LayoutType.OPAQUE:
        return as_opaque(tensor, dims, stated.layout_id)
    if stated.layout_type == LayoutType.ANY and order is not None and dims is not None:
        return as_opaque(tensor, dims, opaque_id(order))
    shape = known(dims)
    return tensor if shape is None else bound_output(tensor, shape)


def _stated_strides(tensor: LogicalTensor) -> Dims | None:
    if tensor.dims is None or tensor.strides in (row_major(tensor.dims), (None,) * tensor.ndims):
        return None
    return tensor.strides


def _best_orders(program: Program, inputs: Sequence[LogicalTensor], settings: Settings) -> dict[int, Shape]:
    """The order of axes in which the kernels write each output, where that is not row-major."""
    if shaping_tensors(program) or any(x.dims is None for x in inputs):
        return {}
    executable = Executable(program, replace(settings, tune=False), any_layout=True, laid_out=laid_out(inputs))
    try:
        results = executable.preview([_without_memory(x) for x in inputs])
    except (Error, ValueError, OverflowError):
        return {}
    plain = {node.outputs[0] for node in program.nodes if isinstance(node.operator, Reorder)}
    orders = {}
    for tensor, (shape, dtype, strides) in zip(program.outputs, results):
        pairs = zip(shape, strides, dense_strides(shape))
        if tensor not in plain and all(shape) and any(size > 1 and a != b * dtype.itemsize for size, a, b in pairs):
            orders[tensor] = memory_order(shape, strides)
    return orders


def laid_out(inputs: Sequence[LogicalTensor]) -> list[int]:
    """The inputs whose description fixes their layout."""
    return [x.id for x in inputs if x.layout_type == LayoutType.OPAQUE or known(x.strides) is not None]


def _without_memory(tensor: LogicalTensor) -> np.ndarray:
    """An array like the tensor's, whose elements must not be read."""
    dtype = computed_type(numpy_type(tensor.data_type))
    shape = tuple(_TYPICAL_SIZE if size is None else size for size in tensor.dims or ())
    strides = [stride * dtype.itemsize for stride in strides_for(tensor, shape)]
    return np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, strides)
