"""The checked arrays of a COO or CSR tensor. Sorting and conversion work on these, below the public tensor types."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tilewright.errors import InvalidArgumentError
from tilewright.sparse.checks import as_indices, as_shape, as_values, check_crows, check_range


class SparseArrays(ABC):
    """What COO and CSR tensors share. Entries may be in any order, and those at one index add up."""

    values: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def _trusted(cls, **fields: Any) -> Self:
        """A tensor of arrays that need no check, because this package made them."""
        tensor = object.__new__(cls)
        vars(tensor).update(fields)
        return tensor

    def _replaced(self, **fields: Any) -> Self:
        """A copy of the tensor with the given fields replaced. They are not checked."""
        return self._trusted(**vars(self) | fields)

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

    def with_values(self, values: ArrayLike) -> Self:
        """A tensor of other values, which shares this one's index arrays."""
        tensor = self._replaced(values=as_values(values))
        tensor._check_lengths()
        return tensor

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class CooArrays(SparseArrays):
    """The arrays of a `CooTensor`."""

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
class CsrArrays(SparseArrays):
    """The arrays of a `CsrTensor`."""

    crows: np.ndarray
    cols: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        crows = as_indices(self.crows, "crows", 1)
        cols = as_indices(self.cols, "cols", 1)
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
