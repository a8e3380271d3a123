"""Formats that keep a MatMul's weights at 16 bits or fewer, as `kernels/products/narrow_weights.py` lays them out.

They are not among the selector's `FORMATS`. Weights that fit one take it at every size, so that they are packed once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, INT32, Builder, Index, Target, Value, View, halves
from tilewright.jit.halves import HalfType
from tilewright.jit.products import OperandTypes
from tilewright.jit.value import UINT16
from tilewright.kernels.products import narrow_weights as kernels
from tilewright.kernels.products.narrow_weights import HalfPanel, LevelLayout, LevelPanel, NarrowPanel, WidePanel
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.products.tile_format import Conversion
from tilewright.routines.elementwise import copy
from tilewright.routines.formats.base import NumberFormat
from tilewright.routines.packing import PanelLayout, drop_source, pack_panels
from tilewright.routines.tiling import MOST_UNBROKEN_TERMS
from tilewright.routines.weight_facts import is_known, remembered
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

LEAST_NARROW_WEIGHTS = 1 << 15
"""A smaller matrix is not worth another kernel: it is little of any model's bytes."""
# The tiles of so many rows widen the weights for themselves. For more, a trip through the scratch costs less. On a
# Zen 5, 20 rows of float16 weights took 1.04 times the time of float32 in registers, and 1.15 through the scratch.
_MOST_ROWS_FOR_HALVES = 24
_MOST_ROWS_FOR_LEVELS = 12
_LARGEST_FLOAT16 = 65504
# Weights are tested in pieces of this many, which stay in the cache. Most that do not fit fail in the first.
_TESTED_TOGETHER = 1 << 16


@dataclass(frozen=True)
class NarrowFormat(NumberFormat):
    """Widens the weights to float32 without loss, so that the results have the bits of the plain format."""

    widens_once: bool = False
    """Whether each panel is widened into a scratch for all its tiles, and not in each tile's registers."""

    def reader(self, conversion: Conversion, panel: View) -> NarrowPanel:
        raise NotImplementedError

    def arguments(self, planner: Planner, layout: PanelLayout, zero_point: Array | None, rows: int) -> dict[str, Array]:
        if not self.widens_once:
            return {}
        return {"wide": planner.scratch((layout.depth_block or layout.depth, layout.width), FLOAT32)}

    def declare(self, k: Builder) -> dict[str, Any]:
        return {"wide": WidePanel(k.scratch("wide", FLOAT32, 2), k.variable(0))} if self.widens_once else {}

    def start_sums(self, conversion: Conversion, panel: View, number: Value) -> Sums:
        weights = self.reader(conversion, panel)
        if self.widens_once:
            return kernels.WidenedOnceSums(conversion.k, conversion.tile, weights, conversion.fields["wide"])
        return kernels.WideningSums(conversion.k, conversion.tile, weights)


@dataclass(frozen=True)
class HalfWeights(NarrowFormat):
    """Weights that a 16-bit float holds exactly. A file may store them so, or have widened those of a checkpoint."""

    half_type: HalfType = "float16"

    packs_by_permutation = True

    @classmethod
    def holding(cls, target: Target, weights: Array, rows: int) -> HalfWeights | None:
        """The format for a product of so many rows with weights[1, depth, column], if those fit it."""
        if weights.dtype != FLOAT32 or not is_known(weights) or weights.shape[0] != 1:
            return None
        if weights.size < LEAST_NARROW_WEIGHTS or weights.shape[1] > MOST_UNBROKEN_TERMS:
            return None
        half_type = remembered(weights, "half type", _half_type_of)
        if half_type is None or not halves.converts(target, half_type):
            return None
        types = OperandTypes(FLOAT32, UINT16, FLOAT32, terms=1)
        return cls(FLOAT32, types, typical(rows) > _MOST_ROWS_FOR_HALVES, half_type)

    @property
    def name(self) -> str:
        return f"{self.half_type} weights"

    @property
    def stored_type(self) -> str:
        return self.half_type

    def pack(self, planner: Planner, layout: PanelLayout) -> Array:
        panels = super().pack(planner, layout)
        drop_source(layout.weights, panels.view((panels.shape[0], 1, *panels.shape[1:])), self.half_type)
        return panels

    def encode(self, planner: Planner, layout: PanelLayout, plain: Array, out: Array) -> None:
        _, panels, depth, width = plain.shape
        x, out = (array.view((panels, depth * width)) for array in (plain, out))
        each = planner.share(panels, self.encoding_cycles(planner.target, depth * width))
        planner.call(
            planner.kernel(kernels.pack_halves, self.half_type), ceil_div(panels, each), x=x, out=out, each=each
        )

    def reader(self, conversion: Conversion, panel: View) -> NarrowPanel:
        return HalfPanel(panel, self.half_type)


def _half_type_of(values: np.ndarray) -> HalfType | None:
    """The 16-bit type that holds all the values, by tests of their bits. NumPy's conversion is far slower."""
    low_bits = 0
    fits_float16 = True
    flags: Any = ["external_loop", "buffered"]
    for piece in np.nditer(values, flags, buffersize=_TESTED_TOGETHER):
        assert isinstance(piece, np.ndarray)
        low_bits |= int(np.bitwise_or.reduce(piece.view(np.uint32))) & 0xFFFF
        # A float16 has 13 bits fewer in its fraction, and is a multiple of its smallest subnormal.
        steps = piece * 2.0**24
        is_in_range = -_LARGEST_FLOAT16 <= piece.min() and piece.max() <= _LARGEST_FLOAT16
        fits_float16 = fits_float16 and not low_bits & 0x1FFF and is_in_range and np.array_equal(steps, np.rint(steps))
        if low_bits and not fits_float16:
            return None
    return "float16" if fits_float16 else "bfloat16"


