"""Number formats: the types in which a product is computed. Each is one subclass of `NumberFormat`."""

from tilewright.routines.formats.base import NumberFormat, Product
from tilewright.routines.formats.bytes import Bytes
from tilewright.routines.formats.scaled_int16 import ScaledInt16
from tilewright.routines.formats.widened_bytes import WidenedBytes

FORMATS: list[type[NumberFormat]] = [Bytes, WidenedBytes, ScaledInt16]
"""The formats that the selector tries beside the plain one. A tie goes to the earlier."""


def formats_for(product: Product) -> tuple[NumberFormat, ...]:
    """The formats that suit a product, apart from the plain one."""
    offers = (kind.offer(product) for kind in FORMATS)
    return tuple(offer for offer in offers if offer is not None)
