"""The precisions that a caller may ask for."""

from typing import Any, Literal, get_args

from tilewright.errors import InvalidArgumentError

Precision = Literal["float32", "fast"]
"""With "fast", a layer may round its operands to 16-bit integers."""


def checked_precision(precision: Any, exact: bool = False, name: str = "precision") -> Precision:
    """Check a caller's precision. `name` is the keyword, flag or variable that an error should name."""
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise InvalidArgumentError(f"{name} is {precision!r}, but must be 'float32' or 'fast'.")
    if precision == "fast" and exact:
        raise InvalidArgumentError(f"{name} is 'fast', which rounds the operands, so it cannot go with exact.")
    return "fast" if precision == "fast" else "float32"
