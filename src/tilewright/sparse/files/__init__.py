"""Reads and writes sparse tensors, in the format that a file's name gives."""

import os
import zlib
from contextlib import closing, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.errors import InvalidArgumentError, blame
from tilewright.sparse.files import frostt, matrix_market, npz
from tilewright.sparse.files.text import Text
from tilewright.sparse.files.unpacking import COMPRESSIONS, unpacked
from tilewright.sparse.foreign import convert
from tilewright.support.atomic import open_atomically

_FORMATS = {".mtx": matrix_market, ".mm": matrix_market, ".tns": frostt, ".npz": npz}


def read(path: str | os.PathLike[str]) -> Any:
    """The tensor in a .mtx, .tns or .npz file, in the file's order. It is COO, unless a .npz file holds CSR."""
    module = format_of(path)
    with blame(path):
        try:
            with open(path, "rb") as file:
                if module is npz:
                    return npz.read(file)
                with closing(Text(unpacked(file))) as text:
                    return module.read(text)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidArgumentError(f"cannot read the file: {getattr(error, 'strerror', None) or error}") from None


def write(path: str | os.PathLike[str], x: Any) -> None:
    """Write a .mtx, .tns or .npz file, which takes the place of `path` only once it is whole.

    Text may be .gz or .bz2.
    """
    module = format_of(path)
    tensor = convert(x)
    tensor._check()
    compression = COMPRESSIONS.get(Path(path).suffix.lower())
    with open_atomically(Path(path)) as file, blame(path):
        with compression.open(file, "wb") if compression else nullcontext(file) as stream:
            module.write(stream, tensor)


def format_of(path: str | os.PathLike[str]) -> ModuleType:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"path is a {type(path).__name__}, but must be a string or a Path.")
    if "\0" in str(Path(path)):
        raise InvalidArgumentError(f"path is {path!r}, but no file's name has a null character.")
    name = Path(Path(path).name.lower())
    is_compressed = name.suffix in COMPRESSIONS
    module = _FORMATS.get(Path(name.stem).suffix if is_compressed else name.suffix)
    if module is None or (module is npz and is_compressed):
        raise InvalidArgumentError(f"{path}: the name must end in .mtx, .tns or .npz. Text may add .gz or .bz2.")
    return module
