"""What the integer formats share: panels whose terms are interleaved into 32-bit words, and int16's rates."""

from dataclasses import dataclass

from tilewright.jit import Kernel, Target, products
from tilewright.jit.products import INT16_PRODUCTS, OperandTypes
from tilewright.kernels.products.pack_integers import pack_integers
from tilewright.routines.formats.base import NumberFormat
from tilewright.routines.packing import PanelLayout
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical


@dataclass(frozen=True)
class WordFormat(NumberFormat):
    """A format whose panels are as `kernels/products/pack_integers.py` describes them."""

    def encode(self, planner: Planner, layout: PanelLayout, plain: Array, out: Array) -> None:
        self._call_on_panels(planner, planner.kernel(pack_integers, plain.dtype, self.types), plain, out)

    def _call_on_panels(self, planner: Planner, kernel: Kernel, plain: Array, out: Array, **arguments: object) -> None:
        groups, panels, depth, width = plain.shape
        each = planner.share(groups * panels, self.encoding_cycles(planner.target, typical(depth) * width))
        planner.call(kernel, ceil_div(groups * panels, each), x=plain, out=out, each=each, **arguments)


@dataclass(frozen=True)
class Int16Format(WordFormat):
    """A format that adds two int16 products to each int32 lane."""

    types: OperandTypes = INT16_PRODUCTS

    trailer_rows = INT16_PRODUCTS.terms

    def spare_registers(self, target: Target) -> int:
        """Without an instruction that multiplies and adds, the product takes a register."""
        return 0 if products.has_dot_products(target) else 1

    def multiply_cycles(self, target: Target) -> float:
        return target.timings.int16_cycles
