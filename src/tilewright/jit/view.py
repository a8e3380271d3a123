"""Tensors inside a kernel: every load and store goes through a view, which is where checked mode tests it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tilewright.jit.value import BOOL, INT64, TABLE, UINT8, Index, Value, llvm_suffix, llvm_type

if TYPE_CHECKING:
    from tilewright.jit.builder import Builder


# It is never changed. A frozen dataclass takes four times as long to make, and a kernel makes thousands.
@dataclass(slots=True, eq=False)
class View:
    """A strided tensor. `view[i, j]` fixes leading axes; loads and stores take one index for each axis left.

    A vector runs along the last axis. Its `count` says how many lanes exist, and may be any number:
    lanes past it are never touched, and load as zero.
    """

    k: Builder
    pointer: str
    dtype: np.dtype
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    bounds: tuple[Value, Value] | None = None
    """In checked mode, the first address of the tensor and the one past its end."""

    def __getitem__(self, index: Index | tuple[Index, ...]) -> View:
        index = index if isinstance(index, tuple) else (index,)
        fixed = len(index)
        return View(self.k, self._pointer_to(index), self.dtype, self.shape[fixed:], self.strides[fixed:], self.bounds)

    def shifted(self, *index: Index) -> View:
        """The same axes, starting at `index`."""
        return self._at(self._pointer_to(index))

    def moved(self, elements: Index) -> View:
        """The same axes, starting `elements` further on in memory."""
        return self._at(self._advanced(self.pointer, elements))

    def _at(self, pointer: str) -> View:
        return View(self.k, pointer, self.dtype, self.shape, self.strides, self.bounds)

    def _pointer_to(self, index: Sequence[Index]) -> str:
        pointer = self.pointer
        for position, stride in zip(index, self.strides):
            if not (isinstance(position, int) and position == 0):
                pointer = self._advanced(pointer, position * stride)
        return pointer

    def _advanced(self, pointer: str, elements: Index) -> str:
        if type(elements) is int:
            if elements == 0:
                return pointer
            offset = f"i64 {elements}"
        else:
            offset = str(self.k.index(elements))
        return self.k.name(f"getelementptr {llvm_type(self._stored)}, ptr {pointer}, {offset}")

    def restrided(self, shape: Sequence[Index], strides: Sequence[Index]) -> View:
        return View(self.k, self.pointer, self.dtype, tuple(shape), tuple(strides), self.bounds)

    def as_line(self, dtype: np.dtype) -> View:
        """The memory from here on, as one line of another type."""
        return View(self.k, self.pointer, dtype, (0,), (1,), self.bounds)

    def where(self, condition: Value, other: View) -> View:
        """This view if `condition` holds, and else the memory of `other` with the same axes."""
        k = self.k
        pointer = k.name(f"select {condition}, ptr {self.pointer}, ptr {other.pointer}")
        if self.bounds is None or other.bounds is None:
            return self._at(pointer)
        low, high = (k.select(condition, mine, theirs) for mine, theirs in zip(self.bounds, other.bounds))
        return replace(self, pointer=pointer, bounds=(low, high))

    def in_register(self) -> View:
        """The same view, with its address worked out once into one register.

        LLVM would rather add two registers in each access. Intel's cores then split a multiply-add from its load.
        """
        return self._at(self.k.name(f'call ptr asm "", "=r,0"(ptr {self.pointer}) nounwind memory(none)'))

    def evenly_spaced(self, elements: Index, count: int) -> list[View]:
        """So many views, `elements` apart. Each address takes one addition, where LLVM would multiply."""
        views = [self.in_register()]
        for _ in range(1, count):
            views.append(views[-1].moved(elements).in_register())
        return views

    @property
    def address(self) -> Value:
        return self.k.emit(f"ptrtoint ptr {self.pointer} to i64", INT64)

    def load(self, *index: Index) -> Value:
        return self.vector(*index, lanes=1)

    def broadcast(self, *index: Index, lanes: int | None = None) -> Value:
        return self.load(*index).splat(lanes or self.k.target.lanes(self.dtype))

    def vector(self, *index: Index, count: Value | None = None, lanes: int | None = None) -> Value:
        k = self.k
        stored = self._stored
        if stored == TABLE:
            return Value(k, self._place(index), TABLE)
        width = lanes or k.target.lanes(self.dtype)
        place = self._place(index, width, count)
        plain = f"load {llvm_type(stored, width)}, ptr {place}, align {stored.itemsize}"
        if count is None:
            return k.emit(plain, stored, width).astype(self.dtype)
        if k.target.cheap_masks:
            return self._masked(place, count, width).astype(self.dtype)
        result = k.variable(k.constant(0, stored, width))
        with k.when(count >= width):
            result.value = k.emit(plain, stored, width)
        with k.when(count < width):
            result.value = self._masked(place, count, width)
        return result.value.astype(self.dtype)

    def partial_vector(self, *index: Index, count: Value, lanes: int) -> Value:
        """`vector`, for a `count` that is always below `lanes`. It has no branch, so it compiles sooner."""
        return self._masked(self._place(index, lanes, count), count, lanes).astype(self.dtype)

    def _masked(self, place: str, count: Value, lanes: int) -> Value:
        k = self.k
        stored = self._stored
        if not k.target.cheap_masks and stored.itemsize < 4 and lanes * stored.itemsize in (4, 8):
            return self._short_vector(place, count, lanes)
        name = f"llvm.masked.load.{llvm_suffix(stored, lanes)}.p0"
        zeros = k.constant(0, stored, lanes)
        mask = k.first_lanes(count, lanes)
        return k.call(name, [f"ptr {place}", f"i32 {stored.itemsize}", mask, zeros], stored, lanes)

    def _short_vector(self, place: str, count: Value, lanes: int) -> Value:
        """The first lanes of a vector that fits an integer. Only AVX-512 has masked loads of bytes and int16."""
        k = self.k
        size = self._stored.itemsize
        word_type = np.dtype(f"u{lanes * size}")
        line = View(k, place, np.dtype(f"u{size}"), (lanes,), (1,))
        word = k.variable(k.constant(0, word_type))
        with k.loop(count) as lane:
            word.value |= line.load(lane).astype(word_type) << (lane * 8 * size).astype(word_type)
        return word.value.reinterpret(self._stored)

    def gather(self, *index: Index, count: Value | None = None, lanes: int | None = None) -> Value:
        """A vector along a last axis of any stride. `count` must be positive; lanes past it repeat the last."""
        k = self.k
        start = self.shifted(*index)
        result = k.constant(0, self.dtype, lanes or k.target.lanes(self.dtype))
        for lane in range(result.lanes):
            position = lane if count is None else k.minimum(count - 1, lane)
            result = result.with_lane(lane, start.moved(position * self.strides[-1]).restrided((), ()).load())
        return result

    def store(self, *index: Index, value: Value | int | float, count: Value | None = None) -> None:
        k = self.k
        stored = self._stored
        if not isinstance(value, Value):
            value = k.constant(value, self.dtype)
        if value.dtype != self.dtype:
            raise TypeError(f"A view of {self.dtype} cannot store {value.dtype}.")
        value = value.astype(stored)
        place = self._place(index, value.lanes, count)
        plain = f"store {value}, ptr {place}, align {stored.itemsize}"
        if count is None:
            k.line(plain)
            return
        if k.target.cheap_masks:
            arguments: list[Value | str] = [
                value,
                f"ptr {place}",
                f"i32 {stored.itemsize}",
                k.first_lanes(count, value.lanes),
            ]
            k.call_void(f"llvm.masked.store.{llvm_suffix(stored, value.lanes)}.p0", arguments)
            return
        with k.when(count >= value.lanes):
            k.line(plain)
        # AVX2's masked store takes 20 cycles and more on AMD, so the lanes go in pieces of 4, 2 and 1.
        with k.when(count.within(value.lanes)):
            rest = k.variable(value)
            start = k.variable(0)
            for size in (1 << bit for bit in reversed(range((value.lanes - 1).bit_length()))):
                with k.when((count & size) > 0):
                    piece = rest.value.shuffle(list(range(size))) if size > 1 else rest.value.lane(0)
                    View(k, place, stored, (size,), (1,)).store(start.value, value=piece)
                    rest.value = rest.value.shuffle([(lane + size) % value.lanes for lane in range(value.lanes)])
                    start.value += size

    def prefetch(self, *index: Index, level: int = 2, write: bool = False) -> None:
        """Ask for a line in the cache of this level. Any address is safe."""
        place = self._pointer_to(index)
        level = min(level, self.k.target.farthest_prefetch_level)
        # Without this feature LLVM asks for a line only to read it. All CPUs with AVX2 accept the instruction.
        if write and self.k.target.instructions.is_x86 and self.k.target.vector_bytes > 16:
            self.k.features.add("prfchw")
        self.k.call_void("llvm.prefetch.p0", [f"ptr {place}", f"i32 {int(write)}", f"i32 {4 - level}", "i32 1"])

    def atomic_load(self, *index: Index) -> Value:
        place = self._place(index)
        return self.k.emit(f"load atomic {llvm_type(self.dtype)}, ptr {place} seq_cst, align 8", self.dtype)

    def atomic(self, operation: str, *index: Index, value: Index) -> Value:
        """Apply `add`, `max` or `xchg` to an int64 element, and return what it held."""
        return self.k.emit(f"atomicrmw {operation} ptr {self._place(index)}, {self.k.index(value)} seq_cst", INT64)

    def compare_exchange(self, *index: Index, expected: Index, value: Index) -> Value:
        """Store `value` if the int64 element holds `expected`, and say whether it did."""
        k = self.k
        pair = k.name(f"cmpxchg ptr {self._place(index)}, {k.index(expected)}, {k.index(value)} seq_cst seq_cst")
        return k.emit(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)

    @property
    def _stored(self) -> np.dtype:
        return UINT8 if self.dtype == BOOL else self.dtype

    def _place(self, index: Sequence[Index], lanes: int = 1, count: Value | None = None) -> str:
        if len(index) != len(self.strides):
            raise TypeError(f"A view of rank {len(self.strides)} was given {len(index)} indices.")
        pointer = self._pointer_to(index)
        if self.bounds is not None:
            k = self.k
            first = self._at(pointer).address
            touched = k.index(lanes) if count is None else k.minimum(count, lanes)
            stray = (first < self.bounds[0]) | (first + touched * self.dtype.itemsize > self.bounds[1])
            k.fail_if(stray & (touched > 0))
        return pointer
