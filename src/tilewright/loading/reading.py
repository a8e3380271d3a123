"""Reads a model from a path or from bytes. The content tells ONNX from a `.tw` file."""

import io
import os
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.files import open_file
from tilewright.frontends.onnx.storage import Storage
from tilewright.frontends.onnx.streaming import read_model
from tilewright.loading import container, model_cache, twfile
from tilewright.loading.options import Options
from tilewright.loading.source import Source


def read_source(path_or_bytes: Path | bytes, options: Options, runs_code: bool = True, jit: bool = True) -> Source:
    """Read a model. Without `runs_code`, even a `.tw` file is only data, and the cache is not read.

    A path must be as the caller gave it, with no link resolved, since its name decides whether code may run.
    """
    if isinstance(path_or_bytes, bytes):
        return _read(io.BytesIO(path_or_bytes), None, options, runs_code, jit)
    with open_file(path_or_bytes) as file:
        return _read(file, path_or_bytes, options, runs_code, jit)


def _read(file: BinaryIO, path: Path | None, options: Options, runs_code: bool, jit: bool) -> Source:
    if container.is_container(file.read(len(container.MAGIC))):
        return twfile.read(file, path if runs_code else None, options, jit)
    if not jit:
        raise UnsupportedError("jit=False needs a .tw file, which `tilewright compile` and `Model.save` write.")
    if not runs_code or isinstance(file, io.BytesIO):
        return _parsed(file, path, options)
    version = _version(file)
    entry = model_cache.entry_for(file, options)
    source = (model_cache.read(entry, options) if entry else None) or _parsed(file, path, options)
    source.storage.path = path
    # A file that is written to meanwhile may not be what its entry is named after.
    source.cache_entry = entry if _version(file) == version else None
    return source


def _parsed(file: BinaryIO, path: Path | None, options: Options) -> Source:
    storage = Storage(path)
    return Source.of(read_model(file, storage), storage, options)


def _version(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
