"""Reads a large ONNX file so that its weights are copied once. Through protobuf they would be copied three times.

It walks the wire format only as far as the bytes of the initializers, and leaves all the rest to protobuf.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO

from tilewright.errors import Error
from tilewright.frontends.onnx.files import Message, parse_model
from tilewright.frontends.onnx.storage import EXTERNAL, LEAST_BYTES, Storage

# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH = 7
_INITIALIZER = 5
_RAW_DATA = 9
# Protobuf's wire types, and the sizes of those that have a fixed one.
_VARINT = 0
_WITH_LENGTH = 2
_FIXED_BYTES = {1: 8, 5: 4}
# Python walks a field in the time that protobuf copies 2 kB, so a file of smaller fields is left to protobuf.
_BYTES_PER_FIELD = 2048


class _IrregularError(Exception):
    """The file is damaged or unusual. Protobuf reads it, or names its fault."""


def read_model(file: BinaryIO, storage: Storage) -> Message:
    """The model in a file that can seek. Its large initializers may be in `storage` already, as by `take_weights`."""
    splitter = _Splitter(file)
    try:
        model = parse_model(splitter.model())
        tensors = model.graph.initializer
        if any(tensors[number].data_location == EXTERNAL for number in splitter.weights):
            raise _IrregularError
    except (_IrregularError, Error):
        splitter.weights.clear()
        file.seek(0)
        return parse_model(file.read())
    for number, data in splitter.weights.items():
        storage.hold(tensors[number], number, data)
    return model


class _Splitter:
    """Splits the weights from a file. Each method reads one message, and gives its bytes without the weights."""

    def __init__(self, file: BinaryIO) -> None:
        self.weights: dict[int, bytes] = {}
        """The bytes of each large initializer, by its position in the graph."""
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        self._fields_left = self._size // _BYTES_PER_FIELD
        self._initializers = 0

    def model(self) -> bytes:
        self._file.seek(0)
        parts = []
        for number, head, size in self._fields(self._size):
            parts.append(_field(number, self._graph(size)) if number == _GRAPH else head + self._read(size))
        return b"".join(parts)

    def _graph(self, length: int) -> bytes:
        parts = []
        for number, head, size in self._fields(length):
            parts.append(_field(number, self._tensor(size)) if number == _INITIALIZER else head + self._read(size))
        return b"".join(parts)

    def _tensor(self, length: int) -> bytes:
        position = self._initializers
        parts = []
        self._initializers += 1
        if length < LEAST_BYTES:
            return self._read(length)
        for number, head, size in self._fields(length):
            if number == _RAW_DATA and position in self.weights:
                raise _IrregularError
            if number == _RAW_DATA and size >= LEAST_BYTES:
                self.weights[position] = self._read(size)
            else:
                parts.append(head + self._read(size))
        return b"".join(parts)

    def _fields(self, length: int) -> Iterator[tuple[int | None, bytes, int]]:
        """For each field: its number if it has a length, the bytes read so far, and how many the caller must read."""
        end = self._file.tell() + length
        while self._file.tell() < end:
            self._fields_left -= 1
            key = self._varint()
            number = key >> 3
            wire_type = key & 7
            head = _varint(key)
            if wire_type == _WITH_LENGTH:
                size = self._varint()
                head += _varint(size)
            elif wire_type == _VARINT:
                size = 0
                head = head + _varint(self._varint())
            elif wire_type in _FIXED_BYTES:
                size = _FIXED_BYTES[wire_type]
            else:
                raise _IrregularError
            if self._fields_left < 0 or self._file.tell() + size > end:
                raise _IrregularError
            yield number if wire_type == _WITH_LENGTH else None, head, size

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            (byte,) = self._read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise _IrregularError

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise _IrregularError
        return data


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _WITH_LENGTH) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    """Seven bits to a byte, lowest first. The top bit says that another byte follows."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
