"""Reads an ONNX file into protobuf messages."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.support.forking import imported
from tilewright.support.internals import onnx_messages

Message = Any


def read_file(path: Path) -> bytes:
    with open_file(path) as file:
        return file.read()


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file so that it can seek, even if `path` is a pipe. A fault in reading it becomes a Tilewright error."""
    try:
        with path.open("rb") as file:
            yield file if file.seekable() and path.is_file() else io.BytesIO(file.read())
    except Error:
        raise
    except FileNotFoundError:
        raise InvalidArgumentError("there is no such file.") from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"the file cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def parse_model(data: bytes) -> Message:
    if not data:
        raise InvalidArgumentError("it is empty, so it is not an ONNX model.")
    if data[4:8] == b"ORTM":
        raise UnsupportedError("it is in the ORT format. Use the ONNX file that it was converted from.")
    model = onnx_messages().ModelProto()
    try:
        model.ParseFromString(data)
    except imported("google.protobuf.message").DecodeError:
        raise InvalidArgumentError(_diagnose(data)) from None
    if not model.HasField("graph"):
        raise InvalidArgumentError(_diagnose(data))
    if not model.opset_import:
        # The opsets follow the graph in a file, so a cut just after the graph still parses.
        if model.ir_version >= 3:
            raise InvalidArgumentError("the ONNX model names no opset. It may be truncated.")
        raise UnsupportedError(f"the ONNX model has IR version {model.ir_version}, which is too old. Export it again.")
    return model


_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "compressed by gzip",
    b"\x93NUMPY": "a NumPy array",
    b"<": "HTML or XML",
}


def _diagnose(data: bytes) -> str:
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            return f"it is not an ONNX model, but {kind}."
    # A model starts with field 1, its IR version.
    if data.startswith(b"\x08"):
        return f"it starts like an ONNX model, but is truncated or damaged ({len(data):,} bytes)."
    return "it is not an ONNX model."


def all_parts(message: Message, kind: str) -> Iterator[Message]:
    """The messages whose protobuf class is named `kind`, at any depth: in graphs, functions and attributes."""
    if message.DESCRIPTOR.name == kind:
        yield message
    if message.DESCRIPTOR.name == "TensorProto":
        return  # Listing its fields would copy its data.
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from all_parts(part, kind)
