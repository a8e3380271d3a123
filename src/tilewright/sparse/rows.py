"""Converts between CSR's `crows`, pointers that count through all the batches, and an index for each entry."""

import math

import numpy as np

from tilewright.sparse.arrays import CooArrays, CsrArrays
from tilewright.sparse.checks import INT32_MAX, INT64
from tilewright.sparse.native import empty


def index_type(x: CsrArrays) -> np.dtype:
    """A type that holds each entry's position, and its index on every axis."""
    return INT64 if max(x.nnz, *x.shape[:-1]) > INT32_MAX else x.cols.dtype


def pointers_of(x: CsrArrays) -> np.ndarray:
    """Where each row of each batch starts in `cols`, and where the last one ends."""
    crows = x.crows.astype(index_type(x), copy=False)
    if x.ndim == 2:
        return crows
    batches = crows.reshape(x.shape[0], x.shape[1] + 1)
    ends = np.cumsum(batches[:, -1], dtype=crows.dtype)
    return np.concatenate([np.zeros(1, crows.dtype), (batches[:, 1:] + (ends - batches[:, -1])[:, None]).ravel()])


def new_pointers(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return empty((math.prod(shape[:-1]) + 1,), dtype)


def crows_of(pointers: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 2:
        return pointers
    batches, rows, _ = shape
    crows = empty((batches * (rows + 1),), pointers.dtype)
    crows[:] = 0
    if batches and rows:
        ends = crows.reshape(batches, rows + 1)[:, 1:]
        np.subtract(pointers[1:].reshape(batches, rows), pointers[:-1:rows, None], out=ends)
    return crows


def expand(x: CsrArrays) -> CooArrays:
    """The same entries as COO, sharing their values."""
    x._check()
    indices = empty((x.ndim, x.nnz), index_type(x))
    if x.nnz:
        lengths = np.diff(x.crows.reshape(*x.shape[:-2], -1))
        for axis, numbers in enumerate(np.indices(lengths.shape, indices.dtype)):
            indices[axis] = np.repeat(numbers, lengths.ravel())
        indices[-1] = x.cols
    return CooArrays._trusted(indices=indices, values=x.values, shape=x.shape)


def compress(x: CooArrays) -> CsrArrays:
    """The same entries as CSR, sharing their values. They must be sorted by every axis but the last."""
    dtype = INT64 if x.nnz > INT32_MAX else x.indices.dtype
    pointers = new_pointers(x.shape, dtype)
    rows = x.indices[0] if x.ndim == 2 else x.indices[0].astype(INT64) * x.shape[1] + x.indices[1]
    pointers[0] = 0
    np.cumsum(np.bincount(rows, minlength=len(pointers) - 1), out=pointers[1:])
    cols = x.indices[-1].astype(dtype)
    return CsrArrays._trusted(crows=crows_of(pointers, x.shape), cols=cols, values=x.values, shape=x.shape)
