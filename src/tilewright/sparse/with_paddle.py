"""The bridge to Paddle's sparse tensors."""

from typing import Any

import numpy as np
import paddle

from tilewright.dtypes import named_dtype
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.sparse.checks import as_permutation
from tilewright.sparse.ordering import permute
from tilewright.sparse.tensors import CooTensor, CsrTensor, SparseTensor

# Paddle's constructors have kernels for these alone.
_TYPES = ("float16", "float32", "float64", "uint8", "int16", "int32", "int64", "complex64", "complex128")


def convert(x: Any) -> SparseTensor:
    if not (x.is_sparse_coo() or x.is_sparse_csr()):
        raise InvalidArgumentError("The Paddle tensor is dense. sparse.from_dense makes a sparse one of an array.")
    values = x.values().numpy()
    if x.dtype == paddle.bfloat16:
        values = values.view(named_dtype("bfloat16"))
    if x.is_sparse_coo():
        return CooTensor(x.indices().numpy(), values, x.shape)
    # to_sparse_csr leaves crows uninitialised if the matrix is all zeros.
    crows = x.crows().numpy()
    return CsrTensor(crows if values.size else np.zeros_like(crows), x.cols().numpy(), values, x.shape)


def export(x: SparseTensor) -> Any:
    if x.dtype.name not in _TYPES:
        raise UnsupportedError(f"Paddle cannot make a sparse tensor of {x.dtype}. It takes {', '.join(_TYPES)}.")
    place = paddle.CPUPlace()
    shape = list(x.shape)

    def indices(array: np.ndarray) -> Any:
        # Its constructors take int32, but its operators do not.
        return paddle.to_tensor(array.astype(np.int64, copy=False), place=place)

    values = paddle.to_tensor(x.values, place=place)
    try:
        if isinstance(x, CsrTensor):
            return paddle.sparse.sparse_csr_tensor(indices(x.crows), indices(x.cols), values, shape, place=place)
        assert isinstance(x, CooTensor)
        if x.nnz == 0:
            # The public constructor looks for the largest index, and fails if there is none.
            return paddle._C_ops.sparse_sparse_coo_tensor(values, indices(x.indices), shape)
        return paddle.sparse.sparse_coo_tensor(indices(x.indices), values, shape, place=place)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"Paddle cannot hold {x}: {error}") from None


def transpose(x: Any, perm: Any, sort: bool, threads: int | None) -> Any:
    if not x.place.is_cpu_place():
        raise UnsupportedError(f"The Paddle tensor is on {x.place}, but must be on the CPU. Use x.cpu().")
    if not x.stop_gradient and paddle.is_grad_enabled():
        raise UnsupportedError(
            "The Paddle tensor asks for a gradient, but only torch's autograd is supported."
            " Transpose it under paddle.no_grad(), and get the gradient from sparse.transpose_grad."
        )
    ours = convert(x)
    return export(permute(ours, as_permutation(perm, ours.ndim, ours.sparse_dims), threads, sort))
