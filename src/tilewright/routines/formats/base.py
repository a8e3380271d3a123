"""What every number format offers to the selector and the planner. `TileFormat` has what it offers to kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tilewright.jit import RegisterTile, Target
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.kernels.products.tile_format import TileFormat
from tilewright.routines.packing import PanelLayout
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner, Settings
from tilewright.sizes.rounding import round_up


class InputQuantisation(NamedTuple):
    """What is known about a quantised product, whose left operand is uint8 with a zero point."""

    zero_point: int | None
    """None if it is computed in the run."""
    needs_exact_sums: bool


class Product(NamedTuple):
    """A convolution or a MatMul, as a format sees it when it is asked for an offer. The sizes may be open."""

    dtype: np.dtype
    """The element type of the left operand."""
    weights: Array
    """[group, *taps, channel, column]. Quantised weights are int8, or int16 if their zero point made them too wide."""
    depth: int
    """The terms in one sum: taps times channels."""
    quantisation: InputQuantisation | None
    settings: Settings
    needs_any_depth: bool = False
    """Whether one plan has to serve every depth, so that the depth need not be a multiple of anything."""


@dataclass(frozen=True)
class NumberFormat(TileFormat):
    """One way to compute products: its packing, its conversion of operands, its sums, its finishing and its rates.

    A format is a kernel's option, so its fields are plain values. The defaults suit one float product in each step.
    """

    is_plain: ClassVar[bool] = False
    """Whether this is `Plain`, the only format that the algorithms with loops of their own take."""
    packs_by_permutation: ClassVar[bool] = False
    """Whether packing only moves the weights, so that the packed ones can replace their source."""
    rounds: ClassVar[bool] = False
    """Whether the format loses digits. `exact` then rules it out, and it must be clearly faster to be chosen."""
    needs_whole_rows: ClassVar[bool] = False
    """Whether a sum must not be cut into depth blocks, because converting a row in parts would change its meaning."""

    @classmethod
    def offer(cls, product: Product) -> NumberFormat | None:
        """This format for a product, or None if it does not suit."""
        return None

    @property
    def name(self) -> str:
        """The name that `explain` shows."""
        return self.types.weights.name

    @property
    def has_float_sums(self) -> bool:
        return self.types.sums.kind == "f"

    def for_kernels(self) -> NumberFormat:
        """The format with its default in each field that shapes no code, so that kernels are shared."""
        return self

    def for_winograd(self) -> WinogradFormat | None:
        """The format in which Winograd multiplies its transformed points, or None if it has none."""
        return None

    def fills_steps(self, run: int) -> bool:
        """Whether a run of so many terms is a whole number of the inner loop's steps."""
        return run % self.types.terms == 0

    def reads_in_place(self, run: int) -> bool:
        """Whether the tile can read the left operand where it lies, in runs of so many neighbouring terms."""
        return not self.converts_rows and self.fills_steps(run)

    # Packing, and the kernel's arguments

    def pack(self, planner: Planner, layout: PanelLayout) -> Array:
        """The weights as [*layout.outer, row, column]. Constant weights are packed once."""
        shape = (*layout.outer, *self.panel_shape(layout.depth, layout.width))

        def fill(planner: Planner, out: Array) -> None:
            self.write_panels(planner, layout, out)

        return planner.prepare(layout.weights, (layout.form, self.packing), shape, fill, self.types.weights)

    @property
    def packing(self) -> tuple[object, ...]:
        """What tells this format's packed weights from another's. Add any field that `encode` depends on."""
        return type(self).__name__, self.types

    @property
    def stored_type(self) -> str:
        """For a format that `packs_by_permutation`: the type whose bits the panels hold, if it is not their own."""
        return ""

    def panel_shape(self, depth: int, width: int) -> tuple[int, int]:
        """The rows and columns of one packed panel, whose elements are `types.weights`."""
        return round_up(depth, self.types.terms) + self.trailer_rows, width

    def write_panels(self, planner: Planner, layout: PanelLayout, out: Array) -> None:
        """Add the calls that fill out[*layout.outer, row, column]."""
        plain = planner.empty(layout.shape, layout.dtype)
        layout.fill(planner, plain)
        panels = (layout.outer[0], math.prod(layout.outer[1:]))
        plain = plain.view((*panels, layout.depth, layout.width))
        self.encode(planner, layout, plain, out.view((*panels, *out.shape[-2:])))

    def encode(self, planner: Planner, layout: PanelLayout, plain: Array, out: Array) -> None:
        """Add the calls that turn plain[group, panel, depth, column] into out[group, panel, row, column]."""
        raise NotImplementedError

    def arguments(self, planner: Planner, layout: PanelLayout, zero_point: Array | None, rows: int) -> dict[str, Array]:
        """The values of what `declare` declares, for tasks that convert up to `rows` rows."""
        return {}

    def depth_block_multiple(self, target: Target) -> int:
        """The terms at whose multiples a depth block may start: a cache line of the left operand, and whole steps."""
        return target.line_bytes // self.dtype.itemsize

    # Rates

    def weight_bytes(self, count: int) -> int:
        """The size of so many packed weights."""
        return count * self.types.weights.itemsize

    def tiles(self, target: Target) -> list[RegisterTile]:
        """The target's tiles, lowered until the inner loop has the registers that it needs."""
        free = target.registers - 1 - self.spare_registers(target)
        return [RegisterTile(min(rows, (free - vectors) // vectors), vectors) for rows, vectors in target.gemm_tiles]

    def spare_registers(self, target: Target) -> int:
        """The registers that the inner loop needs beside its sums, its weights and one left operand."""
        return 0

    def multiply_cycles(self, target: Target) -> float:
        """The time to add one step's products to one vector of sums."""
        return 1 / target.timings.multiply_adds

    def finishing_cycles(self, target: Target) -> float:
        """The time to finish and store one vector of sums."""
        return target.timings.finishing_cycles

    def conversion_cycles(self, target: Target, depth: int) -> float:
        """The time to convert one row of the left operand."""
        return 0

    def encoding_cycles(self, target: Target, count: int) -> float:
        """The time that `encode` takes for so many weights."""
        return target.timings.packing_vector_cycles * count / target.lanes(self.types.sums)


@dataclass(frozen=True)
class WinogradFormat(NumberFormat):
    """A format that can multiply Winograd's transformed patches and weights."""

    has_integer_scheme: ClassVar[bool] = False
    """Whether the format needs transforms whose coefficients are integers."""

    def for_winograd(self) -> WinogradFormat:
        return self

    def objection(self, scheme: Scheme, depth: int) -> str:
        """Why this format cannot sum `depth` products at each point of the scheme, or else an empty string."""
        return ""

    def parts(self, scheme: Scheme, depth: int) -> tuple[int, ...]:
        """For each point, into how many parts its sum has to be cut, so that none overflows."""
        return (1,) * scheme.points
