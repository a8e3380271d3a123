"""What a kernel asks of a number format. The formats themselves are in `routines/formats/`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.products.skipping import SkippingArguments
from tilewright.kernels.products.sums import Sums


class Conversion(NamedTuple):
    """What a format's methods are given inside a kernel."""

    k: Builder
    tile: RegisterTile
    fields: dict[str, Any]
    """What the format's `declare` returned."""
    rows: View | None
    """The scratch [row, term] for the converted left operand, if the format `converts_rows`."""
    group: Index = 0
    """The number of the matrix of weights."""
    first_term: Index = 0
    """Where the current depth block starts."""
    first_row: Index = 0
    """The number by which `finish_sums` will know the first of `rows`."""
    skipping: SkippingArguments | None = None
    """What the kernel needs to skip zeros, if it can."""


@dataclass(frozen=True)
class TileFormat:
    """The half of a number format that runs while a kernel is traced. The defaults multiply operands as they lie."""

    dtype: np.dtype
    """The element type of the left operand in memory."""
    types: OperandTypes
    """The types that the register tile multiplies and adds."""

    converts_rows: ClassVar[bool] = False
    """Whether the left operand goes through `convert_rows` first."""
    trailer_rows: ClassVar[int] = 0
    """The rows at the end of each packed panel that hold something else than weights."""

    @property
    def result_type(self) -> np.dtype:
        """The type that `finish_sums` gives to the epilogue."""
        return self.types.sums

    def panels_view(self, packed: View, width: int) -> View:
        """The packed weights [..., depth, column] without their trailers, and with the constant strides of a panel."""
        depth = packed.shape[-2] - self.trailer_rows if self.trailer_rows else packed.shape[-2]
        return packed.restrided((*packed.shape[:-2], depth, width), (*packed.strides[:-2], width, 1))

    def declare(self, k: Builder) -> dict[str, Any]:
        """Declare the kernel's arguments that this format reads. `NumberFormat.arguments` gives their values."""
        return {}

    def convert_rows(self, conversion: Conversion, source: View, count: Index, out: View) -> None:
        """Write the first `count` rows of source[row, term] to `out`, in the type `types.left`."""
        raise NotImplementedError

    def start_sums(self, conversion: Conversion, panel: View, number: Value) -> Sums:
        """A register tile for the panel of this number, to which no product has been added."""
        return Sums(conversion.k, self.types, conversion.tile)

    def finish_sums(self, conversion: Conversion, sums: Sums, panel: View, rows: list[Value]) -> list[list[Value]]:
        """A tile's results in `result_type`, as [row][vector]. `rows` are the numbers of its rows."""
        return sums.values()
