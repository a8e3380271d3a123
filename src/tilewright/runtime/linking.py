"""Gives templates and schedules the addresses of this process, in the records that the walker reads."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from tilewright.jit import load_together
from tilewright.runtime.memory import address_of
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.template import HostPart, Segment, Template
from tilewright.runtime.walker.types import TYPE_WORDS
from tilewright.runtime.walker.words import (
    SIZE_OPERATIONS,
    FactKind,
    FactWord,
    Opcode,
    PartKind,
    RegisterWord,
    TemplateWord,
)
from tilewright.sizes.classes import Around, PortClass, SizeClass, Span, Strides

_serials = count(1)
_OPERATION_NUMBERS = {name: number for number, name in enumerate(SIZE_OPERATIONS)}

_Fact = tuple[FactKind, int, int, int | Span]
"""A kind, its index, its other axis, and the value or the span that it must have."""


class LinkedTemplate:
    """A template that serves runs of a `Mode` whose operands are of `size_class`. Without a class it admits any.

    With `only`, it serves just those values of the class's variables.
    """

    def __init__(
        self, template: Template, size_class: SizeClass | None, mode: int, only: Sequence[int] | None = None
    ) -> None:
        self.template = template
        self.size_class = size_class
        self.mode = mode
        self.only = only
        self.serial = next(_serials)
        self.parts = (*template.fills, *template.parts)
        constants = [address_of(data) for data in template.constants]
        load_together(template.kernels)
        kernels = [kernel.code.address for kernel in template.kernels]
        self._tables = template_tables(template, size_class, constants, kernels, only)
        head = [self.serial, mode, template.threads, template.checked, count_variables(self._tables)]
        for table in self._tables.values():
            head += (address_of(table), len(table))
        self._head = _words(head)
        self.address = address_of(self._head)


def template_tables(
    template: Template,
    size_class: SizeClass | None,
    constants: Sequence[int],
    kernels: Sequence[int],
    only: Sequence[int] | None = None,
) -> dict[TemplateWord, np.ndarray]:
    """A template's tables, in the order of its head, with its `constants` and `kernels` at these addresses."""
    sizes = template.sizes
    return {
        TemplateWord.FACTS: _words(_fact_rows(size_class, only) if size_class else []).reshape(-1, FactWord.WORDS),
        TemplateWord.CONSTANTS: _words(sizes.constants),
        TemplateWord.SIZE_PROGRAM: _words(
            [(_OPERATION_NUMBERS[name], left, right) for name, left, right in (*sizes.checks, *sizes.body)]
        ),
        TemplateWord.ARGUMENTS: _arguments(template, constants),
        TemplateWord.OPEN_WORDS: np.ascontiguousarray(template.open_words),
        TemplateWord.CALLS: _calls(template, kernels),
        TemplateWord.PARTS: _words([*[(PartKind.FILL, 0, 0)] * len(template.fills), *map(_part, template.parts)]),
        TemplateWord.OUTPUTS: _words([(TYPE_WORDS[dtype], *rest) for dtype, *rest in template.outputs]),
    }


def count_variables(tables: dict[TemplateWord, np.ndarray]) -> int:
    return int(np.count_nonzero(tables[TemplateWord.FACTS][:, FactWord.SLOT] >= 0))


def _words(rows: Sequence) -> np.ndarray:
    return np.array(rows, np.int64)


def _part(part: Segment | HostPart) -> tuple[int, ...]:
    return (PartKind.SEGMENT, *part) if isinstance(part, Segment) else (PartKind.HOST, 0, 0)


def _arguments(template: Template, constants: Sequence[int]) -> np.ndarray:
    words = template.words.copy()
    positions, numbers = template.constant_words.T
    words[positions] += _words(constants)[numbers]
    return words


def _calls(template: Template, kernels: Sequence[int]) -> np.ndarray:
    """A row (function, position, whether it flushes) for each call."""
    calls = np.empty((len(template.calls), 3), np.int64)
    calls[:, 0] = _words(kernels)[template.calls[:, 0]]
    calls[:, 1] = template.calls[:, 1]
    calls[:, 2] = template.call_flushes
    return calls


def _fact_rows(size_class: SizeClass, only: Sequence[int] | None) -> list[tuple[int, ...]]:
    """The class as `FactWord`s. Its spans come in the order of its variables."""
    operands = [*map(_input_facts, size_class.inputs), *map(_layout_facts, size_class.output_strides or ())]
    slots = count()
    rows: list[tuple[int, ...]] = []
    for operand, facts in enumerate(operands):
        for kind, index, other, wanted in facts:
            if isinstance(wanted, Span):
                slot = next(slots)
                low, high = (wanted.low, wanted.high) if only is None else (only[slot], only[slot])
                rows.append((kind, operand, index, other, low, high, slot))
            else:
                rows.append((kind, operand, index, other, wanted, wanted, -1))
    return rows


def _input_facts(port: PortClass) -> Iterator[_Fact]:
    """A fact may rely on those before it: the rank says where the strides lie, and the shape which elements exist."""
    yield FactKind.WORD, RegisterWord.TYPE, 0, TYPE_WORDS[port.dtype]
    yield FactKind.WORD, RegisterWord.RANK, 0, len(port.shape)
    for axis, size in enumerate(port.shape):
        yield FactKind.WORD, RegisterWord.SHAPE + axis, 0, size
    if port.values is None:
        yield from _layout_facts(port.strides)
        return
    values = port.values
    if isinstance(values, bytes):
        values = tuple(np.frombuffer(values, f"i{port.dtype.itemsize}").tolist())
    for index, value in enumerate(values):
        yield FactKind.ELEMENT, index, 0, value


def _layout_facts(strides: Strides) -> Iterator[_Fact]:
    yield FactKind.IS_ROW_MAJOR, 0, 0, strides is None
    for axis, stride in enumerate(strides or ()):
        yield (FactKind.GAP, axis, stride.axis, 0) if isinstance(stride, Around) else (FactKind.STRIDE, axis, 0, stride)


class LinkedSchedule:
    """`templates` is the address of the table `ScheduleWord.TEMPLATES`."""

    def __init__(self, schedule: Schedule, templates: int) -> None:
        self._tables = schedule_tables(schedule, [address_of(x) for x in schedule.constants])
        self._head = _words([*map(address_of, self._tables), templates, schedule.inputs, schedule.registers])
        self.address = address_of(self._head)


def schedule_tables(schedule: Schedule, addresses: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first three of a schedule's `ScheduleWord` tables, with its constants at these `addresses`."""
    results = set(schedule.results)
    operands: list[tuple[int, bool]] = []
    instructions = schedule.instructions.copy()
    for row in instructions:
        if row[0] == Opcode.RUN:
            unit = schedule.units[row[1]]
            row[2:5] = len(operands), len(unit.inputs), len(unit.outputs)
            operands += [(register, register in results) for register in (*unit.inputs, *unit.outputs)]
    constants = np.zeros((len(schedule.constants), RegisterWord.WORDS), np.int64)
    for row, x, address in zip(constants, schedule.constants, addresses):
        words = (TYPE_WORDS[x.dtype], x.ndim, address, 0, *x.shape, *x.strides)
        row[: len(words)] = words
    return instructions, _words(operands), constants
