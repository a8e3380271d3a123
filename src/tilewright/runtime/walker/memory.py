"""The walker's view of its workspace: requests to the host, buffers, and the tensors in registers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tilewright.jit import INT64, UINT8, Builder, Index, Value, View
from tilewright.runtime.walker.types import TYPE_WORDS
from tilewright.runtime.walker.words import ITEM_BYTES_SHIFT, BufferWord, RegisterWord, Request, StateWord

_SIGNED_TYPES = [np.dtype(f"i{size}") for size in (1, 2, 4, 8)]
_UNSIGNED_TYPES = [np.dtype(f"u{size}") for size in (1, 2, 4, 8)]


def bytes_at(k: Builder, address: Value) -> View:
    return k.memory(address).as_line(UINT8)


def copy_words(k: Builder, source: View, out: View, count: Index) -> None:
    with k.loop(count) as number:
        out.store(number, value=source.load(number))


def _copy_bytes(k: Builder, source: Value, out: Value, count: Value) -> None:
    lanes = k.target.vector_bytes
    whole = count - count % lanes
    with k.loop(0, whole, lanes) as first:
        bytes_at(k, out).store(first, value=bytes_at(k, source).vector(first))
    with k.loop(whole, count) as number:
        bytes_at(k, out).store(number, value=bytes_at(k, source).load(number))


class Tensor:
    """The tensor in a register."""

    def __init__(self, words: View) -> None:
        self.words = words
        self._k = words.k

    @property
    def rank(self) -> Value:
        return self.words.load(RegisterWord.RANK)

    @property
    def address(self) -> Value:
        return self.words.load(RegisterWord.ADDRESS)

    @property
    def type_word(self) -> Value:
        return self.words.load(RegisterWord.TYPE)

    @property
    def item_bytes(self) -> Value:
        return self.type_word >> ITEM_BYTES_SHIFT

    @property
    def shape(self) -> View:
        return self.words.moved(int(RegisterWord.SHAPE))

    @property
    def strides(self) -> View:
        return self.shape.moved(self.rank)

    def has_type(self, *dtypes: np.dtype) -> Value:
        found = self.type_word.equals(TYPE_WORDS[dtypes[0]])
        for dtype in dtypes[1:]:
            found |= self.type_word.equals(TYPE_WORDS[dtype])
        return found

    def is_integer(self) -> Value:
        return self.has_type(*_SIGNED_TYPES, *_UNSIGNED_TYPES)

    def elements(self) -> Value:
        count = self._k.variable(1)
        with self._k.loop(self.rank) as axis:
            count.value *= self.shape.load(axis)
        return count.value

    def is_row_major(self) -> Value:
        """As in NumPy, an empty tensor counts as row-major, and the stride of an axis of size 1 is ignored."""
        k = self._k
        spanned = k.variable(self.item_bytes)
        misfits = k.variable(0)
        with self._axes_backwards() as axis:
            size = self.shape.load(axis)
            misfits.value += (~size.equals(1) & ~self.strides.load(axis).equals(spanned.value)).astype(INT64)
            spanned.value *= size
        return misfits.value.equals(0) | spanned.value.equals(0)

    def make_row_major(self) -> Value:
        """Set row-major strides, and return the tensor's size in bytes."""
        spanned = self._k.variable(self.item_bytes)
        with self._axes_backwards() as axis:
            self.strides.store(axis, value=spanned.value)
            spanned.value *= self.shape.load(axis)
        return spanned.value

    def element(self, number: Index) -> Value:
        """An element's bits as a signed integer."""
        k = self._k
        place = k.memory(self._address_of(k.index(number)))
        result = k.variable(0)
        for dtype in _SIGNED_TYPES:
            with k.when(self.item_bytes.equals(dtype.itemsize)):
                result.value = place.as_line(dtype).load(0).astype(INT64)
        return result.value

    def as_count(self) -> Value:
        """The value of a tensor of one integer. A uint64 beyond the range of int64 becomes the largest int64."""
        k = self._k
        value = self.element(0)
        largest = np.iinfo(np.int64).max
        unwrapped = k.select(self.item_bytes < 8, value + (k.index(1) << (self.item_bytes % 8) * 8), largest)
        return k.select(self.has_type(*_UNSIGNED_TYPES) & (value < 0), unwrapped, value)

    def copy_to(self, address: Value) -> None:
        """Write the elements in row-major order."""
        k = self._k
        elements = self.elements()
        # A row-major tensor is copied in one run, and any other an element at a time.
        run = k.select(self.is_row_major(), k.maximum(elements, 1), 1)
        with k.loop(0, elements, run) as first:
            _copy_bytes(k, self._address_of(first), address + first * self.item_bytes, run * self.item_bytes)

    def _address_of(self, number: Value) -> Value:
        k = self._k
        address = k.variable(self.address)
        rest = k.variable(number)
        with k.when(number > 0), self._axes_backwards() as axis:
            size = self.shape.load(axis)
            address.value += rest.value % size * self.strides.load(axis)
            rest.value //= size
        return address.value

    @contextmanager
    def _axes_backwards(self) -> Iterator[Value]:
        rank = self.rank
        with self._k.loop(rank) as step:
            yield rank - 1 - step


