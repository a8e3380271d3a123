"""Sparse tensors in COO and CSR form: their transpose and its gradient, conversions and files."""

from tilewright.sparse.files import read, write
from tilewright.sparse.foreign import convert
from tilewright.sparse.formats import from_dense
from tilewright.sparse.tensors import CooTensor, CsrTensor, coo, csr
from tilewright.sparse.transposition import TransposePlan, transpose, transpose_grad

__all__ = [
    "CooTensor",
    "CsrTensor",
    "TransposePlan",
    "convert",
    "coo",
    "csr",
    "from_dense",
    "read",
    "transpose",
    "transpose_grad",
    "write",
]
