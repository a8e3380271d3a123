"""Takes a torch sparse tensor apart into its pattern and its values, and puts such parts together."""

from typing import NamedTuple

import numpy as np
import torch

from tilewright.errors import UnsupportedError
from tilewright.sparse import portable
from tilewright.sparse.tensors import CooTensor, CsrTensor, SparseTensor

Axes = tuple[int, ...]

# NumPy lacks some of torch's types, so their values travel as integers of the same size.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Pattern(NamedTuple):
    """Where a tensor has entries, and in which order it stores them."""

    arrays: tuple[torch.Tensor, ...]
    """COO's indices, or CSR's `crows` and `cols`, in torch's shapes."""
    shape: Axes
    is_coalesced: bool = False
    """Whether a COO pattern is known to be sorted and to have no repeated index."""

    @classmethod
    def of(cls, x: torch.Tensor, is_coalesced: bool = False) -> "Pattern":
        arrays = (x._indices(),) if x.is_sparse else (x.crow_indices(), x.col_indices())
        return cls(arrays, tuple(x.shape), is_coalesced)

    @classmethod
    def of_ours(cls, x: SparseTensor, is_coalesced: bool = False) -> "Pattern":
        if isinstance(x, CsrTensor):
            return cls.of_rows(_shared(x.crows), _shared(x.cols), x.shape)
        assert isinstance(x, CooTensor)
        return cls((_shared(x.indices).long(),), x.shape, is_coalesced)

    @classmethod
    def of_rows(cls, crows: torch.Tensor, cols: torch.Tensor, shape: Axes) -> "Pattern":
        """A CSR pattern, whose batches lie end to end in `cols`."""
        if len(shape) == 2:
            return cls((crows.view(-1), cols), shape)
        batches, rows, _ = shape
        crows = crows.reshape(batches, rows + 1)
        counts = crows[:, -1]
        if bool((counts != counts[:1]).any()):
            raise UnsupportedError(
                f"torch's CSR needs equally many entries in each batch, but these batches have from {int(counts.min())}"
                f" to {int(counts.max())}. Use COO, or sparse.convert(x) for a CsrTensor, whose batches may differ."
            )
        return cls((crows, cols.reshape(batches, len(cols) // max(1, batches))), shape)

    @property
    def is_coo(self) -> bool:
        return len(self.arrays) == 1

    @property
    def sparse_dims(self) -> int:
        return len(self.arrays[0]) if self.is_coo else len(self.shape)

    @property
    def entries(self) -> int:
        return self.arrays[0].shape[1] if self.is_coo else self.arrays[1].numel()

    def copy(self) -> "Pattern":
        return Pattern(tuple([array.clone() for array in self.arrays]), self.shape, self.is_coalesced)

    def holding(self, values: torch.Tensor) -> torch.Tensor:
        """The tensor with this pattern, whose `values` have one row for each entry."""
        if self.is_coo:
            return coo_tensor(self.arrays[0], values, self.shape, self.is_coalesced)
        crows, cols = self.arrays
        return torch.sparse_csr_tensor(crows, cols, values.view(cols.shape), self.shape, check_invariants=False)

    def indices(self) -> torch.Tensor:
        """Each entry's index on each sparse axis."""
        if self.is_coo:
            return self.arrays[0]
        crows, cols = self.arrays
        return torch.stack(portable.expand(operations(cols.device), crows, cols.reshape(-1), self.shape))


def coo_tensor(indices: torch.Tensor, values: torch.Tensor, shape: Axes, is_coalesced: bool = False) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=False)


def has_kernels(x: torch.Tensor) -> bool:
    """Whether the kernels can reach a tensor's memory. On any other device, torch's array operations do the work."""
    return x.is_cpu


def values_of(x: torch.Tensor) -> torch.Tensor:
    """The values, with one row for each entry, outside autograd."""
    return (x._values() if x.is_sparse else x.values().detach().reshape(-1)).resolve_conj().resolve_neg()


def as_bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(_INTEGERS.get(values.element_size(), values.dtype))


def as_tensor(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """The bits of `values`, in the same memory if that is writable."""
    return _shared(values.view(f"i{values.itemsize}") if values.itemsize <= 8 else values).view(dtype)


def as_ours(x: torch.Tensor, values: np.ndarray) -> SparseTensor:
    """The pattern of a tensor on the CPU, checked, with `values`."""
    if x.is_sparse:
        return CooTensor(x._indices().numpy(), values, tuple(x.shape))
    return CsrTensor(x.crow_indices().numpy().ravel(), x.col_indices().numpy().ravel(), values, tuple(x.shape))


def operations(device: torch.device) -> portable.Operations:
    return portable.Operations(
        arange=lambda count: torch.arange(count, device=device),
        as_int64=lambda array: array.long(),
        stable_argsort=lambda keys: torch.argsort(keys, stable=True),
        searchsorted=torch.searchsorted,
    )


def _shared(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())
