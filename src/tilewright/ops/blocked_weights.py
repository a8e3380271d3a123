"""Weights of a few bits, with a scale for each block.

`NarrowMatMul` multiplies by them as they are. The other ops widen them, normally once, at load.
"""

import math

import numpy as np

from tilewright.dtypes import unpack_bits
from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT32, UINT8
from tilewright.kernels.elementwise.formula import Formula, FormulaBuilder
from tilewright.kernels.products.narrow_weights import DEPTH_MULTIPLE, LARGEST_BLOCK
from tilewright.ops.attributes import Floats
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply, as_rows
from tilewright.routines.formats.narrow import LEAST_NARROW_WEIGHTS, BlockedWeights, LevelWeights
from tilewright.routines.matmul import multiply
from tilewright.routines.tiling import MOST_UNBROKEN_TERMS
from tilewright.routines.weight_facts import remembered
from tilewright.runtime.array import Array, dense_strides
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

    def lower(self, site: Site, packed: Array) -> Array:
        """Each byte is spread over an integer that has a byte for each of its numbers."""
        count = 8 // self.bits
        wide = np.dtype(f"u{count}")
        builder = FormulaBuilder(3)
        byte, shift, mask = range(builder.arity)
        spread = shifted = builder.apply(Formula.of("cast", 1, wide), [byte])
        for _ in range(count - 1):
            shifted = builder.apply(Formula.of("shift_left", 2), [shifted, shift])
            spread = builder.apply(Formula.of("or", 2), [spread, shifted])
        builder.apply(Formula.of("and", 2), [spread, mask])
        masks = np.full(count, (1 << self.bits) - 1, UINT8).view(wide)
        words = site.planner.empty(packed.shape, wide)
        apply(
            site.planner, builder.formula(), [packed, Array.of(np.array(8 - self.bits, wide)), Array.of(masks)], words
        )
        shape = (*packed.shape[:-1], packed.shape[-1] * count)
        return Array(words.buffer, UINT8, site.specs[0].shape, dense_strides(shape))


class NBitWeights(Operator):
    """An op on the weights of a MatMulNBits: levels [column, depth] that are packed into bytes, in blocks of depth."""

    depth: int
    columns: int
    block_size: int
    bits: int
    allows_rounding: bool = False
    """Whether the model lets the other operand of the product be rounded to integers."""

    @property
    def blocks(self) -> int:
        return ceil_div(self.depth, self.block_size)

    def zero_points(self, given: np.ndarray | None) -> np.ndarray:
        """The zero points as [column, block]. They are given as floats or packed like the levels, or lie midway."""
        if given is None:
            return np.broadcast_to(np.uint8(1 << (self.bits - 1)), (self.columns, self.blocks))
        given = given.reshape(self.columns, -1)
        return given if given.dtype.kind == "f" else unpack_bits(given, self.bits)[:, : self.blocks]


class DequantizeNBits(NBitWeights, kind="DequantizeNBits"):
    """The weights as floats of shape (columns, depth)."""

    def infer(self, packed: Spec, scales: Spec, zeros: Spec | None = None, block_of_row: Spec | None = None) -> Spec:
        _check_array(packed, "B", UINT8, self.columns, ceil_div(self.blocks * self.block_size * self.bits, 8))
        dtype = scales.dtype if scales.dtype.kind == "f" else FLOAT32
        _check_array(scales, "scales", dtype, self.columns, self.blocks)
        if zeros is not None and zeros.dtype.kind == "f":
            _check_array(zeros, "zero_points", dtype, self.columns, self.blocks)
        elif zeros is not None:
            _check_array(zeros, "zero_points", UINT8, self.columns, ceil_div(self.blocks * self.bits, 8))
        return Spec(dtype, (self.columns, self.depth))

    def evaluate(
        self,
        packed: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray | None = None,
        block_of_row: np.ndarray | None = None,
    ) -> np.ndarray:
        block_of_row = self._block_of_row(block_of_row)
        weights = unpack_bits(packed.reshape(self.columns, -1), self.bits)[:, : self.depth].astype(scales.dtype)
        weights -= self.zero_points(zeros)[:, block_of_row]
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


class NarrowMatMul(NBitWeights):
    """x times the transposed result of a DequantizeNBits, whose inputs are constants, plus a bias."""

    takes_epilogue = True

    @staticmethod
    def suits(weights: NBitWeights) -> bool:
        is_even = weights.depth % DEPTH_MULTIPLE == 0 and weights.block_size % DEPTH_MULTIPLE == 0
        is_short = weights.depth <= MOST_UNBROKEN_TERMS and weights.block_size <= LARGEST_BLOCK
        return is_even and is_short and weights.depth * weights.columns >= LEAST_NARROW_WEIGHTS

    def infer(self, x: Spec, levels: Spec, scales: Spec, zeros: Spec | None, bias: Spec | None = None) -> Spec:
        return MatMul().infer(x, Spec(FLOAT32, (self.depth, self.columns)), bias)

    def lower(
        self, site: Site, x: Array, levels: Array, scales: Array, zeros: Array | None, bias: Array | None = None
    ) -> Array:
        planner = site.planner
        out = site.output(gaps=True)
        rows = math.prod(x.shape[:-1])
        source = BlockedWeights(levels, scales, *self._split_zero_points(zeros), self.depth, self.columns)
        may_round = (self.allows_rounding or planner.settings.precision == "fast") and not planner.settings.exact
        number_format = LevelWeights.of(source, self.bits, self.block_size, rows, may_round)
        planner.step.algorithm = "gemm"
        planner.step.precision = number_format.name
        planner.step.flops = 2 * out.size * self.depth
        x = as_rows(planner, x, (1, rows, self.depth))
        multiply(planner, x, source.matrix(), out, site.epilogue.after_adding(bias), number_format)
        return out

    def _split_zero_points(self, zeros: Array | None) -> tuple[Array | None, float]:
        """The zero points as floats if they differ, and else their one value."""

        def split(given: np.ndarray | None) -> tuple[Array | None, float]:
            values = self.zero_points(given)
            if given is None or (values == values[0, 0]).all():
                return None, float(values[0, 0])
            return Array.of(np.ascontiguousarray(values, FLOAT32)), 0.0

        return split(None) if zeros is None else remembered(zeros, ("zero points", self.columns, self.bits), split)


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
