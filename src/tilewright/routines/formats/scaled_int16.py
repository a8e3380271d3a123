"""`precision="fast"`: floats are scaled and rounded to int16, as `kernels/products/int16.py` describes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tilewright.jit import FLOAT32, INT32, Builder, Index, Target, Value, View
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.kernels.products.int16 import (
    MOST_ROUNDING_ERROR,
    MOST_SCALED_TERMS,
    rounding_error,
    scale_rows,
    scaled_sums,
)
from tilewright.kernels.products.pack_integers import pack_scaled, trailer
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.products.tile_format import Conversion
from tilewright.routines.formats.base import Product, WinogradFormat
from tilewright.routines.formats.words import Int16Format
from tilewright.routines.packing import PanelLayout
from tilewright.routines.weight_facts import is_known, remembered
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div

WORTH_ROUNDING = 1.08
"""Rounding costs digits, so int16 has to be this many times as fast, which is more than the estimates' error."""
# The longest filter of a layer lies in this range, or the layer stays in float32. Filters that `pack_scaled` finds too
# small to keep are then under 1e-8 of the longest.
_LEAST_LENGTH = 1e-12
_MOST_LENGTH = 1e12
# A filter this much shorter than the longest is noise, and says nothing about the input's channels.
_NEGLIGIBLE = 1e-8
# Keeps a balanced row's squared length inside float32, where the input is not itself tiny.
_LEAST_BALANCE = 2.0**-30


@dataclass(frozen=True)
class ScaledInt16(Int16Format, WinogradFormat):
    """Each row of the left operand and each filter has a scale of its own, in each depth block."""

    converts_rows = True
    rounds = True

    @classmethod
    def offer(cls, product: Product) -> ScaledInt16 | None:
        is_allowed = product.settings.precision == "fast" and product.dtype == FLOAT32
        if is_allowed and 0 < product.depth <= MOST_SCALED_TERMS and _can_be_scaled(product.weights):
            return cls(FLOAT32)
        return None

    @property
    def result_type(self) -> np.dtype:
        return FLOAT32

    def objection(self, scheme: Scheme, depth: int) -> str:
        if rounding_error(depth) * scheme.noise_gain() > MOST_ROUNDING_ERROR:
            return f"its rounding error over {depth} channels of int16 would be too large"
        return ""

    def encode(self, planner: Planner, layout: PanelLayout, plain: Array, out: Array) -> None:
        # `_can_be_scaled` has tested the range of known weights, and the kernel tests that of the others.
        arguments = {"balance": balance_table(layout), "insists_on_digits": not is_known(layout.weights)}
        self._call_on_panels(planner, planner.kernel(pack_scaled), plain, out, **arguments)

    def arguments(self, planner: Planner, layout: PanelLayout, zero_point: Array | None, rows: int) -> dict[str, Array]:
        return {"balance": balance_table(layout), "scales": planner.scratch((rows,), FLOAT32)}

    def declare(self, k: Builder) -> dict[str, Any]:
        return {"balance": k.tensor("balance", FLOAT32, 2), "scales": k.scratch("scales", FLOAT32, 1)}

    def convert_rows(self, conversion: Conversion, source: View, count: Index, out: View) -> None:
        balance = conversion.fields["balance"][conversion.group].shifted(conversion.first_term)
        scales = conversion.fields["scales"].shifted(conversion.first_row)
        scale_rows(conversion.k, source, count, balance, out, scales)

    def finish_sums(self, conversion: Conversion, sums: Sums, panel: View, rows: list[Value]) -> list[list[Value]]:
        row_scales = [conversion.fields["scales"].load(row) for row in rows]
        return scaled_sums(sums, row_scales, trailer(sums, panel, FLOAT32))

    def finishing_cycles(self, target: Target) -> float:
        return target.timings.scaled_finishing_cycles

    def conversion_cycles(self, target: Target, depth: int) -> float:
        timings = target.timings
        return timings.scaling_row_cycles + ceil_div(depth, target.lanes(INT32)) * timings.scaling_vector_cycles


def _can_be_scaled(weights: Array) -> bool:
    """Whether floats [group, ..., channel, column] suit int16. Weights that are not known are tested in the run."""

    def find(values: np.ndarray) -> bool:
        return bool(_LEAST_LENGTH <= _filter_lengths(values).max(initial=0) <= _MOST_LENGTH)

    return not is_known(weights) or remembered(weights, "can be scaled", find)


def balance_table(layout: PanelLayout) -> Array:
    """Factors [group, depth] that even out the input channels of the weights, within each depth block.

    A row's channels share one scale, so a channel of small numbers and large weights would lose its digits. Dividing
    each channel's weights by their length, and multiplying its inputs by that, leaves the products as they were, and
    makes the rounding error independent of how the model happens to scale its channels.
    """
    weights = layout.weights
    if not is_known(weights):
        return _ones().restrided((weights.shape[0], layout.depth), (0, 1))
    repeats = math.prod(layout.depth_axes[:-1])

    def find(values: np.ndarray) -> Array:
        if not layout.depth_block:
            return Array.of(np.tile(_balance(values), repeats))
        return Array.of(np.hstack([balance_table(block).numpy() for block in layout.blocks()]))

    return remembered(weights, ("balance", repeats, layout.depth_block), find)


@cache
def _ones() -> Array:
    return Array.of(np.ones(MOST_SCALED_TERMS, np.float32))


def _balance(values: np.ndarray) -> np.ndarray:
    """The factors [group, channel] for values[group, ..., channel, column]."""
    lengths = _filter_lengths(values)
    # Each filter has its own scale, so a long one has no more say than a short one.
    counts = lengths > _NEGLIGIBLE * lengths.max(initial=0)
    importance = np.divide(1.0, lengths**2, out=np.zeros_like(lengths), where=counts)
    taps = list(range(3, values.ndim))
    axes = [0, *taps, 1, 2]
    squares = np.einsum(values, axes, values, axes, importance, [0, 2], [0, 1], dtype=np.float64)
    largest = squares.max(axis=1, keepdims=True, initial=np.finfo(np.float64).tiny)
    return np.maximum(np.sqrt(squares / largest), _LEAST_BALANCE).astype(np.float32)


def _filter_lengths(values: np.ndarray) -> np.ndarray:
    """The Euclidean length of each filter, as [group, column]."""
    axes = list(range(values.ndim))
    return np.sqrt(np.einsum(values, axes, values, axes, [0, axes[-1]], dtype=np.float64))
