"""The bridge to torch's sparse tensors: on the CPU through the kernels, on any other device in place, with autograd."""

import math
from typing import Any

import numpy as np
import torch

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.sparse import native, portable
from tilewright.sparse.checks import INT32_MAX, INT64_MAX, as_permutation
from tilewright.sparse.ordering import permute
from tilewright.sparse.tensors import CooTensor, CsrTensor, SparseTensor

Axes = tuple[int, ...]

# NumPy lacks some of torch's types, so their values travel as integers of the same size.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def convert(x: torch.Tensor) -> SparseTensor:
    _check_layout(x)
    x = x.detach().cpu()
    try:
        return _from_torch(x, _values(x).numpy())
    except TypeError:
        import ml_dtypes

        if not hasattr(ml_dtypes, name := str(x.dtype).removeprefix("torch.")):
            raise UnsupportedError(f"The tensor has dtype {x.dtype}, which NumPy cannot hold.") from None
        return _from_torch(x, _bits(_values(x)).numpy().view(getattr(ml_dtypes, name)))


def export(x: SparseTensor) -> torch.Tensor:
    if not isinstance(dtype := getattr(torch, x.dtype.name, None), torch.dtype):
        raise UnsupportedError(f"torch has no type for {x.dtype}.")
    if math.prod(size or 1 for size in x.shape) > INT64_MAX:
        raise UnsupportedError(f"torch cannot hold the shape {x.shape}, whose product overflows 64 bits.")
    # torch refuses values() and indices() unless its flag says that the tensor is coalesced.
    return _to_torch(
        x, dtype, is_sorted=isinstance(x, CooTensor) and native.ordered_axes(x.indices, 1) == x.sparse_dims
    )


def transpose(x: torch.Tensor, perm: Any, sort: bool, threads: int | None) -> torch.Tensor:
    _check_layout(x)
    return _Transpose.apply(x, as_permutation(perm, x.ndim, x.ndim - x.dense_dim()), sort, threads)


def transpose_on_device(x: torch.Tensor, perm: Axes, sort: bool) -> torch.Tensor:
    """The transpose by torch's array operations, on whichever device `x` is."""
    ops = _operations(x.device)
    shape = tuple(x.shape[axis] for axis in perm)
    values = _values(x)
    if x.layout == torch.sparse_csr:
        given = x.col_indices()
        crows, cols, order = portable.transpose_csr(ops, x.crow_indices(), given.reshape(-1), x.shape, perm)
        dtype = torch.int64 if max(len(cols), shape[-1]) > INT32_MAX else given.dtype
        return _csr(crows.to(dtype), cols.to(dtype), _bits(values)[order].view(x.dtype), shape)
    sparse_dims = x.sparse_dim()
    indices = x._indices()[list(perm[:sparse_dims])]
    order = ops.arange(x._nnz())
    if sort and sparse_dims:
        order = portable.row_major_order(ops, list(indices), shape[:sparse_dims])
    values = _bits(values).permute(0, *(axis - sparse_dims + 1 for axis in perm[sparse_dims:]))
    return _coo(indices[:, order], values[order].contiguous().view(x.dtype), shape, is_sorted=sort)


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, perm: Axes, sort: bool, threads: int | None) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.perm = perm
        if x.device.type != "cpu":
            return transpose_on_device(x, perm, sort)
        ours = _from_torch(x, _bits(_values(x)).numpy())
        return _to_torch(permute(ours, perm, threads, sort), x.dtype, is_sorted=sort)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None, None]:
        """The upstream gradient where `x` has entries. A sparse one may have any pattern."""
        if upstream is None:
            return None, None, None, None
        (x,) = ctx.saved_tensors
        perm = ctx.perm
        sparse_dims = x.ndim - x.dense_dim()
        indices = _indices(x)
        if x.layout == torch.sparse_coo:
            # Each repeat of an index gets that index's whole gradient, so the index must appear only once here.
            indices = _coo(indices, indices.new_zeros(x._nnz()), x.shape[:sparse_dims]).coalesce()._indices()
        values = _values_at(upstream, indices[list(perm[:sparse_dims])])
        values = values.permute(0, *(perm.index(axis) - sparse_dims + 1 for axis in range(sparse_dims, x.ndim)))
        if x.layout == torch.sparse_csr:
            return _csr(x.crow_indices(), x.col_indices(), values, x.shape), None, None, None
        return _coo(indices, values.contiguous(), x.shape, is_sorted=True), None, None, None


