"""In which types a product is computed, and what each choice costs."""

from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, INT32, Target, products
from tilewright.jit.products import INT16_PRODUCTS, OperandTypes
from tilewright.kernels.products.guarded_sums import Guard
from tilewright.sizes.rounding import ceil_div


class Arithmetic(NamedTuple):
    """The type of the pixels in memory, and the types that the register tile multiplies."""

    dtype: np.dtype
    types: OperandTypes
    guard: Guard = Guard.PIXELS
    is_often_widened: bool = False
    """Whether the guard will find large pairs in most steps, as among the pixels around a zero point in the middle."""

    @classmethod
    def plain(cls, dtype: np.dtype) -> "Arithmetic":
        return cls(dtype, OperandTypes.plain(dtype))

    @property
    def name(self) -> str:
        """As `explain` shows it."""
        return self.types.weights.name

    @property
    def converts_pixels(self) -> bool:
        return self.types == INT16_PRODUCTS

    @property
    def is_scaled(self) -> bool:
        return self.converts_pixels and self.dtype == FLOAT32

    @property
    def sums_type(self) -> np.dtype:
        """The type that an epilogue is given."""
        return FLOAT32 if self.is_scaled else self.types.sums

    def spare_registers(self, target: Target) -> int:
        """What an inner loop needs beside its sums, weights and pixel: one for a product, and one for a constant."""
        if self.types.terms == 1 or products.has_dot_products(target):
            return 0
        return 1 if self.converts_pixels else 2

    def multiply_cycles(self, target: Target) -> float:
        """The time to add one step's products to one vector of sums."""
        timings = target.timings
        if self.types.terms == 1:
            return 1 / timings.multiply_adds
        if self.converts_pixels:
            return timings.int16_cycles
        if products.may_saturate(target) and self.guard is not Guard.NONE:
            return timings.byte_cycles * (
                timings.widened_slowdown if self.is_often_widened else timings.guarded_slowdown
            )
        return timings.byte_cycles

    def conversion_cycles(self, target: Target, depth: int) -> float:
        """The time to turn one row of pixels into operands."""
        timings = target.timings
        vectors = ceil_div(depth, target.lanes(INT32))
        if self.is_scaled:
            return timings.scaling_row_cycles + vectors * timings.scaling_vector_cycles
        if self.converts_pixels:
            return timings.widening_row_cycles + vectors * timings.widening_vector_cycles
        return 0
