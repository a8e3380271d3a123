"""The .npz files of `scipy.sparse.save_npz`, read and written without SciPy."""

import io
import math
import shutil
import tokenize
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.sparse.checks import INT64, as_indices, as_shape, as_values
from tilewright.sparse.files.unpacking import check_unpacked
from tilewright.sparse.tensors import CooTensor, CsrTensor, SparseTensor

_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


class _Members:
    """The arrays of an archive. `numpy.load` would allocate whatever size an array's header claims."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self._archive.namelist()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise InvalidArgumentError(f"the archive has no array {name!r}, so it is not one of SciPy's sparse files.")
        if self._archive.getinfo(f"{name}.npy").compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidArgumentError(f"the array {name!r} is compressed in a way that NumPy never uses.")
        content = io.BytesIO()
        try:
            with self._archive.open(f"{name}.npy") as member:
                shape, fortran_order, dtype = _HEADER_READERS[np.lib.format.read_magic(member)](member)
                shutil.copyfileobj(member, content)
            if content.tell() != math.prod(shape) * dtype.itemsize or dtype.hasobject:
                raise ValueError(f"it has {content.tell()} bytes, but its header says {dtype} of shape {shape}.")
            return np.frombuffer(content.getbuffer(), dtype).reshape(shape, order="F" if fortran_order else "C")
        except (KeyError, RuntimeError, SyntaxError, TypeError, ValueError, tokenize.TokenError) as error:
            raise InvalidArgumentError(f"the array {name!r} is damaged: {error}") from None


def read(file: BinaryIO) -> SparseTensor:
    try:
        with zipfile.ZipFile(file) as archive:
            # zipfile stops at the size that the directory states.
            check_unpacked(sum(member.file_size for member in archive.infolist()), file.seek(0, io.SEEK_END))
            members = _Members(archive)
            name = members["format"].tobytes().replace(b"\0", b"").decode("ascii", "replace")
            if name not in _READERS:
                raise InvalidArgumentError(f"the format is {name[:20]!r}, but must be one of {', '.join(_READERS)}.")
            shape = as_shape(members["shape"].tolist())
            if name == "csr" and len(shape) == 1:
                row = _read_csr(members, (1, *shape))
                return CooTensor(row.cols[None], row.values, shape)
            if name != "coo" and len(shape) != 2:
                raise InvalidArgumentError(f"the shape is {shape}, but {name} has 2 axes.")
            return _READERS[name](members, shape)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"cannot read the archive: {error}") from None


def write(file: BinaryIO, x: SparseTensor) -> None:
    if x.dtype.type.__module__ != "numpy":
        raise UnsupportedError(f"A .npz file cannot hold {x.dtype}. Use x.with_values(x.values.astype('float32')).")
    if x.sparse_dims != x.ndim or (isinstance(x, CsrTensor) and x.ndim == 3):
        raise UnsupportedError("SciPy's .npz holds no dense axes and no batched CSR. Write x.to_coo(x.ndim).")
    arrays: dict[str, Any] = {"shape": np.array(x.shape, INT64), "data": x.values, "_is_array": True}
    if isinstance(x, CsrTensor):
        arrays |= {"format": b"csr", "indptr": x.crows, "indices": x.cols}
    else:
        indices = x.to_coo().indices
        arrays |= {"format": b"coo"} | (dict(zip(("row", "col"), indices)) if x.ndim == 2 else {"coords": indices})
    np.savez(file, **arrays)


def _read_coo(members: _Members, shape: tuple[int, ...]) -> CooTensor:
    indices: Any = members["coords"] if "coords" in members else [members["row"], members["col"]]
    return CooTensor(indices, members["data"], shape)


def _read_csr(members: _Members, shape: tuple[int, ...]) -> CsrTensor:
    return CsrTensor(members["indptr"], members["indices"], members["data"], shape)


def _read_csc(members: _Members, shape: tuple[int, ...]) -> CooTensor:
    # As CSR it would need a pointer for each row, and nothing in the file vouches for that many.
    entries = _read_csr(members, shape[::-1]).to_coo()
    return CooTensor(entries.indices[::-1], entries.values, shape)


def _read_bsr(members: _Members, shape: tuple[int, ...]) -> CooTensor:
    blocks = as_values(members["data"], "data")
    block = blocks.shape[1:]
    if len(block) != 2 or any(side == 0 or size % side for size, side in zip(shape, block)):
        raise InvalidArgumentError(f"data has shape {blocks.shape}, but must hold blocks that tile {shape}.")
    grid = tuple(size // side for size, side in zip(shape, block))
    corners = CsrTensor(members["indptr"], members["indices"], np.zeros(len(blocks), bool), grid).to_coo().indices
    number, *inner = np.unravel_index(np.arange(blocks.size), blocks.shape) if blocks.size else np.zeros((3, 0), int)
    return CooTensor(corners[:, number] * np.array(block)[:, None] + inner, blocks.ravel(), shape)


def _read_dia(members: _Members, shape: tuple[int, ...]) -> CooTensor:
    diagonals = as_values(members["data"], "data")
    offsets = as_indices(members["offsets"], "offsets", 1)
    if diagonals.ndim != 2 or len(diagonals) != len(offsets):
        raise InvalidArgumentError(f"data has shape {diagonals.shape}, but there are {len(offsets)} offsets.")
    number, columns = np.nonzero(diagonals)
    rows = columns - offsets[number]
    inside = (rows >= 0) & (rows < shape[0]) & (columns < shape[1])
    return CooTensor(np.stack([rows, columns])[:, inside], diagonals[number, columns][inside], shape)


_READERS: dict[str, Callable[[_Members, tuple[int, ...]], SparseTensor]] = {
    "coo": _read_coo,
    "csr": _read_csr,
    "csc": _read_csc,
    "bsr": _read_bsr,
    "dia": _read_dia,
}