class BlockedWeights(NamedTuple):
    """A constant matrix of levels, with a scale and a zero point for each block of each column's depth."""

    levels: Array
    """uint8. Each column's levels lie end to end, padded to whole blocks."""
    scales: Array
    zero_points: Array | None
    """None if they are all `common_zero_point`. Like the scales, they are row-major float32 [column, block]."""
    common_zero_point: float
    depth: int
    columns: int

    def matrix(self) -> Array:
        """A stand-in for the weights [1, depth, column], of which only the shape is read. Its offset counts terms."""
        return Array(self.levels.buffer, FLOAT32, (1, self.depth, self.columns), (0, 1, 0))


@dataclass(frozen=True)
class LevelWeights(NarrowFormat):
    """Weights of 2, 4 or 8 bits, times float32 inputs."""

    layout: LevelLayout = LevelLayout(4, 32, False)
    source: BlockedWeights | None = field(default=None, compare=False, repr=False)
    """What the panels are packed from. A kernel's option has none."""

    @staticmethod
    def of(source: BlockedWeights, bits: int, block_size: int, rows: int, may_round: bool) -> LevelWeights:
        """The format for a product of so many rows."""
        layout = LevelLayout(bits, block_size, source.zero_points is not None)
        if may_round:
            return RoundedLevels(FLOAT32, OperandTypes(INT32, INT32, FLOAT32, terms=1), False, layout, source)
        widens_once = typical(rows) > _MOST_ROWS_FOR_LEVELS
        return LevelWeights(FLOAT32, OperandTypes(FLOAT32, INT32, FLOAT32, terms=1), widens_once, layout, source)

    @property
    def name(self) -> str:
        return f"{self.layout.bits}-bit weights"

    def for_kernels(self) -> LevelWeights:
        return replace(self, source=None)

    @property
    def packing(self) -> tuple[object, ...]:
        source = self._source
        parameters = (source.scales.buffer, source.zero_points and source.zero_points.buffer)
        return "levels", self.layout, *parameters

    def panel_shape(self, depth: int, width: int) -> tuple[int, int]:
        return ceil_div(depth, self.layout.block_size) * self.layout.block_rows, width

    def write_panels(self, planner: Planner, layout: PanelLayout, out: Array) -> None:
        source = self._source
        panels = layout.outer[1]
        first = layout.weights.offset // self.layout.block_size
        count = ceil_div(layout.depth, self.layout.block_size)
        blocks = out.view((1, panels, count, self.layout.block_rows, layout.width))
        start = 0
        for part in filter(None, (source.scales, source.zero_points, source.levels)):
            words = np.ascontiguousarray(part.numpy()).reshape(source.columns, -1).view(INT32)
            rows = words.shape[1] // ceil_div(source.depth, self.layout.block_size)
            plain = planner.empty((1, panels, count * rows, layout.width), INT32)
            pack_panels(planner, Array.of(words[:, first * rows : (first + count) * rows].T[None]), plain)
            copy(planner, plain.view((1, panels, count, rows, layout.width)), blocks.sliced(3, start, start + rows))
            start += rows

    def arguments(self, planner: Planner, layout: PanelLayout, zero_point: Array | None, rows: int) -> dict[str, Any]:
        common = Array.of(np.array([self._source.common_zero_point], FLOAT32))
        lengths = {"depth": layout.depth, "depth_block": layout.depth_block or layout.depth}
        return super().arguments(planner, layout, zero_point, rows) | lengths | {"zero_point": common}

    def declare(self, k: Builder) -> dict[str, Any]:
        fields = super().declare(k) | {name: k.size(name) for name in ("depth", "depth_block")}
        return fields | {"zero_point": k.tensor("zero_point", FLOAT32, 1).load(0)}

    def reader(self, conversion: Conversion, panel: View) -> LevelPanel:
        fields = conversion.fields
        depth = conversion.k.minimum(fields["depth"] - conversion.first_term, fields["depth_block"])
        return LevelPanel(panel, self.layout, depth, fields["zero_point"])

    def depth_block_multiple(self, target: Target) -> int:
        return math.lcm(self.layout.block_size, super().depth_block_multiple(target))

    def weight_bytes(self, count: int) -> int:
        return count // self.layout.block_size * self.layout.block_rows * INT32.itemsize

    @property
    def _source(self) -> BlockedWeights:
        assert self.source is not None
        return self.source


@dataclass(frozen=True)
class RoundedLevels(LevelWeights):
    """The same panels, times inputs that are rounded to int16 with a scale for each block."""

    converts_rows = True
    rounds = True

    @property
    def name(self) -> str:
        return f"int16, {super().name}"

    def convert_rows(self, conversion: Conversion, source: View, count: Index, out: View) -> None:
        kernels.round_blocks(conversion.k, self.layout, source, count, out)

    def start_sums(self, conversion: Conversion, panel: View, number: Value) -> Sums:
        return kernels.RoundedSums(conversion.k, conversion.tile, self.reader(conversion, panel))

    def spare_registers(self, target: Target) -> int:
        """A word of levels, its mask, and a product. The float sums are used once a block, so they may be spilled."""
        return 3

    def multiply_cycles(self, target: Target) -> float:
        return target.timings.int16_cycles / 2
