"""The bridge to torch's sparse tensors: on the CPU through the kernels, on any other device in place, with autograd."""

import math
from typing import Any

import numpy as np
import torch

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.sparse import native
from tilewright.sparse.checks import INT64_MAX, as_permutation
from tilewright.sparse.tensors import CooTensor, SparseTensor
from tilewright.sparse.torch_parts.gradient import Linear, Transpose
from tilewright.sparse.torch_parts.patterns import Axes, Pattern, as_bits, as_ours, as_tensor, values_of
from tilewright.sparse.torch_parts.sorting import Move, transposed


def convert(x: torch.Tensor) -> SparseTensor:
    _check_layout(x)
    x = x.detach().cpu()
    try:
        return as_ours(x, values_of(x).numpy())
    except TypeError:
        import ml_dtypes

        if not hasattr(ml_dtypes, name := str(x.dtype).removeprefix("torch.")):
            raise UnsupportedError(f"The tensor has dtype {x.dtype}, which NumPy cannot hold.") from None
        return as_ours(x, as_bits(values_of(x)).numpy().view(getattr(ml_dtypes, name)))


def export(x: SparseTensor) -> torch.Tensor:
    if not isinstance(dtype := getattr(torch, x.dtype.name, None), torch.dtype):
        raise UnsupportedError(f"torch has no type for {x.dtype}.")
    if math.prod(size or 1 for size in x.shape) > INT64_MAX:
        raise UnsupportedError(f"torch cannot hold the shape {x.shape}, whose product overflows 64 bits.")
    # torch refuses values() and indices() unless its flag says that the tensor is coalesced.
    is_coalesced = isinstance(x, CooTensor) and native.is_coalesced(x.indices, 1)
    return Pattern.of_ours(x, is_coalesced).holding(as_tensor(x.values, dtype))


def transpose(x: torch.Tensor, perm: Any, sort: bool, threads: int | None) -> torch.Tensor:
    if not x.is_sparse:
        _check_layout(x)
    rank = x.ndim
    axes = as_permutation(perm, rank, rank - x.dense_dim())
    if x.requires_grad and torch.is_grad_enabled():
        return Transpose.apply(x, axes, sort, threads)
    return transposed(x, axes, sort, threads)


def move_values(values: torch.Tensor, order: np.ndarray, perm: Axes, inverse: bool, threads: int | None) -> Any:
    """A `TransposePlan`'s move of values or of their gradient, under autograd."""
    return Linear.apply(Move(torch.from_numpy(order), perm, inverse, threads), values)


def _check_layout(x: torch.Tensor) -> None:
    if x.layout == torch.strided:
        raise InvalidArgumentError("The torch tensor is dense. Use x.to_sparse() or x.to_sparse_csr().")
    if x.layout != torch.sparse_coo and (x.layout != torch.sparse_csr or x.dense_dim() or x.ndim > 3):
        raise UnsupportedError(
            f"The tensor has the layout {x.layout} and the shape {tuple(x.shape)}, but must be COO, or CSR with"
            " no dense axes and at most one batch axis. Use x.to_sparse_coo()."
        )
