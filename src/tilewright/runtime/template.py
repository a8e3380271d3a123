"""A plan for a whole class of sizes, as plain data. It holds no address, so it can be stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tilewright.jit import Kernel
from tilewright.runtime.array import ABSOLUTE, TABLES, WORDS, Array, Buffer
from tilewright.runtime.dispatch import CallWord
from tilewright.runtime.memory import allocate
from tilewright.runtime.plan import HostCall, OutputLayout, Plan, Segment, Step
from tilewright.sizes.program import SizeProgram
from tilewright.support.internals import address_of

_NO_TABLES = np.empty(0, np.uint8)


class HeadWord(IntEnum):
    """The first words of a template."""

    ARENA_BYTES, SCRATCH_BYTES, TABLE_BYTES, WORDS = range(4)


class Place(NamedTuple):
    """An array that Python needs. Its base, offset in bytes, shape and strides are the words from `position` on."""

    dtype: np.dtype
    rank: int
    position: int
    constant: int | None = None
    """The number of the constant that the array lies in, if any."""


class HostStep(NamedTuple):
    """A `HostCall` as a template stores it. The function must be picklable."""

    function: Callable[..., object]
    arrays: tuple[Place, ...]
    step: Step


@dataclass(frozen=True, eq=False)
class Template:
    """The calls of a plan, and their arguments as 64-bit words. A tensor argument is a base and an offset from it."""

    words: np.ndarray
    """Every call's arguments. A word that depends on a size is 0 here, and a pointer into a constant is an offset."""
    sizes: SizeProgram
    open_words: np.ndarray
    """A row (position, slot of `sizes`) for each word that depends on a size."""
    constants: tuple[np.ndarray, ...]
    constant_words: np.ndarray
    """A row (position, number of a constant) for each word that points into a constant."""
    kernels: tuple[Kernel, ...]
    calls: np.ndarray
    """A row (number of a kernel, position) for each call. The words there are a task count, then arguments."""
    call_flushes: np.ndarray
    """For each call, 1 if it flushes subnormal numbers to zero, and else 0."""
    parts: tuple[Segment | HostStep, ...]
    fills: tuple[HostStep, ...]
    """The host steps that fill a plan's tables, once, when the plan is made."""
    outputs: tuple[Place, ...]
    steps: tuple[Step, ...]
    call_steps: tuple[Step, ...]
    threads: int
    checked: bool


class LinkedTemplate:
    """A template with the addresses that its kernels and constants have in this process."""

    def __init__(self, template: Template) -> None:
        self.template = template
        kernel_numbers, self._positions = template.calls.T
        self._functions = np.array([kernel.code.address for kernel in template.kernels], np.int64)[kernel_numbers]
        positions, numbers = template.constant_words.T
        self._words = template.words.copy()
        self._words[positions] += np.array([address_of(data) for data in template.constants], np.int64)[numbers]
        segments = [part for part in template.parts if isinstance(part, Segment)]
        self._first_calls = np.array([start for start, stop in segments for _ in range(start, stop)], np.int64)
        self._open_slots, self._open_values = np.unique(template.open_words[:, 1], return_inverse=True)

    def plan(self, variables: Sequence[int] = ()) -> Plan | None:
        """The plan for these values of the open sizes, or None if they fail a guard."""
        template = self.template
        words = self._words
        slots = template.sizes.evaluate(variables)
        if slots is None:
            return None
        if len(template.open_words):
            words = words.copy()
            values = np.array([slots[slot] for slot in self._open_slots.tolist()], np.int64)
            words[template.open_words[:, 0]] += values[self._open_values]
        table = self._table(words)
        tables = self._filled_tables(words)
        return Plan(
            table=table,
            words=words,
            tables=tables,
            parts=[part if isinstance(part, Segment) else self._host_call(part, words) for part in template.parts],
            outputs=[_output_layout(self._array(place, words)) for place in template.outputs],
            steps=template.steps,
            call_steps=template.call_steps,
            arena_bytes=int(words[HeadWord.ARENA_BYTES]),
            scratch_bytes=int(words[HeadWord.SCRATCH_BYTES]),
            threads=min(template.threads, int(table[:, CallWord.TASKS].max(initial=1))),
            checked=template.checked,
            table_address=address_of(table),
            words_address=address_of(words),
            tables_address=address_of(tables),
            sizes=template.sizes,
            owner=template,
        )

    def _table(self, words: np.ndarray) -> np.ndarray:
        tasks = words[self._positions]
        tasks_before = tasks.cumsum() - tasks
        table = np.empty((len(tasks), CallWord.WORDS), np.int64)
        table[:, CallWord.FUNCTION] = self._functions
        table[:, CallWord.ARGUMENTS] = address_of(words) + 8 * (self._positions + 1)
        # Each segment numbers its tasks from 0.
        table[:, CallWord.FIRST_TASK] = tasks_before - tasks_before[self._first_calls]
        table[:, CallWord.TASKS] = tasks
        table[:, CallWord.FLUSH] = self.template.call_flushes
        return table

    def _filled_tables(self, words: np.ndarray) -> np.ndarray:
        if not self.template.fills:
            return _NO_TABLES
        tables = allocate(int(words[HeadWord.TABLE_BYTES]))
        bases = {ABSOLUTE: 0, WORDS: address_of(words), TABLES: address_of(tables)}
        for fill in self.template.fills:
            arrays = [self._array(place, words) for place in fill.arrays]
            with np.errstate(all="ignore"):
                fill.function(*(array.numpy(bases[array.buffer.base]) for array in arrays))
        return tables

    def _host_call(self, host: HostStep, words: np.ndarray) -> HostCall:
        return HostCall(host.function, [self._array(place, words) for place in host.arrays], host.step)

    def _array(self, place: Place, words: np.ndarray) -> Array:
        base, offset, *sizes = words[place.position : place.position + 2 + 2 * place.rank].tolist()
        data = None if place.constant is None else self.template.constants[place.constant]
        assert (base == ABSOLUTE) == (data is not None)
        return Array(Buffer(0, base, offset, data), place.dtype, tuple(sizes[: place.rank]), tuple(sizes[place.rank :]))


def _output_layout(array: Array) -> OutputLayout:
    return OutputLayout(array.shape, array.dtype, tuple([stride * array.dtype.itemsize for stride in array.strides]))
