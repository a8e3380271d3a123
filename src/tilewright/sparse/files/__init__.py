"""Reads and writes sparse tensors, in the format that a file's name gives."""

import gzip
import io
import os
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.errors import InvalidArgumentError, blame
from tilewright.sparse.files import frostt, matrix_market, npz
from tilewright.sparse.files.unpacking import Gunzipped
from tilewright.sparse.foreign import convert
from tilewright.support.atomic import open_atomically

_FORMATS = {".mtx": matrix_market, ".mm": matrix_market, ".tns": frostt, ".npz": npz}
_GZIP_MAGIC = b"\x1f\x8b"


def read(path: str | os.PathLike[str]) -> Any:
    """The tensor in a .mtx, .tns or .npz file, in the file's order. It is COO, unless a .npz file holds CSR."""
    module = format_of(path)
    with blame(path):
        try:
            with open(path, "rb") as file:
                # Browsers unpack files and keep their names, so the content decides.
                if module is not npz and file.peek(2).startswith(_GZIP_MAGIC):
                    return module.read(io.BufferedReader(Gunzipped(file, os.fstat(file.fileno()).st_size)))
                return module.read(file)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidArgumentError(f"cannot read the file: {getattr(error, 'strerror', None) or error}") from None


def write(path: str | os.PathLike[str], x: Any) -> None:
    """Write a .mtx, .tns or .npz file, which takes the place of `path` only once it is whole. Text may be .gz."""
    module, tensor = format_of(path), convert(x)
    tensor._check()
    with open_atomically(Path(path)) as file, blame(path):
        if Path(path).suffix.lower() == ".gz":
            # With no name and no time in its header, a tensor always gives the same bytes.
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                module.write(packed, tensor)
        else:
            module.write(file, tensor)


def format_of(path: str | os.PathLike[str]) -> ModuleType:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"path is a {type(path).__name__}, but must be a string or a Path.")
    if "\0" in str(Path(path)):
        raise InvalidArgumentError(f"path is {path!r}, but no file's name has a null character.")
    name = Path(path).name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in _FORMATS or name.endswith(".npz.gz"):
        raise InvalidArgumentError(f"{path}: the name must end in .mtx, .mtx.gz, .tns, .tns.gz or .npz.")
    return _FORMATS[suffix]
