"""The Matrix Market format: coordinate and array layouts, with every field and symmetry."""

from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.sparse.files.text import Text, words_of, write_note, write_table
from tilewright.sparse.tensors import CooTensor, SparseTensor

# Each field's type, and the columns of its value. SciPy writes "unsigned-integer".
_FIELDS = {
    "real": ("float64", 1),
    "double": ("float64", 1),
    "integer": ("int64", 1),
    "unsigned-integer": ("uint64", 1),
    "complex": ("complex128", 2),
    "pattern": ("float64", 0),
}
_MIRRORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "symmetric": lambda values: values,
    "skew-symmetric": np.negative,
    "hermitian": lambda values: values.conj(),
}
_BANNER = {
    "object": ("matrix",),
    "layout": ("coordinate", "array"),
    "field": tuple(_FIELDS),
    "symmetry": ("general", *_MIRRORS),
}


def read(text: Text) -> CooTensor:
    layout, field, symmetry = _read_banner(text)
    words = next(filter(None, map(words_of, text.header_lines())), [])
    if layout == "coordinate":
        rows, columns, count = text.sizes(words, "the rows, columns and entries", 3)
    else:
        rows, columns = text.sizes(words, "the rows and columns", 2)
        diagonal = -rows if symmetry == "skew-symmetric" else rows
        count = rows * columns if symmetry == "general" else (rows * rows + diagonal) // 2
    if symmetry != "general" and rows != columns:
        raise text.error(f"the matrix is {rows} × {columns}, but a {symmetry} one must be square.")
    name, value_columns = _FIELDS[field]
    dtype = text.noted_type(np.dtype(name))
    if _field_of(dtype) != _field_of(np.dtype(name)):
        raise text.error(f"a comment says dtype={dtype}, but the banner says {field}.")
    if symmetry == "skew-symmetric" and dtype.kind in "bu":
        raise text.error(f"a skew-symmetric matrix has negative values, which {dtype} cannot hold.")

    indices, values = text.table((rows, columns) if layout == "coordinate" else (), dtype, value_columns, count)
    if layout == "array":
        kept = np.flatnonzero(values)
        indices = _array_indices(kept, rows, symmetry)
        values = values[kept]
    if symmetry != "general":
        mirrored = indices[0] != indices[1]
        if symmetry == "skew-symmetric" and dtype.kind == "i" and (lowest := np.iinfo(dtype).min) in values[mirrored]:
            raise InvalidArgumentError(f"the matrix is skew-symmetric, but {dtype} cannot hold the mirror of {lowest}.")
        indices = np.concatenate([indices, indices[::-1, mirrored]], axis=1)
        values = np.concatenate([values, _MIRRORS[symmetry](values[mirrored])])
    return CooTensor(indices, values, (rows, columns))


def write(file: BinaryIO, x: SparseTensor) -> None:
    if x.ndim != 2 or x.sparse_dims != 2:
        raise UnsupportedError(
            f"Matrix Market holds 2 sparse axes, but the tensor has {x.sparse_dims} sparse and"
            f" {x.ndim - x.sparse_dims} dense. A .tns file holds any number, and x.to_coo(x.ndim) makes all sparse."
        )
    file.write(f"%%MatrixMarket matrix coordinate {_field_of(x.dtype)} general\n".encode())
    write_note(file, "%", x.dtype)
    file.write(f"{x.shape[0]} {x.shape[1]} {x.nnz}\n".encode())
    write_table(file, x.to_coo().indices, x.values)


def _field_of(dtype: np.dtype) -> str:
    if dtype == np.uint64:
        return "unsigned-integer"
    return "integer" if dtype.kind in "biu" else "complex" if dtype.kind == "c" else "real"


def _read_banner(text: Text) -> list[str]:
    """The layout, field and symmetry."""
    for line in text.header_lines():
        first, *words = line.strip().lstrip("%").split() or [""]
        if first == "matrixmarket" and (words[:1] == ["matrix"] or line.lstrip().startswith("%%")):
            break
        if words_of(line):
            raise text.error("a banner such as '%%MatrixMarket matrix coordinate real general' must come first.")
    else:
        raise text.error("the file has no '%%MatrixMarket' banner.")
    if len(words) != len(_BANNER):
        raise text.error(f"the banner has {len(words)} words after its first, but needs the {', '.join(_BANNER)}.")
    for word, (meaning, choices) in zip(words, _BANNER.items()):
        if word not in choices:
            raise text.error(f"the {meaning} is {word[:40]!r}, but must be {' or '.join(choices)}.")
    if words[1:3] == ["array", "pattern"]:
        raise text.error("the array layout needs values, so its field cannot be pattern.")
    return words[1:]


def _array_indices(positions: np.ndarray, rows: int, symmetry: str) -> np.ndarray:
    """The indices of places in an array that is stored column by column: whole, or only its lower triangle."""
    if symmetry == "general":
        return np.stack(np.divmod(positions, max(1, rows))[::-1])
    first_rows = np.arange(rows) + (symmetry == "skew-symmetric")
    ends = np.cumsum(rows - first_rows)
    columns = ends.searchsorted(positions, "right")
    return np.stack([rows - (ends[columns] - positions), columns])
