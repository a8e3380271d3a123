"""The bridge to SciPy's sparse arrays and matrices."""

from typing import Any

import numpy as np
import scipy.sparse

from tilewright.errors import UnsupportedError
from tilewright.sparse.checks import INT32, INT64, as_permutation
from tilewright.sparse.ordering import permute
from tilewright.sparse.tensors import CooTensor, CsrTensor, SparseTensor
from tilewright.support.internals import scipy_compressed_like


def convert(x: Any) -> SparseTensor:
    if x.format == "csc":
        return permute(_compressed(x, is_for_transpose=True), (1, 0))
    if x.format == "csr" and x.ndim == 2:
        return _compressed(x)
    entries = x.tocoo()
    return CooTensor(np.stack(entries.coords), entries.data, entries.shape)


def export(x: SparseTensor) -> Any:
    if x.dtype.kind not in "biufc" or x.dtype.name.startswith(("float16", "float8")):
        raise UnsupportedError(f"SciPy cannot hold {x.dtype}. Use x.with_values(x.values.astype('float32')).")
    if isinstance(x, CsrTensor):
        if x.ndim == 3:
            raise UnsupportedError("SciPy has no batched CSR. Use x.to_coo().to_scipy().")
        return scipy.sparse.csr_array((x.values, x.cols, x.crows), x.shape)
    assert isinstance(x, CooTensor)
    if x.sparse_dims < x.ndim:
        raise UnsupportedError(f"SciPy has no dense axes. Use x.to_coo(sparse_dims={x.ndim}).to_scipy().")
    if not 1 <= x.ndim <= 64:
        raise UnsupportedError(f"The tensor has {x.ndim} axes, but SciPy holds from 1 to 64.")
    return scipy.sparse.coo_array((x.values, tuple(x.indices)), x.shape)


def transpose(x: Any, perm: Any, sort: bool, threads: int | None) -> Any:
    axes = as_permutation(perm, x.ndim)
    if x.format in ("csr", "csc") and x.ndim == 2:
        result = permute(_compressed(x, is_for_transpose=axes == (1, 0)), axes, threads)
        shape = x.shape if axes == (0, 1) else x.shape[::-1]
        return scipy_compressed_like(x, result.values, result.cols, result.crows, shape)
    array = export(permute(convert(x), axes, threads, sort))
    return type(x)(array, blocksize=tuple(x.blocksize[axis] for axis in axes)) if x.format == "bsr" else type(x)(array)


def _compressed(x: Any, is_for_transpose: bool = False) -> CsrTensor:
    """A CSR matrix as a `CsrTensor`, or a CSC matrix as that of its transpose. SciPy's arrays may have spare room."""
    entries = x.indptr.item(-1)
    shape = x.shape if x.format == "csr" else x.shape[::-1]
    crows = x.indptr
    cols = x.indices[:entries]
    values = x.data[:entries]
    is_plain = crows.dtype == cols.dtype and cols.dtype in (INT32, INT64) and values.dtype.kind in "biufc"
    if is_for_transpose and is_plain and all(map(_is_contiguous, (crows, cols, values))):
        # The transpose checks every index itself.
        return CsrTensor._trusted(crows=crows, cols=cols, values=values, shape=shape)
    return CsrTensor(crows, cols, values, shape)


def _is_contiguous(array: np.ndarray) -> bool:
    flags = array.flags
    return array.ndim == 1 and flags.c_contiguous and flags.aligned and array.dtype.isnative
