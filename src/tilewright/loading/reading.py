"""Reads a model from a path or from bytes. The content tells ONNX from a `.tw` file."""

import io
from pathlib import Path
from typing import BinaryIO

from tilewright.frontends.onnx.files import open_file
from tilewright.frontends.onnx.storage import Storage
from tilewright.frontends.onnx.streaming import read_model
from tilewright.loading import container, twfile
from tilewright.loading.options import Options
from tilewright.loading.source import Source


def read_source(path_or_bytes: Path | bytes, options: Options, runs_code: bool = True) -> Source:
    """Read a model. Without `runs_code`, even a `.tw` file is only data.

    A path must be as the caller gave it, with no link resolved, since its name decides whether code may run.
    """
    if isinstance(path_or_bytes, bytes):
        return _read(io.BytesIO(path_or_bytes), None, options, runs_code)
    with open_file(path_or_bytes) as file:
        return _read(file, path_or_bytes, options, runs_code)


def _read(file: BinaryIO, path: Path | None, options: Options, runs_code: bool) -> Source:
    if container.is_container(file.read(len(container.MAGIC))):
        return twfile.read(file, path if runs_code else None, options)
    storage = Storage(path)
    return Source.of(read_model(file, storage), storage, options)
