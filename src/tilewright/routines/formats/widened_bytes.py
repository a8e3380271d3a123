"""Quantised products in int16: the bytes are widened in a task's scratch, less their zero point. The sums are exact."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.jit import INT8, INT16, INT32, UINT8, Builder, Index, Target, View
from tilewright.kernels.products.int16 import widen_rows
from tilewright.kernels.products.tile_format import Conversion
from tilewright.routines.formats.base import Product
from tilewright.routines.formats.winograd_integers import WinogradIntegers
from tilewright.routines.formats.words import Int16Format
from tilewright.routines.packing import PanelLayout
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div


@dataclass(frozen=True)
class WidenedBytes(Int16Format):
    """The format for any depth, for weights that outgrow int8, and for bytes that would often saturate."""

    largest_weight: int = 128
    """The largest magnitude that a weight can have."""

    converts_rows = True

    @classmethod
    def offer(cls, product: Product) -> WidenedBytes | None:
        if product.quantisation is None:
            return None
        return cls(UINT8, largest_weight=128 if product.weights.dtype == INT8 else 255)

    def for_winograd(self) -> WinogradIntegers:
        return WinogradIntegers(INT16, largest_weight=self.largest_weight)

    def arguments(self, planner: Planner, layout: PanelLayout, zero_point: Array | None, rows: int) -> dict[str, Array]:
        assert zero_point is not None
        return {"zero_point": zero_point.view((1,))}

    def declare(self, k: Builder) -> dict[str, Any]:
        return {"zero_point": k.tensor("zero_point", UINT8, 1).load(0)}

    def convert_rows(self, conversion: Conversion, source: View, count: Index, out: View) -> None:
        widen_rows(conversion.k, source, count, conversion.fields["zero_point"], out)

    def conversion_cycles(self, target: Target, depth: int) -> float:
        timings = target.timings
        return timings.widening_row_cycles + ceil_div(depth, target.lanes(INT32)) * timings.widening_vector_cycles
