"""The primitive under the register tile: multiply a group of terms, and add them to each lane of a vector of sums."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit.builder import Builder
from tilewright.jit.instruction_sets import DOT_PRODUCT
from tilewright.jit.target import KernelTarget
from tilewright.jit.value import INT8, INT16, INT32, UINT8, UINT16, Value


class OperandTypes(NamedTuple):
    """The types of a product. Each lane of the sums takes `terms` neighbouring lanes of both operands."""

    left: np.dtype
    weights: np.dtype
    sums: np.dtype
    terms: int

    @classmethod
    def plain(cls, dtype: np.dtype) -> "OperandTypes":
        return cls(dtype, dtype, dtype, 1)


INT16_PRODUCTS = OperandTypes(INT16, INT16, INT32, terms=2)
BYTE_PRODUCTS = OperandTypes(UINT8, INT8, INT32, terms=4)
SIGNED_BYTE_PRODUCTS = OperandTypes(INT8, INT8, INT32, terms=4)
"""The types of ARM's dot product, which takes no mixed signs."""

LARGEST_SAFE_LEFT_PAIR = 256
"""`add_small_byte_products` is exact if two neighbouring left terms add up to at most this: 256 * -128 = -2**15."""
LARGEST_SAFE_WEIGHT_PAIR = 128
"""The products are also exact if two neighbouring weights of one sign add up to at most this: 255 * 128 < 2**15."""

_PIECE_BYTES = 16
# By the type of the left operand.
_VNNI = {INT16: "vpdpwssd", UINT8: "vpdpbusd"}
# By the bytes in a vector.
_PMADDWD = {16: "llvm.x86.sse2.pmadd.wd", 32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {32: "llvm.x86.avx2.pmadd.ub.sw", 64: "llvm.x86.avx512.pmaddubs.w.512"}


def byte_products(target: KernelTarget) -> OperandTypes:
    """The types in which this target multiplies bytes."""
    return SIGNED_BYTE_PRODUCTS if DOT_PRODUCT in target.instructions.features else BYTE_PRODUCTS


def has_dot_products(target: KernelTarget) -> bool:
    """Whether one instruction adds several integer products to a lane of sums."""
    return bool(target.instructions.vnni) or DOT_PRODUCT in target.instructions.features


def may_saturate(target: KernelTarget) -> bool:
    """Whether the fast way to multiply bytes here is `add_small_byte_products`."""
    return target.instructions.is_x86 and target.vector_bytes in _PMADDUBSW and not target.instructions.vnni


def add_products(k: Builder, sums: Value, left: Value, weights: Value) -> Value:
    """sums[i] + the sum over t of left[i * terms + t] * weights[i * terms + t]. Integer products are exact."""
    if weights.dtype == sums.dtype:
        return k.fma(left, weights, sums)
    if (vnni := k.target.instructions.vnni) and left.dtype in _VNNI:
        k.features.add(vnni)
        return _vnni(k, sums, left, weights)
    if DOT_PRODUCT in k.target.instructions.features and left.dtype == INT8:
        k.features.add(DOT_PRODUCT)
        # Only its last operand can be one lane of a register.
        return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", [sums, weights, left], INT32, sums.lanes)
    if k.target.instructions.is_x86 and left.dtype == INT16:
        return sums + k.call(_PMADDWD[k.target.vector_bytes], [left, weights], INT32, sums.lanes)
    # The plain form, which any CPU runs: the even terms and then the odd ones, in integers of twice the size.
    for left_half, weight_half in zip(_even_and_odd(left), _even_and_odd(weights)):
        sums = add_products(k, sums, left_half, weight_half)
    return sums


def add_small_byte_products(k: Builder, sums: Value, left: Value, weights: Value) -> Value:
    """`add_products` by x86's `vpmaddubsw`, which saturates unless one of its operands is small."""
    pairs = saturated_pairs(k, left, weights)
    return add_products(k, sums, pairs, pairs.like(1))


def saturated_pairs(k: Builder, unsigned: Value, signed: Value) -> Value:
    """unsigned[2i] * signed[2i] + unsigned[2i + 1] * signed[2i + 1], clamped to int16. Only where `may_saturate`."""
    return k.call(_PMADDUBSW[k.target.vector_bytes], [unsigned, signed], INT16, unsigned.lanes // 2)


def left_value(level: Value, types: OperandTypes) -> Value:
    """What a uint8 counts for as a left term, in int32. ARM multiplies the int8 that is 128 less."""
    return level.astype(INT32) - (128 if types.left == INT8 else 0)


def interleaved_words(terms: list[Value], types: OperandTypes) -> list[Value]:
    """Four int32 vectors of left operands, whose word i holds lane i of each of the uint8 vectors `terms`."""
    if types.left == INT8:
        terms = [term ^ 0x80 for term in terms]
    # x86 interleaves within each 16 bytes. Dealing out the lanes first, in fours, leaves the words in their order.
    pieces = max(terms[0].lanes // _PIECE_BYTES, 1)
    if pieces > 1:
        dealt = [place % 4 * pieces + place // 4 for place in range(4 * pieces)]
        terms = [term.reinterpret(INT32).shuffle(dealt).reinterpret(UINT8) for term in terms]
    if types.terms == 2:
        zeros = terms[0].like(0)
        quarters = [quarter for half in _zipped(terms, pieces) for quarter in _zipped([half, zeros], pieces)]
    else:
        upper = [half.reinterpret(INT16) for half in _zipped(terms[:2], pieces)]
        lower = [half.reinterpret(INT16) for half in _zipped(terms[2:], pieces)]
        quarters = [quarter for halves in zip(upper, lower) for quarter in _zipped(halves, pieces)]
    return [quarter.reinterpret(INT32) for quarter in quarters]


def _zipped(pair: Sequence[Value], pieces: int) -> list[Value]:
    """The lanes of two vectors in turn: those from the lower half of each piece, and those from the upper."""
    first, second = pair
    lanes = first.lanes
    half = lanes // pieces // 2
    lower = [lane + side for lane in range(lanes) if lane // half % 2 == 0 for side in (0, lanes)]
    return [first.shuffle(lower, second), first.shuffle([lane + half for lane in lower], second)]


def _vnni(k: Builder, sums: Value, left: Value, weights: Value) -> Value:
    size = k.target.vector_bytes
    operands = [sums, left.reinterpret(INT32), weights.reinterpret(INT32)]
    return k.call(f"llvm.x86.avx512.{_VNNI[left.dtype]}.{8 * size}", operands, INT32, sums.lanes)


def _even_and_odd(vector: Value) -> tuple[Value, Value]:
    """The even lanes and the odd lanes, each as signed integers of twice the size."""
    bits = 8 * vector.dtype.itemsize
    wide = INT16 if vector.dtype.itemsize == 1 else INT32
    pairs = vector.reinterpret(UINT16 if vector.dtype == UINT8 else wide)
    return ((pairs << bits) >> bits).astype(wide), (pairs >> bits).astype(wide)