class State:
    """The workspace at the kernel's `arguments`. `leave_if` returns from the kernel.

    After a request for memory or a template, the instruction starts again. So an instruction makes these requests
    before it changes anything that it also reads.
    """

    def __init__(self, k: Builder, leave_if: Callable[[Value], None]) -> None:
        self.k = k
        self.words = k.arguments
        self._leave_if = leave_if

    def __getitem__(self, word: StateWord) -> Value:
        return self.words.load(word)

    def __setitem__(self, word: StateWord, value: Index) -> None:
        self.words.store(word, value=value if isinstance(value, Value) else int(value))

    def table(self, word: StateWord) -> View:
        """The words at the address that a word of the state holds."""
        return self.k.memory(self[word])

    def request(self, request: Request, wanted: Index = 0) -> None:
        """Return to the host."""
        self[StateWord.REQUEST] = request
        self[StateWord.WANTED] = wanted
        self._leave_if(self.k.index(0).equals(0))

    def require(self, condition: Value) -> None:
        """End the run unless an operand meets this condition."""
        with self.k.when(~condition):
            self.request(Request.BAD_OPERAND)

    def reserve(self, buffer: View, size: Index) -> Value:
        """The address of a buffer of at least `size` bytes. If it is smaller, the host is asked to replace it."""
        with self.k.when(buffer.load(BufferWord.BYTES) < size):
            self[StateWord.WANTED_BUFFER] = buffer.address
            self.request(Request.MEMORY, size)
        return buffer.load(BufferWord.ADDRESS)

    def buffer(self, word: StateWord) -> View:
        return self.words.moved(int(word))

    def register(self, number: Index) -> Tensor:
        return Tensor(self.table(StateWord.REGISTERS).moved(number * int(RegisterWord.WORDS)))

    def block(self, number: Value) -> View:
        return self.table(StateWord.BLOCKS).moved(number * int(BufferWord.WORDS))

    def free_block(self, size: Value) -> View:
        """The smallest unused block that holds `size` bytes. Failing that, the largest unused one grows."""
        k = self.k
        best = k.variable(self[StateWord.BLOCK_COUNT])
        best_misfit = k.variable(np.iinfo(np.int64).max)
        with k.loop(self[StateWord.BLOCK_COUNT]) as number, k.when(self.block(number).load(BufferWord.USERS) < 1):
            spare = self.block(number).load(BufferWord.BYTES) - size
            # Any block that is too small ranks behind all those that fit.
            misfit = k.select(spare < 0, (1 << 62) - spare, spare)
            best.value = k.select(misfit < best_misfit.value, number, best.value)
            best_misfit.value = k.minimum(misfit, best_misfit.value)
        self[StateWord.BLOCK_COUNT] = k.maximum(best.value + 1, self[StateWord.BLOCK_COUNT])
        block = self.block(best.value)
        # A block that grows takes a quarter more, so that a loop whose state grows seldom has to ask.
        held = block.load(BufferWord.BYTES)
        self.reserve(block, k.select(held < size, k.maximum(size, held + held // 4), 1))
        return block

    def place_in(self, tensor: Tensor, block: View) -> None:
        """Make a tensor the only user of a free block."""
        self.clear(tensor)
        block.store(BufferWord.USERS, value=1)
        tensor.words.store(RegisterWord.BLOCK, value=block.address)
        tensor.words.store(RegisterWord.ADDRESS, value=block.load(BufferWord.ADDRESS))

    def share(self, tensor: Tensor, source: Tensor) -> None:
        """Make one register hold the tensor of another."""
        self._add_user(source, 1)
        self._add_user(tensor, -1)
        copy_words(self.k, source.words, tensor.words, 2 * source.rank + int(RegisterWord.SHAPE))

    def clear(self, tensor: Tensor) -> None:
        self._add_user(tensor, -1)
        tensor.words.store(RegisterWord.BLOCK, value=0)

    def _add_user(self, tensor: Tensor, change: int) -> None:
        address = tensor.words.load(RegisterWord.BLOCK)
        with self.k.when(address > 0):
            block = self.k.memory(address)
            block.store(BufferWord.USERS, value=block.load(BufferWord.USERS) + change)
