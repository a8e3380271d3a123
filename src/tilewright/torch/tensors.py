"""Shows torch's tensors to the kernels, and makes new ones in the layouts that eager mode would give."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import sympy
import torch

from tilewright.frontends.torch.call import TorchSize, evaluated, size_of
from tilewright.runtime.array import channels_last, dense_strides
from tilewright.support.arrays import from_dlpack


def shared_array(x: torch.Tensor) -> np.ndarray:
    """A NumPy view of `x`. DLPack takes neither a tensor that wants gradients, nor a pending negation."""
    return from_dlpack((x.detach() if x.requires_grad else x).resolve_neg())


def is_batched(value: object) -> bool:
    """Whether the value stands for a batch of tensors under `vmap`, and so has no memory to share."""
    return isinstance(value, torch.Tensor) and not torch._C._has_storage(value)


class Layout(NamedTuple):
    shape: tuple[TorchSize, ...]
    strides: tuple[TorchSize, ...]

    @classmethod
    def of(cls, example: torch.Tensor) -> "Layout":
        return cls(tuple(map(size_of, example.shape)), tuple(map(size_of, example.stride())))

    @property
    def is_row_major(self) -> bool:
        return self.strides == dense_strides(self.shape)

    def as_channels_last(self) -> "Layout":
        return Layout(self.shape, dense_strides(self.shape, channels_last(len(self.shape))))

    def bound(self, symbols: Mapping[sympy.Symbol, int]) -> "Layout":
        """The layout with numbers for its sizes. One with gaps or overlaps is made dense: only a partition reads it."""
        shape = evaluated(self.shape, symbols)
        strides = evaluated(self.strides, symbols)
        packed = dense_strides(shape, sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        is_dense = all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, packed))
        return Layout(shape, strides if is_dense else packed)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=torch.float32, device="cpu")
