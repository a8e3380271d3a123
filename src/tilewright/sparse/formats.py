"""Converts between dense arrays, COO and CSR, and adds up repeated entries."""

import math
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from tilewright.errors import InvalidArgumentError, OutOfMemoryError
from tilewright.sparse import rows
from tilewright.sparse.checks import as_values
from tilewright.sparse.ordering import Tensor, permute
from tilewright.sparse.tensors import CooTensor, CsrTensor, SparseTensor


def from_dense(array: ArrayLike, format: str = "coo") -> Any:
    """The elements of `array` that are not zero, in row-major order, as a `CooTensor` or a `CsrTensor`."""
    if format not in ("coo", "csr"):
        raise InvalidArgumentError(f"format is {format!r}, but must be 'coo' or 'csr'.")
    dense = as_values(array, "array")
    kept = np.asarray(dense != 0)
    x = CooTensor(np.argwhere(kept).T, dense[kept], dense.shape)
    return x if format == "coo" else to_csr(x)


def to_dense(x: SparseTensor) -> np.ndarray:
    entries = coalesce(to_coo(x))
    try:
        dense = np.zeros(x.shape, x.dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"A dense {x.dtype} array of shape {x.shape} cannot be made: {error}") from None
    # The new axis serves a tensor that has no sparse axes.
    dense[None][(np.zeros(entries.nnz, int), *entries.indices)] = entries.values
    return dense


def to_coo(x: SparseTensor, sparse_dims: int | None = None) -> CooTensor:
    if isinstance(x, CsrTensor):
        x = rows.expand(x)
    else:
        x._check()
    assert isinstance(x, CooTensor)
    if sparse_dims is None or sparse_dims == x.sparse_dims:
        return x
    if not isinstance(sparse_dims, int | np.integer) or not x.sparse_dims <= sparse_dims <= x.ndim:
        raise InvalidArgumentError(f"sparse_dims is {sparse_dims!r}, but must be from {x.sparse_dims} to {x.ndim}.")
    block = x.shape[x.sparse_dims : sparse_dims]
    inner = np.indices(block, x.indices.dtype).reshape(len(block), -1)
    indices = np.concatenate([np.repeat(x.indices, math.prod(block), axis=1), np.tile(inner, x.nnz)])
    return CooTensor(indices, x.values.reshape(indices.shape[1], *x.shape[sparse_dims:]), x.shape)


def to_csr(x: SparseTensor) -> CsrTensor:
    if isinstance(x, CsrTensor):
        return x
    if x.ndim not in (2, 3):
        raise InvalidArgumentError(f"The tensor has shape {x.shape}, but CSR has 2 or 3 axes.")
    return rows.compress(permute(to_coo(x, x.ndim), range(x.ndim)))


def coalesce(x: Tensor) -> Tensor:
    entries = permute(to_coo(x), range(x.ndim))
    is_first = np.ones(x.nnz, bool)
    is_first[1:] = (entries.indices[:, 1:] != entries.indices[:, :-1]).any(axis=0)
    if not is_first.all():
        starts = np.flatnonzero(is_first)
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(entries.values, starts, dtype=x.dtype)
        entries = CooTensor(entries.indices[:, starts], sums, x.shape)
    return cast(Tensor, rows.compress(entries) if isinstance(x, CsrTensor) else entries)
