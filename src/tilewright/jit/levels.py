"""Rounds floats to quantised levels. On x86, saturating packs narrow four vectors into one vector of bytes."""

import numpy as np

from tilewright.jit.value import FLOAT32, INT8, INT16, INT32, UINT8, Operand, Value, joined, split

# By the bytes in a vector.
_TO_INT16 = {16: "llvm.x86.sse2.packssdw.128", 32: "llvm.x86.avx2.packssdw", 64: "llvm.x86.avx512.packssdw.512"}
_TO_BYTES = {
    INT8: {16: "llvm.x86.sse2.packsswb.128", 32: "llvm.x86.avx2.packsswb", 64: "llvm.x86.avx512.packsswb.512"},
    UINT8: {16: "llvm.x86.sse2.packuswb.128", 32: "llvm.x86.avx2.packuswb", 64: "llvm.x86.avx512.packuswb.512"},
}
_TO_INT32 = {16: "llvm.x86.sse2.cvtps2dq", 32: "llvm.x86.avx.cvt.ps2dq.256", 64: "llvm.x86.avx512.mask.cvtps2dq.512"}
_ALL_LANES = "i16 -1"
_PRESENT_ROUNDING = "i32 4"


class Levels(Value):
    """Levels that were rounded from floats. A formula that goes on computing with them never narrows them."""

    __slots__ = ("_floats",)

    def __init__(self, narrow: Value, floats: Value) -> None:
        super().__init__(narrow.k, narrow.ref, narrow.dtype, narrow.lanes)
        self._floats = floats

    def astype(self, dtype: np.dtype) -> Value:
        return self._floats.astype(dtype) if dtype == INT32 or dtype.kind == "f" else super().astype(dtype)


def nearest_level(steps: Value, dtype: np.dtype, fits_int32: bool = False) -> Levels:
    """The integer of `dtype` that is nearest to `steps`. A tie goes to the even one, and NaN to the lowest.

    `fits_int32` promises that `steps` is never too large for int32, so that the packs alone can clip it.
    """
    limits = np.iinfo(dtype)
    clipped = _clipped(steps, limits.min, limits.max)
    rounded = _with_rounder(clipped)
    if _has_packs(steps, dtype):
        # NaN, and all that lies below int32, converts to the lowest int32. So only the high limit is needed.
        narrow = _packed(_converted(steps if fits_int32 else steps.k.minimum(steps, limits.max)), dtype)
    else:
        narrow = _low_bits(rounded, dtype)
    # From AVX2 on, one instruction rounds a float. Signed levels avoid it, as it would turn -0.3 into -0.
    rounds_at_once = dtype == UINT8 and _has_packs(steps, dtype) and steps.k.target.vector_bytes > 16
    return Levels(narrow, steps.k.intrinsic("rint", clipped) if rounds_at_once else rounded - rounder(steps.dtype))


def nearest_level_between(steps: Value, low: Value, high: Value, zero: Value, dtype: np.dtype) -> Levels:
    """round(clip(steps, low, high)) + zero, which must lie in the range of `dtype`. NaN counts as `low`."""
    clipped = _clipped(steps, low, high)
    rounded = _with_rounder(clipped)
    if _has_packs(steps, dtype):
        narrow = _packed(_converted(clipped) + _converted(zero), dtype)
    else:
        narrow = _low_bits(rounded + zero, dtype)
    return Levels(narrow, rounded - (rounder(steps.dtype) - zero))


def _clipped(steps: Value, low: Operand, high: Operand) -> Value:
    return steps.k.minimum(steps.k.select(steps > low, steps, low), high)


def rounder(dtype: np.dtype) -> float:
    """A sum with this number has no bits left for a fraction, and its lowest bits hold the other term's integer."""
    return float(1.5 * 2.0 ** np.finfo(dtype).nmant)


def _with_rounder(x: Value) -> Value:
    return x + rounder(x.dtype)


def _low_bits(x: Value, dtype: np.dtype) -> Value:
    return x.reinterpret(np.dtype(f"i{x.dtype.itemsize}")).astype(dtype)


def _has_packs(steps: Value, dtype: np.dtype) -> bool:
    target = steps.k.target
    vectors = steps.lanes / target.lanes(FLOAT32)
    return target.instructions.is_x86 and steps.dtype == FLOAT32 and dtype in _TO_BYTES and vectors in (1, 2, 4)


def _converted(x: Value) -> Value:
    """The nearest int32, half to even."""
    k = x.k
    lanes = k.target.lanes(FLOAT32)
    size = k.target.vector_bytes
    unmasked: list[Value | str] = [k.zeros(INT32), _ALL_LANES, _PRESENT_ROUNDING] if size == 64 else []
    return joined([k.call(_TO_INT32[size], [vector, *unmasked], INT32, lanes) for vector in split(x, lanes)])


def _packed(x: Value, dtype: np.dtype) -> Value:
    """One, two or four vectors of int32 as bytes, saturated."""
    k = x.k
    lanes = k.target.lanes(INT32)
    size = k.target.vector_bytes
    vectors = (split(x, lanes) * 4)[:4]
    halves = [k.call(_TO_INT16[size], pair, INT16, 2 * lanes) for pair in (vectors[:2], vectors[2:])]
    mixed = k.call(_TO_BYTES[dtype][size], halves, dtype, size)
    # A pack works within each 16 bytes, which now hold four lanes of each vector.
    starts = [part + 4 * vector for vector in range(x.lanes // lanes) for part in range(0, size, 16)]
    return mixed.shuffle([start + lane for start in starts for lane in range(4)])
