"""FROSTT's .tns format: one entry a line, as its indices and then its value."""

from typing import BinaryIO

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.sparse.checks import INT64_MAX
from tilewright.sparse.files.text import Text, words_of, write_note, write_table
from tilewright.sparse.tensors import CooTensor, SparseTensor


def read(text: Text) -> CooTensor:
    """The format has no header, so unless a note gives the shape, each axis ends at its largest index."""
    first_line = ""
    shape = None
    count = None
    for line in text.header_lines():
        if words_of(line):
            first_line = line
            break
        if shape is None and "shape" in text.notes:
            shape = text.sizes(text.notes["shape"].split("x"), "the shape")
        if count is None and "entries" in text.notes:
            (count,) = text.sizes([text.notes["entries"]], "the entries")
    dtype = text.noted_type(np.dtype(np.float64))
    if dtype.kind == "c":
        raise text.error(f"a comment says dtype={dtype}, but the format has real values.")
    if shape is None and not first_line:
        raise text.error("the file has no entries, so its shape is unknown.")
    if shape is None and len(words_of(first_line)) < 2:
        raise text.error("an entry needs its indices and then its value, between spaces or tabs.")
    indices, values = text.table(shape or [INT64_MAX] * (len(words_of(first_line)) - 1), dtype, 1, count, first_line)
    return CooTensor(indices, values, shape or tuple(int(largest) + 1 for largest in indices.max(axis=1)))


def write(file: BinaryIO, x: SparseTensor) -> None:
    if x.dtype.kind == "c":
        raise UnsupportedError(f"A .tns file holds real values, but the tensor has {x.dtype}. Use .npz.")
    if x.ndim == 0 or x.sparse_dims != x.ndim:
        raise UnsupportedError(
            f"A .tns file holds only sparse axes, and at least one, but the tensor has {x.sparse_dims} sparse and"
            f" {x.ndim - x.sparse_dims} dense. x.to_coo(x.ndim) makes all sparse."
        )
    write_note(file, "#", x.dtype, shape="x".join(map(str, x.shape)), entries=x.nnz)
    write_table(file, x.to_coo().indices, x.values)
