"""The forward transpose of a torch tensor, with or without the order that its gradient needs."""

from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.sparse.few import Facts
from tilewright.runtime.threads import resolve_threads
from tilewright.sparse import native, portable
from tilewright.sparse.checks import INT32, INT32_MAX, INT64, inverse_of
from tilewright.sparse.few import NO_ORDER, FewEntries
from tilewright.sparse.ordering import permute, permute_dense_axes, positions
from tilewright.sparse.tensors import CooTensor, CsrTensor, SparseTensor
from tilewright.sparse.torch_parts import patterns
from tilewright.sparse.torch_parts.patterns import Axes, Pattern, as_bits, as_ours, as_tensor, coo_tensor, values_of

_WAS_SORTED = int(Facts.WAS_SORTED)
_HAS_REPEATS = int(Facts.HAS_REPEATS)


class Move(NamedTuple):
    """Carries values from a tensor's order to its transpose's, or with `is_inverse` back."""

    order: torch.Tensor
    """The position in the tensor of each of the transpose's entries."""
    perm: Axes
    is_inverse: bool = False
    threads: int | None = None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        bits = as_bits(values.detach().resolve_conj().resolve_neg())
        perm = inverse_of(self.perm) if self.is_inverse and bits.ndim > 1 else self.perm
        if patterns.has_kernels(bits):
            array = permute_dense_axes(bits.numpy(), perm)
            threads = native.threads_for(len(array), self.threads)
            moved = native.move_rows(array, self.order.numpy(), threads, inverse=self.is_inverse)
            return torch.from_numpy(moved).view(values.dtype)
        sparse_dims = len(perm) - (bits.ndim - 1)
        bits = bits.permute(0, *(axis - sparse_dims + 1 for axis in perm[sparse_dims:]))
        order = self.order.to(bits.device, torch.int64)
        if self.is_inverse:
            order = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=bits.device))
        return bits[order].contiguous().view(values.dtype)

    def adjoint(self) -> "Move":
        return Move(self.order, self.perm, not self.is_inverse, self.threads)


class Sorted(NamedTuple):
    """A transpose, and how it came about."""

    pattern: Pattern
    values: torch.Tensor
    move: Move
    was_coalesced: bool
    """Whether the input was COO, sorted, and had no repeated index."""


def transposed(x: torch.Tensor, perm: Axes, sort: bool, threads: int | None) -> torch.Tensor:
    """The transpose outside autograd."""
    if not patterns.has_kernels(x):
        pattern, values, _, _ = _sorted_on_device(x, perm, sort)
        return pattern.holding(values)
    if sort and (few := _sort_few(x, perm, threads, keeps_order=False)):
        indices, values, shape, facts, _ = few
        return coo_tensor(indices, values, shape, not facts & _HAS_REPEATS)
    result = permute(_as_ours_to_permute(x, as_bits(values_of(x)).numpy(), perm), perm, threads, sort)
    return _pattern_of(result, sort, threads).holding(as_tensor(result.values, x.dtype))


def sorted_with_order(x: torch.Tensor, perm: Axes, sort: bool, threads: int | None) -> Sorted:
    if not patterns.has_kernels(x):
        return _sorted_on_device(x, perm, sort)
    if sort and (few := _sort_few(x, perm, threads, keeps_order=True)):
        indices, values, shape, facts, order = few
        move = Move(torch.from_numpy(order), perm, threads=threads)
        return Sorted(Pattern((indices,), shape, not facts & _HAS_REPEATS), values, move, facts == _WAS_SORTED)
    values = values_of(x)
    ours = _as_ours_to_permute(x, as_bits(values).numpy(), perm)
    sparse_dims = ours.sparse_dims
    numbered = ours._replaced(values=positions(ours.nnz), shape=ours.shape[:sparse_dims])
    result = permute(numbered, perm[:sparse_dims], threads, sort)
    move = Move(torch.from_numpy(result.values), perm, threads=threads)
    pattern = _pattern_of(result, sort, threads)._replace(shape=tuple(x.shape[axis] for axis in perm))
    return Sorted(pattern, move(values), move, _is_coalesced(ours, threads))


