"""The ops that widen weights of a few bits, with a scale for each block. They run in NumPy, normally once, at load."""

import math

import numpy as np

from tilewright.dtypes import unpack_bits
from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT32, UINT8
from tilewright.ops.attributes import Floats
from tilewright.ops.operator import Operator, Spec
from tilewright.sizes.rounding import ceil_div


class UnpackBits(Operator, kind="UnpackBits"):
    """Gives each number of `bits` bits, along the last axis of an array of uint8, a byte of its own."""

    bits: int
    length: int | None = None
    """The most numbers to keep on that axis."""

    def infer(self, packed: Spec) -> Spec:
        count = packed.shape[-1] * (8 // self.bits)
        return Spec(UINT8, (*packed.shape[:-1], count if self.length is None else min(count, self.length)))

    def evaluate(self, packed: np.ndarray) -> np.ndarray:
        return unpack_bits(packed, self.bits)[..., : self.length]


class DequantizeNBits(Operator, kind="DequantizeNBits"):
    """The weights of a MatMulNBits, as float32 of shape (columns, depth). Blocks run along the depth."""

    depth: int
    columns: int
    block_size: int
    bits: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.depth, self.block_size)

    def infer(self, packed: Spec, scales: Spec, zeros: Spec | None = None, block_of_row: Spec | None = None) -> Spec:
        _check_array(packed, "B", UINT8, self.columns, ceil_div(self.blocks * self.block_size * self.bits, 8))
        _check_array(scales, "scales", FLOAT32, self.columns, self.blocks)
        if zeros is not None and zeros.dtype.kind == "f":
            _check_array(zeros, "zero_points", FLOAT32, self.columns, self.blocks)
        elif zeros is not None:
            _check_array(zeros, "zero_points", UINT8, self.columns, ceil_div(self.blocks * self.bits, 8))
        return Spec(FLOAT32, (self.columns, self.depth))

    def evaluate(
        self,
        packed: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray | None = None,
        block_of_row: np.ndarray | None = None,
    ) -> np.ndarray:
        block_of_row = self._block_of_row(block_of_row)
        weights = unpack_bits(packed.reshape(self.columns, -1), self.bits)[:, : self.depth].astype(FLOAT32)
        if zeros is None:
            weights -= 1 << (self.bits - 1)
        else:
            zeros = zeros.reshape(self.columns, -1)
            weights -= (zeros if zeros.dtype.kind == "f" else unpack_bits(zeros, self.bits))[:, block_of_row]
        weights *= scales.reshape(self.columns, -1)[:, block_of_row]
        return weights

    def _block_of_row(self, given: np.ndarray | None) -> np.ndarray:
        if given is None:
            return np.arange(self.depth) // self.block_size
        indices = given.reshape(-1)[: self.depth]
        if indices.dtype.kind != "i" or indices.size < self.depth or indices.min() < 0 or indices.max() >= self.blocks:
            raise InvalidArgumentError(
                f"g_idx must give each of the {self.depth} rows one of the {self.blocks} blocks."
            )
        return indices


class DequantizeBnb4(Operator, kind="DequantizeBnb4"):
    """The weights of a MatMulBnb4, as float32 of shape (columns, depth). Blocks run through the flattened matrix."""

    depth: int
    columns: int
    block_size: int
    code_book: Floats
    """The value of each of the 16 codes."""

    def infer(self, packed: Spec, scales: Spec) -> Spec:
        count = self.depth * self.columns
        _check_array(packed, "B", UINT8, ceil_div(count, 2), 1)
        _check_array(scales, "absmax", FLOAT32, ceil_div(count, self.block_size))
        return Spec(FLOAT32, (self.columns, self.depth))

    def evaluate(self, packed: np.ndarray, scales: np.ndarray) -> np.ndarray:
        count = self.depth * self.columns
        # Here the high half of a byte comes first.
        codes = unpack_bits(packed.reshape(-1, 1), 4)[:, ::-1].reshape(-1)[:count]
        weights = np.array(self.code_book, FLOAT32)[codes] * scales.repeat(min(self.block_size, count))[:count]
        return weights.reshape(self.columns, self.depth)


def _check_array(x: Spec, name: str, dtype: np.dtype, *shape: int) -> None:
    """Only the number of elements has to match `shape`, because files also give these arrays flat."""
    if x.dtype != dtype or math.prod(x.shape) != math.prod(shape):
        raise InvalidArgumentError(f"{name} is {x.dtype} of shape {x.shape}, but must be {dtype} of shape {shape}.")
