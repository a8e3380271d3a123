"""Permutes the axes of a COO or CSR tensor, and puts its entries in row-major order with the least sorting."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.sparse.entries import Source
from tilewright.sparse import few, matrix, native, radix, rows, schedule
from tilewright.sparse.arrays import CooArrays, CsrArrays, SparseArrays
from tilewright.sparse.checks import INT32, INT32_MAX, INT64, check_crows

Tensor = TypeVar("Tensor", bound=SparseArrays)
_Compressed = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The `crows`, `cols` and `values` of a CSR tensor."""


def permute(x: Tensor, perm: Sequence[int], threads: int | None = None, sort: bool = True) -> Tensor:
    """`x` with its axes permuted, in new memory. The caller must have checked `perm`."""
    x._check_lengths()
    threads = native.threads_for(x.nnz, threads)
    shape = tuple([x.shape[axis] for axis in perm])
    try:
        if isinstance(x, CooArrays):
            values = permute_dense_axes(x.values, perm)
            indices, values = _permute_coo(x.indices, values, x.shape, perm[: len(x.indices)], threads, sort)
            return x._trusted(indices=indices, values=values, shape=shape)
        assert isinstance(x, CsrArrays)
        crows, cols, values = _permute_csr(x, perm, shape, threads)
        return x._trusted(crows=crows, cols=cols, values=values, shape=shape)
    except InvalidArgumentError:
        # A kernel met an index that was changed after the tensor was made. The full check names that index.
        x._check()
        raise


def permute_dense_axes(values: np.ndarray, perm: Sequence[int]) -> np.ndarray:
    if values.ndim == 1:
        return np.ascontiguousarray(values)
    sparse_dims = len(perm) - (values.ndim - 1)
    return np.ascontiguousarray(values.transpose(0, *(axis - sparse_dims + 1 for axis in perm[sparse_dims:])))


def positions(entries: int) -> np.ndarray:
    return np.arange(entries, dtype=INT64 if entries > INT32_MAX else INT32)


def _permute_coo(
    indices: np.ndarray, values: np.ndarray, shape: Sequence[int], perm: Sequence[int], threads: int, sort: bool
) -> tuple[np.ndarray, np.ndarray]:
    sorter = few.FewEntries.of(tuple(shape[: len(perm)]), tuple(perm), indices.dtype)
    if sort and sorter.suits(len(values)):
        payload = _payload(values)
        out = np.empty_like(indices)
        moved = np.empty_like(payload)
        sorter.run(
            payload.itemsize, len(values), (indices.reshape(-1), payload), (out.reshape(-1), moved), few.NO_ORDER
        )
        return out, _values(moved, values, threads)

    sort_fields = schedule.axes_to_sort(perm, native.ordered_axes(indices, threads)) if sort else 0
    if sort_fields == 0 or len(values) < 2:
        return indices[list(perm)], values.copy()
    if len(values) > INT32_MAX:
        indices = indices.astype(INT64, copy=False)
    fields = [indices[axis] for axis in perm]
    sizes = tuple(shape[axis] for axis in perm)
    widths = [schedule.field_width(size, indices.dtype) for size in sizes]
    if len(schedule.key_groups(widths)) == 1:
        return _sort_fields(fields, sizes, values, sort_fields, threads)

    # No key holds all the fields, so stable sorts of the positions take them in groups, from the last to the first.
    order = positions(len(values))
    for group in reversed(schedule.key_groups(widths[:sort_fields])):
        keys = [native.move_rows(fields[field], order, threads) for field in group]
        order = _sort_fields(keys, tuple(sizes[field] for field in group), order, len(group), threads)[1]
        del keys
    out = native.empty(indices.shape, indices.dtype)
    for field, destination in zip(fields, out):
        native.move_rows(field, order, threads, out=destination)
    return out, native.move_rows(values, order, threads)


