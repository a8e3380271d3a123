"""The bridge to CuPy's sparse matrices, whose arrays stay on their GPU."""

import importlib
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.sparse import foreign, portable
from tilewright.sparse.checks import as_permutation
from tilewright.sparse.tensors import SparseTensor


def convert(x: Any) -> SparseTensor:
    return foreign.convert(x.get())


def transpose(x: Any, perm: Any, sort: bool, threads: int | None) -> Any:
    with x.data.device:
        return transpose_matrix(portable.Operations.like_numpy(importlib.import_module("cupy")), x, perm, sort)


def transpose_matrix(ops: portable.Operations, x: Any, perm: Any, sort: bool) -> Any:
    """The transpose of any matrix with SciPy's interface, by operations on its own arrays."""
    axes = as_permutation(perm, 2)
    shape = tuple(x.shape[axis] for axis in axes)
    if x.format == "coo":
        indices = [(x.row, x.col)[axis] for axis in axes]
        order = portable.row_major_order(ops, indices, shape) if sort else ops.arange(len(x.data))
        return type(x)((x.data[order], tuple(index[order] for index in indices)), shape=shape)
    if x.format not in ("csr", "csc"):
        raise UnsupportedError(f"The matrix has the format {x.format}, but must be COO, CSR or CSC. Use x.tocsr().")
    # CSC's arrays are the CSR of its transpose.
    stored_shape = x.shape if x.format == "csr" else x.shape[::-1]
    crows, cols, order = portable.transpose_csr(ops, x.indptr, x.indices[: x.nnz], stored_shape, axes)
    return type(x)((x.data[order], cols.astype(x.indices.dtype), crows[0].astype(x.indptr.dtype)), shape=shape)
