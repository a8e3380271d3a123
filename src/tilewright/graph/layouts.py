"""Strides for a described layout, and the opaque layouts that compilation has handed out."""

import hashlib

from tilewright.errors import InvalidArgumentError
from tilewright.logical_tensor import Dims, LayoutType, LogicalTensor
from tilewright.runtime.array import Shape, dense_strides

_ORDERS: dict[int, Shape] = {}


def opaque_id(order: Shape) -> int:
    """The id of the dense layout with its axes in `order`. It is a hash, so no process gives it another meaning."""
    layout_id = int.from_bytes(hashlib.sha256(bytes(order)).digest()[:6])
    _ORDERS[layout_id] = order
    return layout_id


def opaque_order(tensor: LogicalTensor) -> Shape:
    order = _ORDERS.get(tensor.layout_id)
    if order is None:
        raise InvalidArgumentError(
            f"Tensor {tensor.id}: layout_id {tensor.layout_id} is unknown. "
            "It must come from query_logical_tensor, in this process."
        )
    if len(order) != tensor.ndims:
        raise InvalidArgumentError(
            f"Tensor {tensor.id}: layout_id {tensor.layout_id} is for rank {len(order)}, but dims is {tensor.dims}."
        )
    return order


def strides_for(tensor: LogicalTensor, shape: Shape) -> Shape:
    """The tensor's strides, when it has this shape."""
    if tensor.layout_type == LayoutType.OPAQUE:
        return dense_strides(shape, opaque_order(tensor))
    return dense_strides(shape) if tensor.strides is None else _completed(shape, tensor.strides)


def _completed(shape: Shape, strides: Dims) -> Shape:
    """The strides with the unknown ones filled in row-major order, each in the first gap between the stated ones."""
    stated = sorted(((stride, size) for stride, size in zip(strides, shape) if stride is not None), reverse=True)
    result = []
    step = 1
    for size, stride in zip(shape[::-1], strides[::-1]):
        if stride is None:
            while stated and stated[-1][0] < step * max(size, 2):
                inner_stride, inner_size = stated.pop()
                step = max(step, inner_stride * inner_size)
            stride = step
            step = step * (size or 1)
        result.append(stride)
    return tuple(reversed(result))


def with_shape(tensor: LogicalTensor, shape: Shape) -> LogicalTensor:
    """The tensor with nothing left unknown."""
    if tensor.layout_type == LayoutType.OPAQUE:
        return as_opaque(tensor, shape, tensor.layout_id)
    strides = strides_for(tensor, shape)
    return LogicalTensor(tensor.id, tensor.data_type, shape, strides=strides, property=tensor.property)


def as_opaque(tensor: LogicalTensor, dims: Dims | None, layout_id: int) -> LogicalTensor:
    return LogicalTensor(
        tensor.id, tensor.data_type, dims, layout_type=LayoutType.OPAQUE, layout_id=layout_id, property=tensor.property
    )


def check_writable_strides(id: int, shape: Shape, strides: Shape) -> None:
    """Refuse strides under which two elements of an output could be one."""
    span = 1
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape) if size > 1):
        if stride < span and all(shape):
            raise InvalidArgumentError(
                f"Tensor {id}: strides {strides} make the axes of the shape {shape} overlap, so it cannot be an output."
            )
        span += (size - 1) * stride
