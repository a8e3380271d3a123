"""Winograd's integer form: transforms with integer coefficients turn bytes into int16, which multiplies exactly."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilewright.jit import FLOAT32, Value, View
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.products.tile_format import Conversion
from tilewright.routines.formats.base import WinogradFormat
from tilewright.routines.formats.words import Int16Format
from tilewright.sizes.rounding import ceil_div

# The farthest that a byte lies from its zero point.
_LARGEST_INPUT = 255
# Shorter parts of a sum would spend their time on being added up.
_LEAST_TERMS = 32


@dataclass(frozen=True)
class WinogradIntegers(Int16Format, WinogradFormat):
    """Each sum is made in parts that int32 holds, and the parts are added up as floats."""

    largest_weight: int = 128
    """The largest magnitude of a weight before its transform."""

    has_integer_scheme = True

    @property
    def result_type(self) -> np.dtype:
        return FLOAT32

    def objection(self, scheme: Scheme, depth: int) -> str:
        is_safe = min(_most_terms(scheme, self.largest_weight)) >= _LEAST_TERMS
        return "" if is_safe else "its transformed levels would outgrow int16"

    def parts(self, scheme: Scheme, depth: int) -> tuple[int, ...]:
        return tuple(ceil_div(depth, terms) for terms in _most_terms(scheme, self.largest_weight))

    def finish_sums(self, conversion: Conversion, sums: Sums, panel: View, rows: list[Value]) -> list[list[Value]]:
        return [[total.value.astype(FLOAT32) for total in row] for row in sums.rows]


@lru_cache(maxsize=64)
def _most_terms(scheme: Scheme, largest_weight: int) -> tuple[int, ...]:
    """How many products int32 holds at each point, whatever the data: an even number, or 0 if int16 is too narrow."""
    operands = [(_LARGEST_INPUT * inputs, largest_weight * weights) for inputs, weights in scheme.growth()]
    return tuple((2**31 - 1) // math.prod(pair) // 2 * 2 if max(pair) < 2**15 else 0 for pair in operands)
