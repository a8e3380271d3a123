"""Takes in the caller's arrays, through NumPy or DLPack, without copying them."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.errors import InvalidArgumentError, UnsupportedError

MAX_RANK = 32


def as_array(value: Any, subject: str, literal_type: np.dtype | None = None) -> np.ndarray:
    """`value` as a NumPy array. Python numbers and lists take `literal_type`, unless that would change an integer."""
    if type(value) is np.ndarray:
        array = value
    else:
        try:
            array = _convert(value, literal_type)
        except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{subject} cannot be read as an array on the CPU: {error}") from None
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        found = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        raise InvalidArgumentError(f"{subject} is {found}, but must be an array of real numbers.")
    if array.dtype.itemsize > 8:
        raise UnsupportedError(f"{subject} has dtype {array.dtype}, but the widest supported is float64.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_dlpack(value: Any) -> np.ndarray:
    """An array over `value`'s memory. NumPy before 2.2.5 marks it read-only, though torch's never is."""
    array = np.from_dlpack(value)
    if array.flags.writeable or not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return array
    address, _ = array.__array_interface__["data"]
    writable = array.__array_interface__ | {"data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=writable, owner=array))


def _convert(value: Any, literal_type: np.dtype | None) -> np.ndarray:
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        # NumPy's DLPack has no such type, so the bits cross as integers.
        return from_dlpack(value.view(sys.modules["torch"].int16)).view(named_dtype("bfloat16"))
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return from_dlpack(value)
    array = np.asarray(value)
    if literal_type is not None and type(value) in (list, tuple, int, float, bool) and array.dtype.kind in "fiub":
        if literal_type.kind not in "iub" or np.array_equal(array, np.array(value, literal_type)):
            return np.array(value, literal_type)
    return array
