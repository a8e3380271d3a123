"""The memory that one run changes. It serves any schedule, and grows to fit."""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Protocol

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.runtime.array import FIRST_PORT, Array, Buffer, Shape
from tilewright.runtime.memory import address_of, allocate, allocate_lasting, array_allocator
from tilewright.runtime.pool import ThreadPool, thread_pool
from tilewright.runtime.walker.pool_words import LINE, MAX_THREADS, JobWord
from tilewright.runtime.walker.types import TYPE_WORDS, TYPES
from tilewright.runtime.walker.words import PLANS_KEPT, BufferWord, PlanWord, RegisterWord, StateWord
from tilewright.support.arrays import MAX_RANK

LEAST_REGISTERS = 16
_REGISTER_WORDS = int(RegisterWord.WORDS)
_RANK = int(RegisterWord.RANK)
_ADDRESS = int(RegisterWord.ADDRESS)
_BLOCK = int(RegisterWord.BLOCK)
_SHAPE = int(RegisterWord.SHAPE)
_PACK_REGISTER = [struct.Struct(f"{_SHAPE + 2 * rank}q").pack_into for rank in range(MAX_RANK + 1)]
_UNPACK_TYPE_AND_SIZES = [struct.Struct(f"q{8 * (_SHAPE - 1)}x{2 * rank}q").unpack_from for rank in range(MAX_RANK + 1)]


@lru_cache(maxsize=256)
def _allocator(type_word: int, *sizes: int) -> Callable[[], np.ndarray]:
    """What makes arrays of a register's type, shape and strides. Working it out is a tenth of a tiny model's call."""
    rank = len(sizes) // 2
    return array_allocator(sizes[:rank], TYPES[type_word], sizes[rank:])


class Team(Protocol):
    """Another library's threads, which run jobs in place of the pool's."""

    def entry_points(self) -> tuple[int, int, int]:
        """The words `START_TEAM`, `JOIN_JOB` and `THREAD_NUMBER`, or zeros if the team cannot be used."""


def words_at(address: int, count: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * count).from_address(address)


