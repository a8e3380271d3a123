"""The two sparse tensor types. They hold arrays; the modules that do the work are imported on first use."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tilewright.errors import InvalidArgumentError
from tilewright.sparse.checks import as_indices, as_shape, as_values, check_crows, check_range


class SparseTensor(ABC):
    """What COO and CSR tensors share. Entries may be in any order, and those at one index add up."""

    values: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def _trusted(cls, **fields: Any) -> Self:
        """A tensor of arrays that need no check, because this package made them."""
        tensor = object.__new__(cls)
        vars(tensor).update(fields)
        return tensor

    @abstractmethod
    def _check_lengths(self) -> None:
        """Check, in constant time, all that the kernels do not check for themselves."""

    @abstractmethod
    def _check(self) -> None:
        """Check everything. The arrays may have been changed since the tensor was made."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nnz(self) -> int:
        """The number of stored entries, with repeats and explicit zeros."""
        return len(self.values)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def sparse_dims(self) -> int:
        return self.ndim - (self.values.ndim - 1)

    @property
    def T(self) -> Self:
        from tilewright.sparse.transposition import transpose

        return transpose(self)

    def with_values(self, values: ArrayLike) -> Self:
        """A tensor of other values, which shares this one's index arrays."""
        tensor = self._trusted(**vars(self) | {"values": as_values(values)})
        tensor._check_lengths()
        return tensor

    def to_dense(self) -> np.ndarray:
        from tilewright.sparse.formats import to_dense

        return to_dense(self)

    def to_coo(self, sparse_dims: int | None = None) -> CooTensor:
        """The same entries in the same order. A larger `sparse_dims` makes an entry of each element of a dense axis."""
        from tilewright.sparse.formats import to_coo

        return to_coo(self, sparse_dims)

    def to_csr(self) -> CsrTensor:
        from tilewright.sparse.formats import to_csr

        return to_csr(self)

    def coalesce(self) -> Self:
        """A sorted tensor in which the entries at each index have been added up."""
        from tilewright.sparse.formats import coalesce

        return coalesce(self)

    def to_scipy(self) -> Any:
        return self._export("scipy")

    def to_torch(self) -> Any:
        return self._export("torch")

    def to_paddle(self) -> Any:
        return self._export("paddle")

    def _export(self, library: str) -> Any:
        from tilewright.sparse.foreign import bridge

        # The peers trust their indices.
        self._check()
        return bridge(library).export(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class CooTensor(SparseTensor):
    """Entry i is `values[i]`, at `indices[:, i]`. The axes of `values` after its first are the tensor's dense axes."""

    indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        indices = as_indices(self.indices, "indices", 2)
        vars(self).update(indices=indices, values=as_values(self.values), shape=as_shape(self.shape))
        self._check()

    def _check_lengths(self) -> None:
        sparse_dims, entries = self.indices.shape
        if sparse_dims > self.ndim:
            raise InvalidArgumentError(
                f"indices has shape {self.indices.shape}, which is (sparse dims, entries),"
                f" but the shape {self.shape} has only {self.ndim} axes."
            )
        if self.values.shape != (wanted := (entries, *self.shape[sparse_dims:])):
            raise InvalidArgumentError(
                f"values has shape {self.values.shape}, but indices of shape {self.indices.shape},"
                f" which is (sparse dims, entries), in a tensor of shape {self.shape} need {wanted}."
            )

    def _check(self) -> None:
        self._check_lengths()
        check_range(self.indices, self.shape[: self.sparse_dims])


@dataclass(frozen=True, eq=False, repr=False)
class CsrTensor(SparseTensor):
    """Row r holds the entries from `crows[r]` to `crows[r + 1]`. With batches, `crows` restarts at 0 in each."""

    crows: np.ndarray
    cols: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        crows, cols = as_indices(self.crows, "crows", 1), as_indices(self.cols, "cols", 1)
        dtype = np.promote_types(crows.dtype, cols.dtype)
        vars(self).update(crows=crows.astype(dtype, copy=False), cols=cols.astype(dtype, copy=False))
        vars(self).update(values=as_values(self.values), shape=as_shape(self.shape))
        self._check()

    def _check_lengths(self) -> None:
        if self.ndim not in (2, 3):
            raise InvalidArgumentError(f"shape is {self.shape}, but CSR has 2 or 3 axes. COO has any number.")
        if self.crows.shape != (wanted := math.prod(self.shape[:-2]) * (self.shape[-2] + 1),):
            rule = "rows + 1" if self.ndim == 2 else "batch × (rows + 1)"
            raise InvalidArgumentError(
                f"crows has {self.crows.size} elements, but the shape {self.shape} needs {rule} = {wanted}."
            )
        if self.values.shape != (self.cols.size,):
            raise InvalidArgumentError(f"values has shape {self.values.shape}, but cols has {self.cols.size} entries.")

    def _check(self) -> None:
        self._check_lengths()
        if self.crows.size or self.nnz:
            check_crows(self.crows, self.shape[-2], self.nnz)
        check_range(self.cols[None], self.shape[-1:], self.ndim - 1)


def coo(indices: ArrayLike, values: ArrayLike, shape: Sequence[int]) -> CooTensor:
    """A COO tensor of `indices`, of shape (sparse dims, entries). Arrays are used without a copy where they can be."""
    return CooTensor(indices, values, shape)  # type: ignore[arg-type]


def csr(crows: ArrayLike, cols: ArrayLike, values: ArrayLike, shape: Sequence[int]) -> CsrTensor:
    """A CSR matrix, or a batch of them. Arrays are used without a copy where they can be."""
    return CsrTensor(crows, cols, values, shape)  # type: ignore[arg-type]