def _sort_few(
    x: torch.Tensor, perm: Axes, threads: int | None, keeps_order: bool
) -> tuple[torch.Tensor, torch.Tensor, Axes, int, Any] | None:
    """The indices, values, shape, `Facts` and order of a small and plain COO tensor's transpose, or else None.

    The kernel gets the addresses of torch's own arrays. Views of them in NumPy would double a small call's time.
    """
    if not x.is_sparse:
        return None
    indices = x._indices()
    values = x._values()
    rank, entries = indices.shape
    value_bytes = values.element_size()
    sorter = FewEntries.of(x.shape, perm, INT64)
    is_plain = rank == len(perm) and value_bytes in native.WORDS and not (values.is_conj() or values.is_neg())
    # A fake tensor has no memory.
    if not is_plain or not sorter.suits(entries) or not values.data_ptr():
        return None
    if threads is not None:
        resolve_threads(threads)  # It refuses a bad count, though one thread does the work.
    indices = indices.contiguous()
    values = values.contiguous()
    out_indices = torch.empty_like(indices)
    out_values = torch.empty_like(values)
    order = np.empty(entries, INT32) if keeps_order else NO_ORDER
    source = (indices.data_ptr(), rank * entries), (values.data_ptr(), entries)
    result = (out_indices.data_ptr(), rank * entries), (out_values.data_ptr(), entries)
    try:
        return out_indices, out_values, sorter.shape, sorter.run(value_bytes, entries, source, result, order), order
    except InvalidArgumentError:
        # The general path names the index.
        return None


def _as_ours_to_permute(x: torch.Tensor, values: np.ndarray, perm: Axes) -> SparseTensor:
    if x.is_sparse or perm != (1, 0):
        return as_ours(x, values)
    # The transpose of a matrix checks every index itself.
    crows, cols = (np.ascontiguousarray(array.numpy()) for array in (x.crow_indices(), x.col_indices()))
    if crows.dtype != cols.dtype or cols.dtype not in (INT32, INT64):
        return as_ours(x, values)
    return CsrTensor._trusted(crows=crows, cols=cols, values=np.ascontiguousarray(values), shape=tuple(x.shape))


def _is_coalesced(x: SparseTensor, threads: int | None) -> bool:
    return isinstance(x, CooTensor) and native.is_coalesced(x.indices, native.threads_for(x.nnz, threads))


def _pattern_of(x: SparseTensor, is_sorted: bool, threads: int | None) -> Pattern:
    return Pattern.of_ours(x, is_sorted and _is_coalesced(x, threads))


def _sorted_on_device(x: torch.Tensor, perm: Axes, sort: bool) -> Sorted:
    """The transpose by torch's array operations, on whichever device `x` is."""
    ops = patterns.operations(x.device)
    shape = tuple(x.shape[axis] for axis in perm)
    if x.is_sparse:
        sparse_dims = x.sparse_dim()
        indices = x._indices()[list(perm[:sparse_dims])]
        order = ops.arange(x._nnz())
        if sort and sparse_dims:
            order = portable.row_major_order(ops, list(indices), shape[:sparse_dims])
        indices = indices[:, order]
        is_coalesced = sort and bool((indices[:, 1:] != indices[:, :-1]).any(0).all())
        pattern = Pattern((indices,), shape, is_coalesced)
    else:
        given = x.col_indices()
        crows, cols, order = portable.transpose_csr(ops, x.crow_indices(), given.reshape(-1), x.shape, perm)
        dtype = torch.int64 if max(len(cols), shape[-1]) > INT32_MAX else given.dtype
        pattern = Pattern.of_rows(crows.to(dtype), cols.to(dtype), shape)
    move = Move(order, perm)
    # The tensor's coalesced flag is safe to use here: it is only passed on to the gradient, of the same indices.
    return Sorted(pattern, move(values_of(x)), move, pattern.is_coalesced and x.is_coalesced())
