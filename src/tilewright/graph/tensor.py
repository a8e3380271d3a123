"""A logical tensor with the memory that holds its elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.dtypes import DESCRIBED_ONLY, DataType, numpy_type
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.graph.encodings import checked_sparse, dense_form
from tilewright.graph.layouts import strides_for, with_shape
from tilewright.logical_tensor import Encoding, LayoutType, LogicalTensor, agree, known, row_major
from tilewright.runtime.memory import allocate, fresh_array
from tilewright.support.arrays import as_array


class Tensor:
    """Wraps a NumPy or DLPack `array` without copying it. With no array, it takes new, uninitialised memory.

    The array of a strided tensor has the described type, dims and strides. An opaque tensor takes a flat buffer of
    `mem_size` bytes, of uint8 or of the tensor's type. A coo or csr tensor takes a sparse tensor in that format.
    """

    __slots__ = ("_array", "_logical_tensor", "_sparse")

    def __init__(self, logical_tensor: LogicalTensor, array: Any = None) -> None:
        _check_can_hold_data(logical_tensor)
        self._logical_tensor = logical_tensor
        if isinstance(array, np.ndarray) and not array.dtype.isnative:
            # A swapped copy would take the results, or miss the caller's later edits.
            raise InvalidArgumentError(
                f"Tensor {logical_tensor.id}: the array has dtype {array.dtype}, but needs this CPU's byte order."
            )
        if logical_tensor.encoding != Encoding.DENSE:
            self._sparse = checked_sparse(logical_tensor, array, "its description")
        elif array is None:
            self._array = Allocator(logical_tensor).new_array()
        elif logical_tensor.layout_type == LayoutType.OPAQUE:
            self._array = Allocator(logical_tensor).array_over(as_array(array, f"Tensor {logical_tensor.id}"))
        else:
            self._array = as_array(array, f"Tensor {logical_tensor.id}", numpy_type(logical_tensor.data_type))
            check_array(logical_tensor, self._array, "its description")

    @property
    def logical_tensor(self) -> LogicalTensor:
        return self._logical_tensor

    def numpy(self) -> np.ndarray:
        """The elements: the wrapped memory if the layout is strided, and a row-major copy if opaque or sparse."""
        if self._logical_tensor.encoding != Encoding.DENSE:
            return self._sparse.to_dense()
        return self._array.copy("C") if self._logical_tensor.layout_type == LayoutType.OPAQUE else self._array

    def sparse(self) -> Any:
        """The `CooTensor` or `CsrTensor` that the tensor holds."""
        if self._logical_tensor.encoding == Encoding.DENSE:
            raise InvalidArgumentError(f"Tensor {self._logical_tensor.id} is dense, so it holds no sparse tensor.")
        return self._sparse

    def __repr__(self) -> str:
        return f"Tensor({self._logical_tensor!r})"


def elements(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory, indexed by its dims, whatever the layout. Sparse weights are expanded."""
    return tensor._array if tensor._logical_tensor.encoding == Encoding.DENSE else dense_form(tensor._sparse)


def wrap(logical_tensor: LogicalTensor, array: np.ndarray) -> Tensor:
    """The tensor whose `elements` are `array`, which is known to fit."""
    tensor = Tensor.__new__(Tensor)
    tensor._logical_tensor = logical_tensor
    tensor._array = array
    return tensor


def check_array(tensor: LogicalTensor, array: np.ndarray, source: str) -> None:
    """Refuse an array that does not fit `tensor`, the description that `source` names."""
    if array.dtype != numpy_type(tensor.data_type):
        raise InvalidArgumentError(
            f"Tensor {tensor.id}: the array has dtype {array.dtype}, but {source} says {tensor.data_type}."
        )
    if not agree(tensor.dims, array.shape):
        raise InvalidArgumentError(
            f"Tensor {tensor.id}: the array has shape {array.shape}, but {source} says {tensor.dims}."
        )
    if tensor.layout_type == LayoutType.STRIDED and array.size:
        for size, actual, stated in zip(array.shape, array.strides, tensor.strides or ()):
            if size > 1 and stated is not None and actual != stated * array.itemsize:
                found = tuple(stride // array.itemsize for stride in array.strides)
                raise InvalidArgumentError(
                    f"Tensor {tensor.id}: the array has strides {found}, in elements, but {source} says "
                    f"{tensor.strides}. State the array's strides, or None for each that may vary."
                )


def _check_can_hold_data(tensor: LogicalTensor) -> None:
    if not isinstance(tensor, LogicalTensor):
        raise InvalidArgumentError(f"A Tensor takes a LogicalTensor first, not a {type(tensor).__name__}.")
    if tensor.data_type in DESCRIBED_ONLY:
        raise UnsupportedError(f"Tensor {tensor.id}: {tensor.data_type} can be described, but not held.")
    if tensor.data_type == DataType.UNDEF or tensor.layout_type == LayoutType.ANY:
        raise InvalidArgumentError(
            f"{tensor!r} leaves its type or layout open. Take the description from query_logical_tensor."
        )


class Allocator:
    """Lays out the elements of a tensor whose dims are known."""

    def __init__(self, tensor: LogicalTensor) -> None:
        shape = known(tensor.dims)
        if shape is None:
            raise InvalidArgumentError(f"Tensor {tensor.id}: dims is {tensor.dims}, but must be known to take memory.")
        self.tensor = tensor
        self._shape = shape
        self._dtype = numpy_type(tensor.data_type)
        self._strides = [stride * self._dtype.itemsize for stride in strides_for(tensor, shape)]
        self._size = with_shape(tensor, shape).mem_size
        self._is_dense = self._size == math.prod(shape) * self._dtype.itemsize and (
            tensor.layout_type == LayoutType.OPAQUE or tensor.strides == row_major(shape)
        )

    def new_array(self) -> np.ndarray:
        if self._is_dense and self._size:
            return fresh_array(self._shape, self._dtype, self._strides)
        return self._over(allocate(self._size))

    def array_over(self, buffer: np.ndarray) -> np.ndarray:
        is_flat = buffer.ndim == 1 and buffer.flags.contiguous
        if not is_flat or buffer.nbytes < self._size or buffer.dtype not in (self._dtype, np.uint8):
            raise InvalidArgumentError(
                f"Tensor {self.tensor.id} is opaque, so its array must be a flat, contiguous buffer of {self._size} "
                f"bytes, of uint8 or {self._dtype}. It is {buffer.dtype} of shape {buffer.shape}."
            )
        return self._over(buffer.view(np.uint8))

    def _over(self, buffer: np.ndarray) -> np.ndarray:
        try:
            return np.ndarray(self._shape, self._dtype, buffer, 0, self._strides)
        except (ValueError, OverflowError):
            raise InvalidArgumentError(f"{self.tensor!r} has dims or strides that are too large.") from None
