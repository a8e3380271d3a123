"""Converts between COO and CSR, and to dense arrays, and adds up repeated entries."""

import math
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError, OutOfMemoryError
from tilewright.jit import FLOAT32, FLOAT64
from tilewright.kernels.sparse.dense import add_entries, locate_entries
from tilewright.kernels.sparse.entries import Source
from tilewright.sparse import native, rows
from tilewright.sparse.arrays import CooArrays, CsrArrays, SparseArrays
from tilewright.sparse.checks import INT64
from tilewright.sparse.ordering import permute

_FIRST_ROW = np.zeros(1, INT64)


def to_dense(x: SparseArrays) -> np.ndarray:
    x._check_lengths()
    try:
        dense = np.zeros(x.shape, x.dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"A dense {x.dtype} array of shape {x.shape} cannot be made: {error}") from None
    if x.values.ndim == 1 and x.ndim and x.dtype in (FLOAT32, FLOAT64):
        _visit_entries(x, add_entries, (x.dtype,), x.values, dense.reshape(-1))
    elif x.values.size:
        with np.errstate(all="ignore"):
            np.add.at(dense.reshape(-1, *x.values.shape[1:]), flat_positions(x), x.values)
    return dense


def flat_positions(x: SparseArrays) -> np.ndarray:
    """Each entry's row-major position on the sparse axes, whose sizes must multiply to less than 2**63."""
    if isinstance(x, CooArrays) and not len(x.indices):
        return np.zeros(x.nnz, INT64)
    places = native.empty((x.nnz,), INT64)
    _visit_entries(x, locate_entries, (), places)
    return places


def _visit_entries(x: SparseArrays, kernel: native.KernelFunction, options: tuple[Any, ...], *arrays: Any) -> None:
    """Run a kernel in one task. Its arguments are the `Entries` of `x`, and then `arrays`."""
    indices: tuple[Any, ...]
    if isinstance(x, CsrArrays):
        pointers = rows.pointers_of(x)
        source = Source(pointers.dtype, x.ndim, tuple(range(x.ndim - 1)))
        indices = (x.cols.astype(pointers.dtype, copy=False), pointers, _FIRST_ROW, x.shape[-2])
    else:
        assert isinstance(x, CooArrays)
        source = Source(x.indices.dtype, len(x.indices))
        indices = tuple(x.indices)
    try:
        native.call(kernel, (source, *options), x.nnz, x.nnz, x.shape[: source.fields], *indices, *arrays)
    except InvalidArgumentError:
        # The full check names the index.
        x._check()
        raise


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
