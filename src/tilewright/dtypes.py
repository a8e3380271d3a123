"""Element types: their names in a graph, their NumPy forms, and the types that kernels compute them in."""

from enum import StrEnum
from functools import cache

import numpy as np

from tilewright.support.forking import imported


class DataType(StrEnum):
    UNDEF = "undef"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    S8 = "s8"
    S32 = "s32"
    S64 = "s64"
    U8 = "u8"
    BOOLEAN = "boolean"
    S4 = "s4"
    U4 = "u4"
    F4_E2M1 = "f4_e2m1"
    F4_E3M0 = "f4_e3m0"
    F8_E4M3 = "f8_e4m3"
    F8_E5M2 = "f8_e5m2"
    E8M0 = "e8m0"


_NUMPY_NAMES = {
    DataType.F16: "float16",
    DataType.BF16: "bfloat16",
    DataType.F32: "float32",
    DataType.F64: "float64",
    DataType.S8: "int8",
    DataType.S32: "int32",
    DataType.S64: "int64",
    DataType.U8: "uint8",
    DataType.BOOLEAN: "bool",
}
_DATA_TYPES = {name: data_type for data_type, name in _NUMPY_NAMES.items()}
_BITS = {"f64 s64": 64, "f32 s32": 32, "f16 bf16": 16, "s4 u4 f4_e2m1 f4_e3m0": 4}

DESCRIBED_ONLY = frozenset(DataType).difference(_NUMPY_NAMES, [DataType.UNDEF])
"""The types that a graph may hold, but that no op here runs on."""


def bits_of(data_type: DataType) -> int:
    return next((bits for names, bits in _BITS.items() if data_type in names.split()), 8)


@cache
def numpy_type(data_type: DataType) -> np.dtype:
    return named_dtype(_NUMPY_NAMES[data_type])


def named_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        # Importing ml_dtypes takes most of a second, so only models with bfloat16 pay for it.
        return np.dtype(imported("ml_dtypes").bfloat16)
    if name.startswith("void"):
        # NumPy names raw bytes, such as a table of levels, by their bits, but does not read that name back.
        return np.dtype(f"V{int(name.removeprefix('void')) // 8}")
    return np.dtype(name)


def data_type_of(dtype: np.dtype) -> DataType:
    return _DATA_TYPES.get(dtype.name, DataType.UNDEF)


def computed_type(dtype: np.dtype) -> np.dtype:
    """The type that kernels hold these values in: 16-bit floats are widened."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(computed_type(array.dtype), copy=False)


def narrowed(result: np.ndarray, dtype: np.dtype | None) -> np.ndarray:
    """Round `result` to `dtype`, if `dtype` is the 16-bit float that it was computed for."""
    if dtype is None or result.dtype == dtype or result.dtype != computed_type(dtype):
        return result
    with np.errstate(over="ignore"):
        return result.astype(dtype)


def unpack_bits(data: np.ndarray, bits: int) -> np.ndarray:
    """Split each byte along the last axis into numbers of `bits` bits, from the byte's low end."""
    numbers = np.empty((*data.shape, 8 // bits), np.uint8)
    # In place, because the heap would keep the memory of large temporaries.
    for position in range(8 // bits):
        np.right_shift(data, position * bits, out=numbers[..., position])
    numbers &= (1 << bits) - 1
    return numbers.reshape(*data.shape[:-1], data.shape[-1] * (8 // bits))


def pack_bits(numbers: np.ndarray, bits: int) -> np.ndarray:
    """Undo `unpack_bits`, for uint8 numbers whose last axis fills whole bytes. The result is row-major."""
    count = 8 // bits
    packed = numbers[..., ::count]
    for position in range(1, count):
        packed = packed | numbers[..., position::count] << position * bits
    return np.ascontiguousarray(packed)
