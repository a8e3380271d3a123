"""Reads a dense or sparse tensor's elements at the entries of a pattern."""

import numpy as np
import torch

from tilewright.sparse import native, portable, rows
from tilewright.sparse.arrays import CooArrays, CsrArrays
from tilewright.sparse.checks import INT64
from tilewright.sparse.ordering import permute, positions
from tilewright.sparse.torch_parts import patterns
from tilewright.sparse.torch_parts.patterns import Pattern, coo_tensor, values_of

_NUMPY = portable.Operations.like_numpy(np)


def values_at(tensor: torch.Tensor, pattern: Pattern, threads: int | None) -> torch.Tensor:
    """The elements of `tensor` at the entries of `pattern`, which repeats no index. Those not stored are 0."""
    if tensor.layout not in (torch.strided, torch.sparse_coo, torch.sparse_csr):
        tensor = tensor.to_sparse_coo()
    sparse_dims = pattern.sparse_dims
    if tensor.layout == torch.strided or tensor.ndim - tensor.dense_dim() != sparse_dims or not sparse_dims:
        indices = pattern.indices()
        return tensor.detach().to_dense()[None][(indices.new_zeros(indices.shape[1]), *indices)]
    if not tensor.is_sparse and (tensor.dense_dim() or tensor.ndim > 3):
        tensor = tensor.to_sparse_coo()
    stored = Pattern.of(tensor)
    values = values_of(tensor)
    if len(stored.arrays) == len(pattern.arrays) and all(map(_are_equal, stored.arrays, pattern.arrays)):
        return values
    if patterns.has_kernels(tensor):
        return _merged(stored, values, pattern, native.threads_for(stored.entries, threads))
    return _searched(stored, values, pattern)


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if one.data_ptr() == other.data_ptr() and one.stride() == other.stride():
        return True
    # On a CPU, NumPy compares several times as fast as torch.
    return np.array_equal(one.numpy(), other.numpy()) if one.is_cpu else torch.equal(one, other)


def _merged(stored: Pattern, values: torch.Tensor, wanted: Pattern, threads: int) -> torch.Tensor:
    stored_keys, stored_order = _sorted_keys(stored, threads)
    wanted_keys, wanted_order = _sorted_keys(wanted, threads)
    places = native.merged_places(wanted_keys, stored_keys, threads)
    if wanted_order is not None:
        places = np.append(wanted_order, wanted.entries).astype(INT64)[places]
    if stored_order is not None:
        places = native.move_rows(places, stored_order, threads, inverse=True)
    # Repeats add up, and the last row collects the entries that the pattern lacks.
    sums = values.new_zeros((wanted.entries + 1, *values.shape[1:]))
    return sums.index_add_(0, torch.from_numpy(places), values)[:-1]


def _sorted_keys(pattern: Pattern, threads: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The entries' row-major positions, sorted. The second result is their order, or None if they were sorted."""
    arrays = [array.numpy() for array in pattern.arrays]
    if pattern.is_coo:
        keys = np.ascontiguousarray(portable.flat_index(_NUMPY, list(arrays[0]), pattern.shape))
    else:
        crows, cols = (array.ravel() for array in arrays)
        lengths = np.diff(rows.pointers_of(CsrArrays(crows, cols, cols, pattern.shape)))
        keys = np.repeat(np.arange(len(lengths), dtype=INT64) * pattern.shape[-1], lengths)
        keys += cols
    if native.ordered_axes(keys[None], threads):
        return keys, None
    ordered = permute(CooArrays(keys[None], positions(len(keys)), (int(keys.max()) + 1,)), (0,), threads)
    return ordered.indices[0], ordered.values


def _searched(stored: Pattern, values: torch.Tensor, wanted: Pattern) -> torch.Tensor:
    """`_merged` by torch's array operations, on any device."""
    ops = patterns.operations(values.device)
    summed = coo_tensor(stored.indices(), values, stored.shape).coalesce()
    keys = portable.flat_index(ops, list(summed._indices()), stored.shape)
    wanted_keys = portable.flat_index(ops, list(wanted.indices()), wanted.shape)
    start, stop = (torch.searchsorted(keys, wanted_keys, side=side) for side in ("left", "right"))
    with_zero = torch.cat([summed._values(), values.new_zeros((1, *values.shape[1:]))])
    return with_zero[torch.where(start < stop, start, len(keys))]
