"""The two public sparse tensor types: their arrays, with methods to transpose, convert and export them.

Pickles name this module, so the classes stay here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tilewright.errors import InvalidArgumentError
from tilewright.sparse import formats
from tilewright.sparse.arrays import CooArrays, CsrArrays, SparseArrays
from tilewright.sparse.checks import as_permutation, as_values
from tilewright.sparse.foreign import bridge
from tilewright.sparse.ordering import permute


class SparseTensor(SparseArrays):
    """The methods that COO and CSR tensors share."""

    @property
    def T(self) -> Self:
        return permute(self, as_permutation(None, self.ndim, self.sparse_dims))

    def to_dense(self) -> np.ndarray:
        return formats.to_dense(self)

    def to_coo(self, sparse_dims: int | None = None) -> CooTensor:
        """The same entries in the same order. A larger `sparse_dims` makes an entry of each element of a dense axis."""
        return CooTensor._of(formats.to_coo(self, sparse_dims))

    def to_csr(self) -> CsrTensor:
        return CsrTensor._of(formats.to_csr(self))

    def coalesce(self) -> Self:
        """A sorted tensor in which the entries at each index have been added up."""
        return self._of(formats.coalesce(self))

    def to_scipy(self) -> Any:
        return self._export("scipy")

    def to_torch(self) -> Any:
        return self._export("torch")

    def to_paddle(self) -> Any:
        return self._export("paddle")

    @classmethod
    def _of(cls, arrays: SparseArrays) -> Self:
        """The tensor that holds `arrays`, which are in this class's format."""
        return arrays if isinstance(arrays, cls) else cls._trusted(**vars(arrays))

    def _export(self, library: str) -> Any:
        # The peers trust their indices.
        self._check()
        return bridge(library).export(self)


@dataclass(frozen=True, eq=False, repr=False)
class CooTensor(CooArrays, SparseTensor):
    """Entry i is `values[i]`, at `indices[:, i]`. The axes of `values` after its first are the tensor's dense axes."""


@dataclass(frozen=True, eq=False, repr=False)
class CsrTensor(CsrArrays, SparseTensor):
    """Row r holds the entries from `crows[r]` to `crows[r + 1]`. With batches, `crows` restarts at 0 in each."""


def coo(indices: ArrayLike, values: ArrayLike, shape: Sequence[int]) -> CooTensor:
    """A COO tensor of `indices`, of shape (sparse dims, entries). Arrays are used without a copy where they can be."""
    return CooTensor(indices, values, shape)  # type: ignore[arg-type]


def csr(crows: ArrayLike, cols: ArrayLike, values: ArrayLike, shape: Sequence[int]) -> CsrTensor:
    """A CSR matrix, or a batch of them. Arrays are used without a copy where they can be."""
    return CsrTensor(crows, cols, values, shape)  # type: ignore[arg-type]


def from_dense(array: ArrayLike, format: str = "coo") -> Any:
    """The elements of `array` that are not zero, in row-major order, as a `CooTensor` or a `CsrTensor`."""
    if format not in ("coo", "csr"):
        raise InvalidArgumentError(f"format is {format!r}, but must be 'coo' or 'csr'.")
    dense = as_values(array, "array")
    kept = np.asarray(dense != 0)
    x = CooTensor(np.argwhere(kept).T, dense[kept], dense.shape)
    return x if format == "coo" else x.to_csr()
