"""Conversions between float32 and the bits of 16-bit floats, which kernels hold as uint16."""

from typing import Literal

from tilewright.jit.target import KernelTarget
from tilewright.jit.value import FLOAT32, INT32, UINT16, Value

HalfType = Literal["float16", "bfloat16"]


def converts(target: KernelTarget, half_type: HalfType) -> bool:
    """Whether the target can convert this type. Only x86's baseline lacks the instructions for float16."""
    return half_type == "bfloat16" or target.instructions.is_arm or "f16c" in target.instructions.features


def widen(bits: Value, half_type: HalfType) -> Value:
    """A vector of 16-bit floats as float32."""
    if half_type == "bfloat16":
        return (bits.astype(INT32) << 16).reinterpret(FLOAT32)
    halves = f"<{bits.lanes} x half>"
    name = bits.k.name(f"bitcast {bits} to {halves}")
    return bits.k.emit(f"fpext {halves} {name} to <{bits.lanes} x float>", FLOAT32, bits.lanes)


def narrow(x: Value, half_type: HalfType) -> Value:
    """The 16 bits of each float32 in a vector, all of which the type must hold exactly."""
    if half_type == "bfloat16":
        return (x.reinterpret(INT32) >> 16).astype(UINT16)
    halves = f"<{x.lanes} x half>"
    name = x.k.name(f"fptrunc {x} to {halves}")
    return x.k.emit(f"bitcast {halves} {name} to <{x.lanes} x i16>", UINT16, x.lanes)
