"""ONNX's tensors and tensor types as NumPy's."""

import math
import weakref
from dataclasses import dataclass
from enum import Flag
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import named_dtype, unpack_bits, widened
from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.storage import EXTERNAL, Storage
from tilewright.support.forking import imported
from tilewright.support.internals import onnx_messages

_UINT8 = 2
_STRING = 8
# By ONNX's number for the type: NumPy's name, and the field that holds the values when they are not raw.
_TYPES = {
    1: ("float32", "float_data"),
    2: ("uint8", "int32_data"),
    3: ("int8", "int32_data"),
    4: ("uint16", "int32_data"),
    5: ("int16", "int32_data"),
    6: ("int32", "int32_data"),
    7: ("int64", "int64_data"),
    9: ("bool", "int32_data"),
    10: ("float16", "int32_data"),
    11: ("float64", "double_data"),
    12: ("uint32", "uint64_data"),
    13: ("uint64", "uint64_data"),
    16: ("bfloat16", "int32_data"),
}


class PackedType(NamedTuple):
    """Integers of which a byte holds several. They are widened to `dtype`, and no input or output may have them."""

    bits: int
    dtype: np.dtype

    @property
    def limits(self) -> tuple[int, int]:
        lowest = -(1 << (self.bits - 1)) if self.dtype.kind == "i" else 0
        return lowest, lowest + (1 << self.bits) - 1


PACKED_TYPES = {
    21: PackedType(4, np.dtype(np.uint8)),
    22: PackedType(4, np.dtype(np.int8)),
    25: PackedType(2, np.dtype(np.uint8)),
    26: PackedType(2, np.dtype(np.int8)),
}


class TinyFloat(NamedTuple):
    """Floats of under 16 bits. Constants of such a type are widened to float32, and nothing else may have it."""

    bits: int
    name: str
    """The type's name in ml_dtypes."""

    def widened(self, codes: np.ndarray) -> np.ndarray:
        dtype = getattr(imported("ml_dtypes"), self.name)
        values: np.ndarray = np.arange(1 << self.bits, dtype=np.uint8).view(dtype).astype(np.float32)[codes]
        return values


TINY_FLOATS = {
    17: TinyFloat(8, "float8_e4m3fn"),
    18: TinyFloat(8, "float8_e4m3fnuz"),
    19: TinyFloat(8, "float8_e5m2"),
    20: TinyFloat(8, "float8_e5m2fnuz"),
    23: TinyFloat(4, "float4_e2m1fn"),
    24: TinyFloat(8, "float8_e8m0fnu"),
}
_STORED_AS_BYTES: dict[int, PackedType | TinyFloat] = {**PACKED_TYPES, **TINY_FLOATS}


class Container(Flag):
    """What a value's tensors are wrapped in. Both flags together mean an optional sequence."""

    NONE = 0
    SEQUENCE = 1
    OPTIONAL = 2


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model. A dim that is not fixed is its name, or None. What the file omits is None."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype | None
    is_sequence: bool = False
    """Whether the value is a list of such tensors."""
    is_optional: bool = False
    """Whether the value may be None."""


def element_type(number: int) -> np.dtype:
    if number not in _TYPES:
        names = {value: name for name, value in onnx_messages().TensorProto.DataType.items()}
        step = "Handle text outside the model." if number == _STRING else "Export the model in float32, or in 8 bits."
        raise UnsupportedError(f"the element type {names.get(number, number)} is not supported. {step}")
    return named_dtype(_TYPES[number][0])


def describe(value: Message) -> TensorInfo:
    with blame(f"tensor {value.name!r}"):
        container, tensor = unwrapped(value.type)
        shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
        dtype = element_type(tensor.elem_type) if tensor.elem_type else None
        return TensorInfo(value.name, shape, dtype, Container.SEQUENCE in container, Container.OPTIONAL in container)


def unwrapped(value_type: Message) -> tuple[Container, Message]:
    """A type as its container, and the type of the tensors in that."""
    container = Container.NONE
    if value_type.HasField("optional_type"):
        container = Container.OPTIONAL
        value_type = value_type.optional_type.elem_type
    if value_type.HasField("sequence_type"):
        container = container | Container.SEQUENCE
        value_type = value_type.sequence_type.elem_type
    if (kind := value_type.WhichOneof("value")) not in (None, "tensor_type"):
        raise UnsupportedError(
            f"it holds a {kind}, but only tensors, sequences of them and optionals are supported."
            " Export the model with tensors in its place."
        )
    return container, value_type.tensor_type


