"""Scalars and vectors inside a kernel, with Python's operators."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from tilewright.jit.builder import Builder

BOOL = np.dtype(bool)
UINT8 = np.dtype(np.uint8)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)
UINT16 = np.dtype(np.uint16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
TABLE = np.dtype("V256")
"""A table of 256 bytes as one element, so that it is broadcast like any other scalar. Loading one gives its address."""

_SCALAR_TYPES = {TABLE: "[256 x i8]", BOOL: "i1", FLOAT32: "float", FLOAT64: "double"} | {
    np.dtype(f"{kind}{size}"): f"i{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)
}


@cache
def llvm_type(dtype: np.dtype, lanes: int = 1) -> str:
    return _SCALAR_TYPES[dtype] if lanes == 1 else f"<{lanes} x {_SCALAR_TYPES[dtype]}>"


@cache
def llvm_suffix(dtype: np.dtype, lanes: int = 1) -> str:
    """How an intrinsic's name spells a type."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else llvm_type(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def llvm_literal(number: float, dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    elif number % 1:
        raise TypeError(f"{number} is not a whole number, so it has no form in {dtype}.")
    else:
        text = str(int(number))
    return text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})"


@lru_cache(maxsize=1024)
def llvm_lane_numbers(*lanes: int) -> str:
    return f"<{', '.join(f'i32 {lane}' for lane in lanes)}>"


class Value:
    """A number, or a vector of `lanes` numbers. Integer `//` and `%` round toward zero, as in C."""

    __slots__ = ("dtype", "k", "lanes", "ref", "type")

    def __init__(self, k: Builder, ref: str, dtype: np.dtype, lanes: int = 1) -> None:
        self.k = k
        self.ref = ref
        self.dtype = dtype
        self.lanes = lanes
        self.type = llvm_type(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while it is traced: use k.when or k.select.")

    def like(self, other: Operand) -> Value:
        """`other` in this value's type, a scalar being repeated in every lane."""
        if not isinstance(other, Value):
            return self.k.constant(other, self.dtype, self.lanes)
        if other.dtype != self.dtype:
            raise TypeError(f"{self.dtype} and {other.dtype} do not mix: use astype.")
        return other.splat(self.lanes) if other.lanes == 1 else other

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes or self.dtype == TABLE:
            return self
        first = self.k.emit(f"insertelement {llvm_type(self.dtype, lanes)} poison, {self}, i32 0", self.dtype, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, order: list[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`."""
        mask = f"<{len(order)} x i32> {llvm_lane_numbers(*order)}"
        return self.k.emit(f"shufflevector {self}, {self if other is None else other}, {mask}", self.dtype, len(order))

    def lane(self, index: Index) -> Value:
        return self.k.emit(f"extractelement {self}, {self.k.index(index)}", self.dtype)

    def with_lane(self, index: Index, scalar: Value) -> Value:
        return self.k.emit(f"insertelement {self}, {scalar}, {self.k.index(index)}", self.dtype, self.lanes)

    def astype(self, dtype: np.dtype) -> Value:
        """Convert as C does. A float outside an integer type's range gives an arbitrary number."""
        source = self.dtype
        if dtype is source or dtype == source:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        if source.kind == "f" and dtype.kind == "f":
            name = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
        elif source.kind == "f":
            if dtype.itemsize < 4:
                return self.astype(INT32).astype(dtype)
            converted = self._convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
            return self.k.emit(f"freeze {converted}", dtype, self.lanes)
        elif dtype.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        elif source == BOOL or dtype.itemsize > source.itemsize:
            name = "sext" if source.kind == "i" else "zext"
        else:
            name = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        return self._convert(name, dtype)

    def reinterpret(self, dtype: np.dtype) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.k.emit(f"bitcast {self} to {llvm_type(dtype, lanes)}", dtype, lanes)

    def _convert(self, name: str, dtype: np.dtype) -> Value:
        return self.k.emit(f"{name} {self} to {llvm_type(dtype, self.lanes)}", dtype, self.lanes)

    def _binary(self, other: Operand, signed: str, unsigned: str, real: str, result: np.dtype | None = None) -> Value:
        dtype = self.dtype
        left = self
        if isinstance(other, Value):
            if other.dtype is not dtype or other.lanes != self.lanes:
                other = self.like(other)
                left = self.splat(other.lanes)
            right = other.ref
        else:
            right = llvm_literal(other, dtype, self.lanes)
        name = real if dtype.kind == "f" else signed if dtype.kind == "i" else unsigned
        return self.k.emit(f"{name} {left.type} {left.ref}, {right}", dtype if result is None else result, left.lanes)

    def _is_integer(self, other: Operand, number: int) -> bool:
        return self.dtype.kind != "f" and type(other) is int and other == number

    def __add__(self, other: Operand) -> Value:
        return self if self._is_integer(other, 0) else self._binary(other, "add", "add", "fadd")

    def __mul__(self, other: Operand) -> Value:
        return self if self._is_integer(other, 1) else self._binary(other, "mul", "mul", "fmul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", "sub", "fsub")

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __neg__(self) -> Value:
        return self.k.emit(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", "", "fdiv")

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary(other, "sdiv", "udiv", "")

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.like(other) // self

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "srem", "urem", "")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl", "shl", "")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "ashr", "lshr", "")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and", "and", "")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or", "or", "")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor", "xor", "")

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "icmp slt", "icmp ult", "fcmp olt", BOOL)

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sle", "icmp ule", "fcmp ole", BOOL)

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sgt", "icmp ugt", "fcmp ogt", BOOL)

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sge", "icmp uge", "fcmp oge", BOOL)

    def equals(self, other: Operand) -> Value:
        return self._binary(other, "icmp eq", "icmp eq", "fcmp oeq", BOOL)

    def within(self, size: Operand) -> Value:
        """Whether 0 <= self < size, in one comparison."""
        return self._binary(size, "icmp ult", "icmp ult", "", BOOL)


Operand: TypeAlias = Value | int | float
Index: TypeAlias = Value | int


def joined(vectors: Sequence[Value]) -> Value:
    """The vectors end to end, as one. Their number must be a power of two."""
    while len(vectors) > 1:
        order = list(range(2 * vectors[0].lanes))
        vectors = [first.shuffle(order, second) for first, second in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def split(vector: Value, lanes: int) -> list[Value]:
    """The vector in parts of so many lanes."""
    if vector.lanes == lanes:
        return [vector]
    return [vector.shuffle(list(range(first, first + lanes))) for first in range(0, vector.lanes, lanes)]


class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = initial.k.variable_slot(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._initial
        return like.k.emit(f"load {like.type}, ptr {self._slot}", like.dtype, like.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self._initial.k.line(f"store {self._initial.like(new)}, ptr {self._slot}")
