"""Sparse tensors in COO and CSR form: their transpose and its gradient, conversions and files."""

from typing import TYPE_CHECKING

from tilewright.support.lazy import lazy_exports

if TYPE_CHECKING:
    from tilewright.sparse.files import read, write
    from tilewright.sparse.foreign import convert
    from tilewright.sparse.tensors import CooTensor, CsrTensor, coo, csr, from_dense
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

_MODULES = {
    "tilewright.sparse.files": ["read", "write"],
    "tilewright.sparse.foreign": ["convert"],
    "tilewright.sparse.tensors": ["CooTensor", "CsrTensor", "coo", "csr", "from_dense"],
    "tilewright.sparse.transposition": ["TransposePlan", "transpose", "transpose_grad"],
}
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