def _dim(dim: Message) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return dim.dim_param if dim.dim_param not in ("", "?") else None


def decode(tensor: Message, storage: Storage) -> np.ndarray:
    """The values, in the type that they are computed in."""
    with blame(f"tensor {tensor.name!r}"):
        shape = _shape(tensor)
        packed = _STORED_AS_BYTES.get(tensor.data_type)
        data = np.frombuffer(raw_bytes(tensor, storage), np.uint8)
        if packed is None:
            dtype = element_type(tensor.data_type)
            values = widened((data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(shape))
            if values.dtype != dtype and tensor.data_location == EXTERNAL:
                storage.widened[_place(tensor)] = dtype, weakref.ref(values)
            return values
        codes = unpack_bits(data, packed.bits)[: math.prod(shape)]
        if isinstance(packed, TinyFloat):
            return packed.widened(codes).reshape(shape)
        # Shifting to the top of the byte and back extends the sign.
        spare_bits = 8 - packed.bits
        codes <<= spare_bits
        levels = codes.view(packed.dtype)
        levels >>= spare_bits
        return levels.reshape(shape)


def raw_size(tensor: Message) -> int:
    """The bytes that the values take in a file."""
    count = math.prod(_shape(tensor))
    if packed := _STORED_AS_BYTES.get(tensor.data_type):
        return (count * packed.bits + 7) // 8
    return count * element_type(tensor.data_type).itemsize


def raw_bytes(tensor: Message, storage: Storage) -> bytes | memoryview:
    """The values as ONNX's `raw_data` would hold them, wherever they are."""
    size = raw_size(tensor)
    data_type = _UINT8 if tensor.data_type in _STORED_AS_BYTES else tensor.data_type
    dtype = element_type(data_type)
    if tensor.data_location == EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        place = _place(tensor)
        if place not in storage.blocks or (place[0] and len(storage.blocks[place]) < size):
            storage.blocks[place] = _external_data(entries, storage.path, size)
        storage.count_reading(*place, size)
        # Tensors of several sizes may start at one place in a file.
        data = storage.blocks[place][: size if place[0] else None]
    elif tensor.HasField("raw_data"):
        data = tensor.raw_data
    else:
        field = _TYPES[data_type][1]
        # A 16-bit float is stored as an integer with its bits.
        stored = np.uint16 if field == "int32_data" and dtype.kind not in "iub" else dtype
        data = np.array(getattr(tensor, field)).astype(stored).tobytes()
    if len(data) != size:
        raise InvalidArgumentError(f"it holds {len(data)} bytes, but {dtype} of shape {_shape(tensor)} takes {size}.")
    return data


def _place(tensor: Message) -> tuple[str, str]:
    """The location and the offset of a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries.get("location", ""), entries.get("offset", "0")


def _shape(tensor: Message) -> tuple[int, ...]:
    shape = tuple(tensor.dims)
    if min(shape, default=0) < 0 or len(shape) > 32 or math.prod(size or 1 for size in shape) >> 48:
        raise InvalidArgumentError(f"its shape is {shape}.")
    return shape


def _external_data(entries: dict[str, str], model_path: Path | None, size: int) -> bytes:
    location = entries.get("location", "")
    offset = entries.get("offset", "0")
    if model_path is None:
        raise InvalidArgumentError(f"its data is in the file {location!r}, so the model must be loaded by its path.")
    # Protobuf gives bytes for text that is not UTF-8.
    is_text = isinstance(location, str) and isinstance(offset, str)
    # As in ONNX Runtime, a length of 0 is one that is not stated.
    length = entries.get("length", "0")
    if not is_text or not offset.isdecimal() or not length or str(length).lstrip("0") not in ("", str(size)):
        raise InvalidArgumentError(f"its external data is described as {entries}, but it takes {size} bytes.")
    try:
        path = (model_path.parent / location).resolve()
        # In a download cache, the model and its data are both links into one other folder.
        if not any(map(path.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))):
            raise InvalidArgumentError(f"its data is in {location!r}, which is outside the model's folder.")
        if not path.is_file() or path.stat().st_size < int(offset) + size:
            raise InvalidArgumentError(f"its data file {location!r} is missing or truncated.")
        with path.open("rb") as file:
            file.seek(int(offset))
            return file.read(size)
    except InvalidArgumentError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise InvalidArgumentError(f"its data file {location!r} cannot be read: {error}") from None
