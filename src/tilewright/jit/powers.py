"""AVX-512's two instructions for powers of two, which take the place of five others in an exponential."""

from tilewright.jit.value import FLOAT32, Value

_LANES = 16
_ALL_LANES = "i16 -1"
_PRESENT_ROUNDING = "i32 4"
_ROUND_DOWN_QUIETLY = "i32 9"


def has_instructions_for(x: Value) -> bool:
    return x.k.target.instructions.is_x86 and x.k.target.lanes(x.dtype) == x.lanes == _LANES and x.dtype == FLOAT32


def fraction(x: Value) -> Value:
    """x - floor(x), and 0 for an infinity."""
    arguments: list[Value | str] = [x, _ROUND_DOWN_QUIETLY, x, _ALL_LANES, _PRESENT_ROUNDING]
    return x.k.call("llvm.x86.avx512.mask.reduce.ps.512", arguments, FLOAT32, _LANES)


def scale(x: Value, power: Value) -> Value:
    """x * 2^floor(power), for any power."""
    arguments: list[Value | str] = [x, power, x, _ALL_LANES, _PRESENT_ROUNDING]
    return x.k.call("llvm.x86.avx512.mask.scalef.ps.512", arguments, FLOAT32, _LANES)
