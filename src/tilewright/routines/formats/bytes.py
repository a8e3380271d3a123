"""Quantised products of bytes: uint8 × int8, four terms in each int32 lane. The sums are exact."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from tilewright.jit import INT8, INT32, INT64, UINT8, Builder, Target, Value, View, products
from tilewright.jit.products import BYTE_PRODUCTS, LARGEST_SAFE_WEIGHT_PAIR
from tilewright.kernels.products.guarded_sums import STEPS_IN_MASK, TERMS_IN_MASK, GuardedSums
from tilewright.kernels.products.pack_integers import trailer
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.products.tile_format import Conversion
from tilewright.routines.formats.base import Product
from tilewright.routines.formats.words import WordFormat
from tilewright.routines.packing import PanelLayout
from tilewright.routines.weight_facts import is_known, remembered
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import typical

# Around a zero point from here up, two neighbouring bytes often add up to more than 256.
_MIDDLE_ZERO_POINT = 80
# A step of a wide panel has 128 pairs. With more than this share of large ones, an eighth of the steps is widened.
_FEW_LARGE_PAIRS = 1e-3


class Guard(Enum):
    """What keeps the products from saturating, on a CPU where they `may_saturate`."""

    LEFT = "the kernel tests each tile's left operand"
    WEIGHTS = "a table marks the steps of each panel that have large weights"
    NONE = "no pair of weights is large"


@dataclass(frozen=True)
class Bytes(WordFormat):
    """The left operand is multiplied as it lies, and each sum starts from its share of the zero point."""

    guard: Guard = Guard.LEFT
    is_often_widened: bool = False
    """Whether the guard will find large pairs in most steps, as it does around a zero point in the middle."""

    trailer_rows = BYTE_PRODUCTS.terms

    @classmethod
    def offer(cls, product: Product) -> Bytes | None:
        has_wide_weights = product.weights.dtype != INT8 and typical(product.depth) > 0
        if product.quantisation is None or has_wide_weights or product.needs_any_depth:
            return None
        zero_point = product.quantisation.zero_point
        # A zero point that is computed in the run, as in a transformer, usually lies in the middle.
        has_large_inputs = zero_point is None or zero_point >= _MIDDLE_ZERO_POINT
        guard = _best_guard(product, has_large_inputs)
        types = products.byte_products(product.settings.target)
        return cls(UINT8, types, guard, is_often_widened=guard is Guard.LEFT and has_large_inputs)

    def for_kernels(self) -> Bytes:
        return replace(self, is_often_widened=False)

    def arguments(self, planner: Planner, layout: PanelLayout, zero_point: Array | None, rows: int) -> dict[str, Array]:
        assert zero_point is not None
        fields = {"zero_point": zero_point.view((1,))}
        if self.guard is Guard.WEIGHTS:
            fields["large_steps"] = _large_steps(layout.weights, layout.width)
        return fields

    def declare(self, k: Builder) -> dict[str, Any]:
        fields: dict[str, Any] = {"zero_point": k.tensor("zero_point", UINT8, 1).load(0)}
        if self.guard is Guard.WEIGHTS:
            fields["large_steps"] = k.tensor("large_steps", INT64, 2)
        return fields

    def start_sums(self, conversion: Conversion, panel: View, number: Value) -> Sums:
        sums = self._empty_sums(conversion, number)
        zero_point = conversion.fields["zero_point"].astype(INT32) - (0 if self.types.left == UINT8 else 128)
        offsets = [-zero_point * column_sums for column_sums in trailer(sums, panel, INT32)]
        for row in sums.rows:
            for total, offset in zip(row, offsets):
                total.value = offset
        return sums

    def _empty_sums(self, conversion: Conversion, number: Value) -> Sums:
        k = conversion.k
        if not products.may_saturate(k.target) or self.types != BYTE_PRODUCTS:
            return Sums(k, self.types, conversion.tile)
        if self.guard is Guard.NONE:
            return Sums(k, self.types, conversion.tile, products.add_small_byte_products)
        if self.guard is Guard.LEFT:
            return GuardedSums(k, conversion.tile)
        masks = conversion.fields["large_steps"][number].shifted(conversion.first_term // TERMS_IN_MASK)
        return GuardedSums(k, conversion.tile, masks)

    def depth_block_multiple(self, target: Target) -> int:
        return TERMS_IN_MASK if self.guard is Guard.WEIGHTS else super().depth_block_multiple(target)

    def spare_registers(self, target: Target) -> int:
        """Without an instruction that multiplies and adds, a product and a constant each take a register."""
        return 0 if products.has_dot_products(target) else 2

    def multiply_cycles(self, target: Target) -> float:
        timings = target.timings
        if not products.may_saturate(target) or self.guard is Guard.NONE:
            return timings.byte_cycles
        return timings.byte_cycles * (timings.widened_slowdown if self.is_often_widened else timings.guarded_slowdown)

    def finishing_cycles(self, target: Target) -> float:
        tests_left = products.may_saturate(target) and self.guard is Guard.LEFT
        return target.timings.guarded_finishing_cycles if tests_left else super().finishing_cycles(target)


def _best_guard(product: Product, has_large_inputs: bool) -> Guard:
    weights = product.weights
    if weights.dtype != INT8 or not weights.size or not products.may_saturate(product.settings.target):
        return Guard.LEFT
    share = _large_pair_share(weights)
    if share == 0:
        return Guard.NONE
    # The table numbers the steps of one matrix, from the start of a panel.
    is_one_matrix = weights.shape[0] == 1 and product.depth == weights.shape[-2]
    return Guard.WEIGHTS if is_one_matrix and has_large_inputs and share < _FEW_LARGE_PAIRS else Guard.LEFT


def _large_pair_share(weights: Array) -> float:
    """The share of the neighbouring pairs of int8 weights [group, ..., channel, column] that could saturate.

    It is 0 only if no two of the weights could, wherever they lie, and it is 1 for weights that are not known.
    """

    def find(values: np.ndarray) -> float:
        if max(-int(values.min(initial=0)), int(values.max(initial=0))) <= LARGEST_SAFE_WEIGHT_PAIR // 2:
            return 0.0
        pairs = _large_pairs(values.reshape(len(values), -1, values.shape[-1]))
        return max(int(np.count_nonzero(pairs)), 1) / pairs.size

    return remembered(weights, "large pairs", find) if is_known(weights) else 1.0


def _large_steps(weights: Array, width: int) -> Array:
    """The table that `GuardedSums` reads, for known weights of one group: [panel, mask], with a bit for each step."""

    def find(values: np.ndarray) -> Array:
        pairs = _large_pairs(values.reshape(1, -1, values.shape[-1]))[0]
        pairs_in_mask = 2 * STEPS_IN_MASK
        count, columns = pairs.shape
        pairs = np.pad(pairs, ((0, -count % pairs_in_mask), (0, -columns % width)))
        steps = pairs.reshape(-1, 2, pairs.shape[1] // width, width).any(axis=(1, 3))
        return Array.of(np.ascontiguousarray(np.packbits(steps.T, axis=1, bitorder="little")).view(np.int64))

    return remembered(weights, ("large steps", width), find)


def _large_pairs(values: np.ndarray) -> np.ndarray:
    """Which pairs could saturate, as [group, pair, column], of values[group, depth, column]. A lone weight is safe."""
    firsts = values[:, ::2]
    seconds = values[:, 1::2]
    sums = firsts.astype(np.int16)
    sums[:, : seconds.shape[1]] += seconds
    return np.abs(sums, out=sums) > LARGEST_SAFE_WEIGHT_PAIR
