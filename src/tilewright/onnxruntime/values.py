"""`OrtValue`: a NumPy array behind ONNX Runtime's interface for tensors."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tilewright.frontends.onnx import tensors
from tilewright.onnxruntime.descriptions import element_name, type_name
from tilewright.onnxruntime.errors import WrongType, WrongValue, not_offered
from tilewright.support.arrays import as_array
from tilewright.support.internals import onnx_messages

__all__ = ["OrtValue"]


class OrtValue:
    """A value that holds an array. An output may also hold a sequence of arrays, or nothing."""

    def __init__(self, content: np.ndarray | list[np.ndarray] | None) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, array: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """A value that shares the array's memory, or holds a copy if the array is not contiguous."""
        check_device(device_type)
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
            raise WrongValue(f"An OrtValue is made from a NumPy array of numbers, not from {_described(array)}.")
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> Self:
        """The array's bits, read as another type of the same width."""
        array = cls.ortvalue_from_numpy(data).numpy()
        dtype = _dtype(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise WrongValue(f"An array of {array.dtype} cannot be read as {dtype}, whose width differs.")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        check_device(device_type)
        return cls(np.zeros(_shape(shape), _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        return cls.ortvalue_from_numpy(as_array(data, "The tensor"))

    def numpy(self) -> np.ndarray:
        if not isinstance(self._content, np.ndarray):
            raise WrongValue("This OrtValue holds no tensor.")
        return self._content

    def update_inplace(self, data: Any) -> None:
        array = self.numpy()
        new = data.numpy() if isinstance(data, OrtValue) else data
        if not isinstance(new, np.ndarray):
            raise WrongType(f"data is {_described(new)}, but must be a NumPy array or an OrtValue.")
        if (new.size, new.dtype) != (array.size, array.dtype):
            raise WrongValue(f"The OrtValue holds {_described(array)}, and cannot take {_described(new)}.")
        array[...] = new.reshape(array.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if isinstance(self._content, list):
            return f"seq({type_name(self._content[0].dtype) if self._content else 'tensor(undefined)'})"
        return type_name(self.numpy().dtype)

    def element_type(self) -> int:
        return int(onnx_messages().TensorProto.DataType.Value(element_name(self.data_type()).upper()))

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def __getattr__(self, name: str) -> Any:
        raise not_offered("OrtValue", name)


def unwrapped(value: Any) -> Any:
    return value._content if isinstance(value, OrtValue) else value


def array_at(address: int, shape: Sequence[int], element_type: Any) -> np.ndarray:
    """The caller's memory as an array. As in ONNX Runtime, the caller vouches for its size and keeps it alive."""
    sizes = _shape(shape)
    dtype = _dtype(element_type)
    size = math.prod(sizes) * dtype.itemsize
    if size == 0:
        return np.empty(sizes, dtype)
    if not hasattr(address, "__index__") or not 0 < operator.index(address) < 1 << 64:
        raise WrongValue(f"buffer_ptr is {address!r}, but must be the address of {size} bytes.")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(int(address))), dtype).reshape(sizes)


def check_device(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise WrongValue(f"The device is {device_type!r}, but Tilewright has only 'cpu'.")


def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise WrongType(f"The shape is {shape!r}, but must be a list of integers.") from None
    if min(sizes, default=0) < 0:
        raise WrongValue(f"The shape {list(sizes)} has a negative size.")
    return sizes


def _dtype(element_type: Any) -> np.dtype:
    """The NumPy type for ONNX's number of a type, or for anything that `np.dtype` takes."""
    try:
        dtype = tensors.element_type(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    except TypeError:
        raise WrongType(f"element_type is {element_type!r}, but must be a NumPy type or ONNX's number.") from None
    if dtype.kind in "OSU" or dtype.hasobject:
        raise WrongValue(f"element_type is {dtype}, but must be a type of numbers.")
    return dtype


def _described(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    return f"a {type(value).__name__}"