def _values_at(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """The elements of a dense or sparse tensor at `indices`, of shape (leading axes, entries)."""
    sparse_dims = len(indices)
    ops = _operations(tensor.device)
    if tensor.layout not in (torch.strided, torch.sparse_coo, torch.sparse_csr):
        tensor = tensor.to_sparse_coo()
    if tensor.layout == torch.strided or tensor.ndim - tensor.dense_dim() != sparse_dims or not sparse_dims:
        return tensor.to_dense()[None][(indices.new_zeros(indices.shape[1]), *indices)]
    stored = _coo(_indices(tensor), _values(tensor), tensor.shape).coalesce()
    keys, wanted = (portable.flat_index(ops, list(each), tensor.shape) for each in (stored._indices(), indices))
    start, stop = (torch.searchsorted(keys, wanted, side=side) for side in ("left", "right"))
    values = stored._values()
    with_zero = torch.cat([values, values.new_zeros((1, *values.shape[1:]))])
    return with_zero[torch.where(start < stop, start, len(keys))]


def _check_layout(x: torch.Tensor) -> None:
    if x.layout == torch.strided:
        raise InvalidArgumentError("The torch tensor is dense. Use x.to_sparse() or x.to_sparse_csr().")
    if x.layout != torch.sparse_coo and (x.layout != torch.sparse_csr or x.dense_dim() or x.ndim > 3):
        raise UnsupportedError(
            f"The tensor has the layout {x.layout} and the shape {tuple(x.shape)}, but must be COO, or CSR with"
            " no dense axes and at most one batch axis. Use x.to_sparse_coo()."
        )


def _operations(device: torch.device) -> portable.Operations:
    return portable.Operations(
        arange=lambda count: torch.arange(count, device=device),
        as_int64=lambda array: array.long(),
        stable_argsort=lambda keys: torch.argsort(keys, stable=True),
        searchsorted=torch.searchsorted,
    )


def _indices(x: torch.Tensor) -> torch.Tensor:
    if x.layout == torch.sparse_coo:
        return x._indices()
    return torch.stack(portable.expand(_operations(x.device), x.crow_indices(), x.col_indices().reshape(-1), x.shape))


def _values(x: torch.Tensor) -> torch.Tensor:
    values = x._values() if x.layout == torch.sparse_coo else x.values().reshape(-1)
    return values.detach().resolve_conj().resolve_neg()


def _bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(_INTEGERS.get(values.element_size(), values.dtype))


def _from_torch(x: torch.Tensor, values: np.ndarray) -> SparseTensor:
    if x.layout == torch.sparse_coo:
        return CooTensor(x._indices().numpy(), values, tuple(x.shape))
    return CsrTensor(x.crow_indices().numpy().ravel(), x.col_indices().numpy().ravel(), values, tuple(x.shape))


def _to_torch(x: SparseTensor, dtype: torch.dtype, is_sorted: bool = False) -> torch.Tensor:
    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.require(array, requirements="W"))

    bits = x.values.view(f"i{x.dtype.itemsize}") if x.dtype.itemsize <= 8 else x.values
    values = tensor(bits).view(dtype)
    if isinstance(x, CsrTensor):
        return _csr(tensor(x.crows), tensor(x.cols), values, x.shape)
    assert isinstance(x, CooTensor)
    return _coo(tensor(x.indices).long(), values, x.shape, is_sorted)


def _coo(indices: torch.Tensor, values: torch.Tensor, shape: Axes, is_sorted: bool = False) -> torch.Tensor:
    """A torch COO tensor, marked as coalesced if it is sorted and has no repeated index."""
    is_coalesced = is_sorted and bool((indices[:, 1:] != indices[:, :-1]).any(0).all())
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=False)


def _csr(crows: torch.Tensor, cols: torch.Tensor, values: torch.Tensor, shape: Axes) -> torch.Tensor:
    *batches, rows, _ = shape
    crows = crows.reshape(*batches, rows + 1)
    counts = crows[..., -1].reshape(-1)
    if bool((counts != counts[:1]).any()):
        raise UnsupportedError(
            f"torch's CSR needs equally many entries in each batch, but these batches have from {int(counts.min())}"
            f" to {int(counts.max())}. Use COO, or sparse.convert(x) for a CsrTensor, whose batches may differ."
        )
    each = (*batches, cols.numel() // max(1, len(counts)))
    return torch.sparse_csr_tensor(crows, cols.reshape(each), values.reshape(each), shape, check_invariants=False)
