"""Float rows that are quantised as they are multiplied by integer weights, as in a dynamically quantised LSTM."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.jit import FLOAT32, INT8, INT32, UINT8, Builder, Index, Target, Value, View, products
from tilewright.jit.levels import nearest_level
from tilewright.jit.products import INT16_PRODUCTS
from tilewright.kernels.loops import whole_and_ragged
from tilewright.kernels.products.pack_integers import trailer
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.products.tile_format import Conversion
from tilewright.routines.formats.words import WordFormat
from tilewright.routines.packing import PanelLayout
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner

_STEPS = 255
# A row of zeros gets this scale. Its reciprocal is finite.
_LEAST_SCALE = 2.0**-126


@dataclass(frozen=True)
class DynamicLevels(WordFormat):
    """Each row gets the scale and the zero point that DynamicQuantizeLinear would give it alone.

    The results are floats, which the weights' own scales have yet to multiply. No selector offers this format.
    """

    converts_rows = True
    needs_whole_rows = True

    @classmethod
    def for_weights(cls, target: Target, dtype: np.dtype) -> DynamicLevels:
        """Bytes where they cannot saturate, and else int16. The results are the same."""
        has_bytes = dtype == INT8 and products.has_dot_products(target)
        return cls(FLOAT32, products.byte_products(target) if has_bytes else INT16_PRODUCTS)

    @property
    def trailer_rows(self) -> int:  # type: ignore[override]
        return self.types.terms

    @property
    def result_type(self) -> np.dtype:
        return FLOAT32

    def arguments(self, planner: Planner, layout: PanelLayout, zero_point: Array | None, rows: int) -> dict[str, Array]:
        return {"scales": planner.scratch((rows,), FLOAT32), "zero_points": planner.scratch((rows,), INT32)}

    def declare(self, k: Builder) -> dict[str, Any]:
        return {"scales": k.scratch("scales", FLOAT32, 1), "zero_points": k.scratch("zero_points", INT32, 1)}

    def convert_rows(self, conversion: Conversion, source: View, count: Index, out: View) -> None:
        k = conversion.k
        depth = k.index(source.shape[1])
        # ARM multiplies int8, so its levels and zero points are 128 lower.
        offset = 128 if out.dtype == INT8 else 0
        with k.loop(count) as row:
            scale, zero_point = _scale_and_zero_point(k, source[row], depth)
            factor = 1.0 / scale
            for strip_loop in whole_and_ragged(k, depth, k.target.lanes(FLOAT32)):
                with strip_loop as (start, used):
                    levels = nearest_level(k.fma(source.vector(row, start, count=used), factor, zero_point), UINT8)
                    out.store(row, start, value=(levels - offset).astype(out.dtype))
            conversion.fields["scales"].store(conversion.first_row + row, value=scale)
            conversion.fields["zero_points"].store(conversion.first_row + row, value=zero_point.astype(INT32) - offset)

    def finish_sums(self, conversion: Conversion, sums: Sums, panel: View, rows: list[Value]) -> list[list[Value]]:
        column_sums = trailer(sums, panel, INT32)
        results = []
        for row, totals in zip(rows, sums.values()):
            scale = conversion.fields["scales"].load(row)
            zero_point = conversion.fields["zero_points"].load(row)
            centred = [total - column_sum * zero_point for total, column_sum in zip(totals, column_sums)]
            results.append([total.astype(FLOAT32) * scale for total in centred])
        return results

    def spare_registers(self, target: Target) -> int:
        """Without an instruction that multiplies and adds, the product takes a register."""
        return 0 if products.has_dot_products(target) else 1

    def multiply_cycles(self, target: Target) -> float:
        return target.timings.int16_cycles if self.types == INT16_PRODUCTS else target.timings.byte_cycles


def _scale_and_zero_point(k: Builder, line: View, depth: Value) -> tuple[Value, Value]:
    """The parameters, as floats, whose levels span 0 and the line's elements. NaN and infinity give a scale of NaN."""
    least, greatest, zero_if_finite = (k.variable(k.zeros(FLOAT32)) for _ in range(3))
    for strip_loop in whole_and_ragged(k, depth, k.target.lanes(FLOAT32)):
        with strip_loop as (start, used):
            values = line.vector(start, count=used)
            least.value = k.minimum(least.value, values)
            greatest.value = k.maximum(greatest.value, values)
            zero_if_finite.value = k.fma(values, 0.0, zero_if_finite.value)
    below = k.largest_lane(-least.value)
    scale = k.maximum(k.fma(k.largest_lane(greatest.value), 1 / _STEPS, below * (1 / _STEPS)), _LEAST_SCALE)
    zero_point = nearest_level(below / scale, UINT8).astype(FLOAT32)
    return scale + k.sum_of_lanes(zero_if_finite.value), zero_point
