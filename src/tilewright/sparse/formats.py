"""Converts between COO and CSR, and to dense arrays, and adds up repeated entries."""

import math

import numpy as np

from tilewright.errors import InvalidArgumentError, OutOfMemoryError
from tilewright.sparse import rows
from tilewright.sparse.arrays import CooArrays, CsrArrays, SparseArrays
from tilewright.sparse.ordering import permute


def to_dense(x: SparseArrays) -> np.ndarray:
    entries = to_coo(x)
    try:
        dense = np.zeros(x.shape, x.dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"A dense {x.dtype} array of shape {x.shape} cannot be made: {error}") from None
    if entries.values.size:
        sparse_dims = entries.sparse_dims
        places = np.zeros(x.nnz, np.intp)
        for index, size in zip(entries.indices, x.shape):
            places *= size
            places += index
        with np.errstate(all="ignore"):
            np.add.at(dense.reshape(-1, *x.shape[sparse_dims:]), places, entries.values)
    return dense


def entry_index(x: CooArrays) -> tuple[np.ndarray, ...]:
    """The NumPy index of the entries in `dense[np.newaxis]`. The added axis makes it work with no sparse axes too."""
    return (np.zeros(x.nnz, int), *x.indices)


def to_coo(x: SparseArrays, sparse_dims: int | None = None) -> CooArrays:
    if isinstance(x, CsrArrays):
        x = rows.expand(x)
    else:
        x._check()
    assert isinstance(x, CooArrays)
    if sparse_dims is None or sparse_dims == x.sparse_dims:
        return x
    if not isinstance(sparse_dims, int | np.integer) or not x.sparse_dims <= sparse_dims <= x.ndim:
        raise InvalidArgumentError(f"sparse_dims is {sparse_dims!r}, but must be from {x.sparse_dims} to {x.ndim}.")
    block = x.shape[x.sparse_dims : sparse_dims]
    inner = np.indices(block, x.indices.dtype).reshape(len(block), -1)
    indices = np.concatenate([np.repeat(x.indices, math.prod(block), axis=1), np.tile(inner, x.nnz)])
    return CooArrays(indices, x.values.reshape(indices.shape[1], *x.shape[sparse_dims:]), x.shape)


def to_csr(x: SparseArrays) -> CsrArrays:
    if isinstance(x, CsrArrays):
        return x
    if x.ndim not in (2, 3):
        raise InvalidArgumentError(f"The tensor has shape {x.shape}, but CSR has 2 or 3 axes.")
    return rows.compress(permute(to_coo(x, x.ndim), range(x.ndim)))


def coalesce(x: SparseArrays) -> SparseArrays:
    entries = _summed(to_coo(x))
    return rows.compress(entries) if isinstance(x, CsrArrays) else entries


def _summed(x: CooArrays) -> CooArrays:
    """The entries in row-major order, with those at one index added up."""
    entries = permute(x, range(x.ndim))
    is_first = np.ones(x.nnz, bool)
    is_first[1:] = (entries.indices[:, 1:] != entries.indices[:, :-1]).any(axis=0)
    if not is_first.all():
        starts = np.flatnonzero(is_first)
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(entries.values, starts, dtype=x.dtype)
        entries = CooArrays(entries.indices[:, starts], sums, x.shape)
    return entries
