"""Reads a dense or sparse tensor's elements at the entries of a pattern."""

import numpy as np
import torch

from tilewright.sparse import formats, native, portable
from tilewright.sparse.arrays import CooArrays, CsrArrays
from tilewright.sparse.checks import INT64
from tilewright.sparse.ordering import permute, positions
from tilewright.sparse.torch_parts import patterns
from tilewright.sparse.torch_parts.patterns import Axes, Pattern, coo_tensor, values_of


def values_at(tensor: torch.Tensor, pattern: Pattern, threads: int | None) -> torch.Tensor:
    """The elements of `tensor` at the entries of `pattern`. Those not stored are 0.

    Only a CSR pattern may repeat an index. The values at its repeats then add up to the element.
    """
    if tensor.layout not in (torch.strided, torch.sparse_coo, torch.sparse_csr):
        tensor = tensor.to_sparse_coo()
    sparse_dims = pattern.sparse_dims
    if tensor.layout == torch.strided or tensor.ndim - tensor.dense_dim() != sparse_dims or not sparse_dims:
        indices = pattern.indices()
        elements = tensor.detach().to_dense()[None][(indices.new_zeros(indices.shape[1]), *indices)]
        return elements if pattern.is_coo else _zeroed_at_repeats(elements, indices, pattern.shape)
    if not tensor.is_sparse and (tensor.dense_dim() or tensor.ndim > 3):
        tensor = tensor.to_sparse_coo()
    stored = Pattern.of(tensor)
    values = values_of(tensor)
    if len(stored.arrays) == len(pattern.arrays) and all(map(_are_equal, stored.arrays, pattern.arrays)):
        return values
    if patterns.has_kernels(tensor):
        return _merged(stored, values, pattern, native.threads_for(stored.entries, threads))
    return _searched(stored, values, pattern)


def _zeroed_at_repeats(values: torch.Tensor, indices: torch.Tensor, shape: Axes) -> torch.Tensor:
    """Set `values` to 0 at each entry whose index an earlier entry has."""
    keys = portable.flat_index(patterns.operations(indices.device), list(indices), shape)
    if not bool((keys[1:] > keys[:-1]).all()):
        keys, order = keys.sort(stable=True)
        values[order[1:][keys[1:] == keys[:-1]]] = 0
    return values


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
    arrays = [np.ascontiguousarray(array.numpy()) for array in pattern.arrays]
    no_values = np.empty(pattern.entries, bool)
    shape = pattern.shape[: pattern.sparse_dims]
    if pattern.is_coo:
        keys = formats.flat_positions(CooArrays._trusted(indices=arrays[0], values=no_values, shape=shape))
    else:
        crows, cols = (array.ravel() for array in arrays)
        keys = formats.flat_positions(CsrArrays._trusted(crows=crows, cols=cols, values=no_values, shape=shape))
    if native.ordered_axes(keys[None], threads):
        return keys, None
    ordered = permute(CooArrays(keys[None], positions(len(keys)), (int(keys.max()) + 1,)), (0,), threads)
    return ordered.indices[0], ordered.values


def _searched(stored: Pattern, values: torch.Tensor, wanted: Pattern) -> torch.Tensor:
    """`_merged` by torch's array operations, on any device."""
    ops = patterns.operations(values.device)
    summed = coo_tensor(stored.indices(), values, stored.shape).coalesce()
    keys = portable.flat_index(ops, list(summed._indices()), stored.shape)
    indices = wanted.indices()
    wanted_keys = portable.flat_index(ops, list(indices), wanted.shape)
    start, stop = (torch.searchsorted(keys, wanted_keys, side=side) for side in ("left", "right"))
    with_zero = torch.cat([summed._values(), values.new_zeros((1, *values.shape[1:]))])
    elements = with_zero[torch.where(start < stop, start, len(keys))]
    return elements if wanted.is_coo else _zeroed_at_repeats(elements, indices, wanted.shape)
