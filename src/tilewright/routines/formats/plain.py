"""The plain format: both operands and the sums have one type."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tilewright.jit import Target, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.products.paired_sums import PairedSums
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.products.tile_format import Conversion
from tilewright.routines.formats.base import WinogradFormat
from tilewright.routines.packing import PanelLayout, plain_panels
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner


@dataclass(frozen=True)
class Plain(WinogradFormat):
    """Floats, or the integers of an integer MatMul that is not quantised."""

    is_plain = True
    packs_by_permutation = True

    def pack(self, planner: Planner, layout: PanelLayout) -> Array:
        return plain_panels(planner, layout)

    def write_panels(self, planner: Planner, layout: PanelLayout, out: Array) -> None:
        layout.fill(planner, out.view(layout.shape))

    def encoding_cycles(self, target: Target, count: int) -> float:
        return 0


@dataclass(frozen=True)
class PairedPlain(Plain):
    """What a kernel is given in place of `Plain`, if the last vector of its one panel is at most half used."""

    def start_sums(self, conversion: Conversion, panel: View, number: Value) -> Sums:
        return PairedSums(conversion.k, self.types, conversion.tile)


@cache
def plain(dtype: np.dtype) -> Plain:
    return Plain(dtype, OperandTypes.plain(dtype))