def _sort_fields(
    fields: Sequence[np.ndarray], sizes: tuple[int, ...], values: np.ndarray, sort_fields: int, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    source = Source(fields[0].dtype, len(fields))
    payload = _payload(values)
    indices = native.empty((len(fields), len(values)), source.dtype)
    moved = native.empty(payload.shape, payload.dtype)
    problem = radix.Problem(source, sizes, dict(enumerate(fields)), None, payload, sort_fields, threads)
    radix.sort(problem, radix.Destination(list(indices), None, moved))
    return indices, _values(moved, values, threads)


def _permute_csr(x: CsrArrays, perm: Sequence[int], shape: tuple[int, ...], threads: int) -> _Compressed:
    dtype = rows.index_type(x)
    last = x.ndim - 1
    if tuple(perm) == (1, 0):
        if schedule.suits_one_pass(x.cols, shape[0], 2, x.cols.nbytes + x.values.nbytes):
            return _transpose_matrix(x, dtype, threads)
        # SciPy's matrices arrive unchecked, and the radix sort reads only the pointers that lead it to an entry.
        check_crows(x.crows, x.shape[0], x.nnz)
    if x.nnz == 0 or sum(schedule.field_width(size, dtype) for size in shape) > schedule.KEY_BITS:
        result = rows.compress(permute(rows.expand(x), perm, threads))
        return result.crows, result.cols, result.values
    pointers = rows.pointers_of(x)
    cols = x.cols.astype(dtype, copy=False)
    # The order of the columns matters only if they stay the last axis.
    ordered_axes = x.ndim if perm[-1] == last and _has_sorted_rows(pointers, cols) else last
    sort_fields = schedule.axes_to_sort(perm, ordered_axes)
    if sort_fields == 0:
        return x.crows.copy(), x.cols.copy(), x.values.copy()
    source = Source(dtype, x.ndim, tuple(perm.index(axis) for axis in range(last)))
    payload = _payload(x.values)
    out_pointers = rows.new_pointers(shape, dtype)
    out_cols, moved = native.empty_together((x.nnz, dtype), (x.nnz, payload.dtype))
    problem = radix.Problem(source, shape, {perm.index(last): cols}, pointers, payload, sort_fields, threads)
    radix.sort(problem, radix.Destination([out_cols], out_pointers, moved))
    return rows.crows_of(out_pointers, shape), out_cols, _values(moved, x.values, threads)


def _transpose_matrix(x: CsrArrays, dtype: np.dtype, threads: int) -> _Compressed:
    source = matrix.Matrix(x.crows.astype(dtype, copy=False), x.cols.astype(dtype, copy=False), _payload(x.values))
    width = x.shape[1]
    entries = len(x.cols)
    out = matrix.Matrix(*native.empty_together((width + 1, dtype), (entries, dtype), (entries, source.values.dtype)))
    matrix.transpose(source, out, threads)
    return out.crows, out.cols, _values(out.values, x.values, threads)


def _has_sorted_rows(pointers: np.ndarray, cols: np.ndarray) -> bool:
    falls = np.zeros(len(cols) + 1, bool)
    np.less(cols[1:], cols[:-1], out=falls[1:-1])
    falls.put(pointers, False, mode="clip")
    return not falls.any()


def _fits_one_word(values: np.ndarray) -> bool:
    return native.row_bytes(values) in native.WORDS


def _payload(values: np.ndarray) -> np.ndarray:
    """What travels with each key: the value itself, or else its position, so that a large one is moved only once."""
    if values.ndim == 1 and values.itemsize in native.WORDS:
        return values.view(native.WORDS[values.itemsize])
    carried = values if _fits_one_word(values) else positions(len(values))
    return carried.reshape(-1).view(native.WORDS[native.row_bytes(carried)])


def _values(moved: np.ndarray, values: np.ndarray, threads: int) -> np.ndarray:
    if _fits_one_word(values):
        return moved.view(values.dtype).reshape(values.shape)
    return native.move_rows(values, moved, threads)