class Workspace:
    """The walker's `state`, and the owner of all that it points to."""

    def __init__(self, team: Team | None = None, pool: ThreadPool | None = None) -> None:
        self.team = team
        self.pool = pool or thread_pool(1)
        self.walk = self.pool.walk
        self.state = (ctypes.c_int64 * StateWord.WORDS)()
        self.address = ctypes.addressof(self.state)
        self._job_memory = allocate(8 * (JobWord.CURSORS + MAX_THREADS * LINE), MAX_THREADS)
        self.job = words_at(address_of(self._job_memory), JobWord.CURSORS)
        self._plans = np.zeros((PLANS_KEPT, PlanWord.WORDS), np.int64)
        self.state[StateWord.JOB] = ctypes.addressof(self.job)
        self.state[StateWord.PLANS] = address_of(self._plans)
        self.state[StateWord.POOL] = self.pool.address
        self.reseed()
        _workspaces.add(self)
        self._buffers: dict[int, np.ndarray] = {}
        """The memory of each buffer, by the address of its `BufferWord`s."""
        self.register_count = 0
        self._blocks = np.zeros((0, BufferWord.WORDS), np.int64)
        self.fit(LEAST_REGISTERS)

    def reseed(self) -> None:
        self.state[StateWord.GENERATOR] = int.from_bytes(os.urandom(8), signed=True)

    def fit(self, registers: int) -> None:
        """Have so many registers. Each may use a block, and one more is needed while a stack grows."""
        self.register_count = self.state[StateWord.BLOCK_COUNT] = 0
        for block in self._blocks:
            self._buffers.pop(address_of(block), None)
        self.registers = (ctypes.c_int64 * (_REGISTER_WORDS * registers))()
        self.context = (ctypes.c_int64 * (FIRST_PORT + registers))()
        self._blocks = np.zeros((registers + 1, BufferWord.WORDS), np.int64)
        self.state[StateWord.REGISTERS] = ctypes.addressof(self.registers)
        self.state[StateWord.CONTEXT] = ctypes.addressof(self.context)
        self.state[StateWord.BLOCKS] = address_of(self._blocks)
        self.register_count = registers

    def join_team(self) -> None:
        assert self.team is not None
        start, join, thread_number = self.team.entry_points()
        self.state[StateWord.START_TEAM] = start
        self.state[StateWord.JOIN_JOB] = join
        self.job[JobWord.THREAD_NUMBER] = thread_number

    def grow(self, buffer: int, size: int) -> None:
        """Answer `Request.MEMORY`. Whenever Ctrl-C comes, the buffer is left either empty or whole."""
        words = words_at(buffer, BufferWord.WORDS)
        words[BufferWord.BYTES] = 0
        # The old memory goes first, so that the two never exist together.
        self._buffers.pop(buffer, None)
        is_arena = buffer == self.address + 8 * StateWord.ARENA
        memory = self._buffers[buffer] = allocate_lasting(size) if is_arena else allocate(size)
        words[BufferWord.ADDRESS] = address_of(memory)
        words[BufferWord.BYTES] = size

    def put(self, register: int, x: np.ndarray, block: int = 0) -> None:
        """Describe an array, which the caller keeps alive, in a register that uses no block."""
        rank = x.ndim
        if rank > MAX_RANK:
            raise UnsupportedError(f"A tensor has {rank} axes, but the most is {MAX_RANK}.")
        offset = 8 * _REGISTER_WORDS * register
        _PACK_REGISTER[rank](
            self.registers, offset, TYPE_WORDS[x.dtype], rank, address_of(x), block, *x.shape, *x.strides
        )

    def clear(self, register: int) -> None:
        """Have a register let go of its block."""
        if (block := self.word(register, RegisterWord.BLOCK)) > 0:
            words_at(block, BufferWord.WORDS)[BufferWord.USERS] -= 1
        self.registers[_REGISTER_WORDS * register + _BLOCK] = 0

    def new_result(self, register: int) -> np.ndarray:
        """A new array as a register describes it, which the register then points to."""
        start = _REGISTER_WORDS * register
        registers = self.registers
        result = _allocator(*_UNPACK_TYPE_AND_SIZES[registers[start + _RANK]](registers, 8 * start))()
        registers[start + _ADDRESS] = address_of(result)
        return result

    def word(self, register: int, word: RegisterWord) -> int:
        value: int = self.registers[_REGISTER_WORDS * register + word]
        return value

    def column(self, word: RegisterWord, registers: int) -> list[int]:
        """One word of each of the first registers."""
        return self.registers[word : _REGISTER_WORDS * registers : _REGISTER_WORDS]

    def view(self, register: int) -> np.ndarray:
        """A register's tensor where it lies. It is valid only until the walker goes on."""
        rank = self.word(register, RegisterWord.RANK)
        type_word, *sizes = _UNPACK_TYPE_AND_SIZES[rank](self.registers, 8 * _REGISTER_WORDS * register)
        dtype = TYPES[type_word]
        strides = tuple([stride // dtype.itemsize for stride in sizes[rank:]])
        return array_at(self.word(register, RegisterWord.ADDRESS), dtype, tuple(sizes[:rank]), strides)


_workspaces = weakref.WeakSet[Workspace]()


def _reseed_all() -> None:
    """Keep forked workers from all drawing the same noise."""
    for workspace in _workspaces:
        workspace.reseed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_all)


def array_at(address: int, dtype: np.dtype, shape: Shape, strides: Shape) -> np.ndarray:
    """A view of memory that it does not keep alive. The strides are in elements."""
    return Array(Buffer(0), dtype, shape, strides).numpy(address)


class Workspaces:
    """Idle workspaces. Each concurrent caller takes its own, so there are as many as the busiest moment needed."""

    def __init__(self, team: Team | None = None, pool: ThreadPool | None = None) -> None:
        self._team = team
        self._pool = pool
        self._idle: list[Workspace] = []
        self.give_back = self._idle.append

    def take(self) -> Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return Workspace(self._team, self._pool)

    @contextmanager
    def borrowed(self) -> Iterator[Workspace]:
        workspace = self.take()
        try:
            yield workspace
        finally:
            self.give_back(workspace)

    def release(self) -> None:
        self._idle.clear()
