"""One target's schedule and templates, as the records of `runtime/linking.py` with each address left as an offset."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.exporting.code import Section
from tilewright.exporting.weights import Weights
from tilewright.exporting.words import BASE_BITS, Base
from tilewright.jit.image import ALIGNMENT
from tilewright.loading.compiled_part import Entry, TargetTemplates
from tilewright.runtime.linking import count_variables, schedule_tables, template_tables
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.step import Step
from tilewright.runtime.template import HostPart, Template
from tilewright.runtime.walker.words import Mode, PartKind, RegisterWord, TemplateWord
from tilewright.sizes.classes import Classifier, SizeClass
from tilewright.sizes.rounding import round_up

# A cache line of Apple's chips.
_PACKED_ALIGNMENT = 2 * ALIGNMENT
_PACKING_SCHEDULE = Schedule.of_one_unit(Classifier((None,)), 1, 0)


class Word(NamedTuple):
    """A word to which `open` adds a base."""

    base: Base
    offset: int


class _Packing(NamedTuple):
    destination: Word
    records: list[Word]
    """The `PackingWord` records that make it: first those of any packed arrays that it is made from."""


def refuse_host_steps(steps: Iterable[Step]) -> None:
    if titles := list(dict.fromkeys(step.title for step in steps)):
        raise UnsupportedError(
            f"The model cannot be exported, because a C library cannot run what runs in NumPy: {', '.join(titles)}. "
            "Cut the model before that, and do the rest in your program."
        )


class Records:
    """Adds the kernels to `section` and the constants to `weights`. Equal records are stored once."""

    def __init__(self, schedule: Schedule, templates: TargetTemplates, section: Section, weights: Weights) -> None:
        self.word_count = 0
        self.packed_bytes = 0
        self._schedule = schedule
        self._entries = templates.entries
        self._packing_templates = templates.packings.by_array if templates.packings else {}
        self._section = section
        self._weights = weights
        self._parts: list[bytes] = []
        self._offsets: dict[bytes, int] = {}
        self._packings: dict[int, _Packing] = {}
        self._linked: dict[Template, Word] = {}
        self._serials = count(1)

    def add_root(self, threads: int) -> None:
        """Add all that runs on so many threads need, and last their `RootWord` record."""
        listings: list[list[Word]] = [[] for _ in self._schedule.units]
        # As in Python, the newest template is tried first.
        for entry in reversed(self._entries):
            template = _form_for(entry, threads)
            if template not in self._linked:
                mode = 0 if entry.size_class.optimistic else Mode.DIRECT_SUMS
                self._linked[template] = self._add_template(template, entry.size_class, mode)
            listings[entry.unit].append(self._linked[template])
        root = [self._add_schedule(self._schedule, listings), self._add(self._schedule.results)]
        self._add(root, is_shared=False)

    def stream(self) -> bytes:
        return b"".join(self._parts)

    def _add_schedule(self, schedule: Schedule, listings: Sequence[Sequence[Word]]) -> Word:
        offsets = [self._weights.offset_of(x) for x in schedule.constants]
        instructions, operands, constants = schedule_tables(schedule, offsets)
        bases = np.zeros_like(constants)
        bases[:, RegisterWord.ADDRESS] = Base.WEIGHTS
        tables = [self._add_table(instructions), self._add_table(operands), self._add_table(constants, bases)]
        templates = self._add([self._add([len(listing), *listing]) for listing in listings])
        return self._add([*tables, templates, schedule.inputs, schedule.registers])

    def _add_template(self, template: Template, size_class: SizeClass | None, mode: int) -> Word:
        refuse_host_steps(part.step for part in (*template.fills, *template.parts) if isinstance(part, HostPart))
        constants = list(map(self._place_of, template.constants))
        kernels = [self._section.add_kernel(kernel.image) for kernel in template.kernels]
        tables = template_tables(template, size_class, [each.offset for each in constants], kernels)
        packings = self._packings_for(template)
        if packings and size_class is not None:
            # A fill asks the host once for each new plan, so weights are packed only for templates that run.
            tables[TemplateWord.PARTS] = np.vstack([(PartKind.FILL, 0, 0), tables[TemplateWord.PARTS].reshape(-1, 3)])
        bases = {word: np.zeros_like(table) for word, table in tables.items()}
        positions, numbers = template.constant_words.T
        bases[TemplateWord.ARGUMENTS][positions] = np.array([each.base for each in constants], np.int64)[numbers]
        bases[TemplateWord.CALLS][:, 0] = Base.LIBRARY
        threads = Word(Base.THREADS, 0)
        head: list[int | Word] = [next(self._serials), mode, threads, template.checked, count_variables(tables)]
        for word, table in tables.items():
            head += (self._add_table(table, bases[word]), len(table))
        return self._add([*head, self._add(packings), len(packings)])

    def _place_of(self, constant: np.ndarray) -> Word:
        if id(constant) in self._packing_templates:
            return self._packing(constant).destination
        return Word(Base.WEIGHTS, self._weights.offset_of(constant))

    def _packings_for(self, template: Template) -> list[Word]:
        packed = [x for x in template.constants if id(x) in self._packing_templates]
        return list(dict.fromkeys(record for x in packed for record in self._packing(x).records))

    def _packing(self, packed: np.ndarray) -> _Packing:
        if id(packed) not in self._packings:
            _, template = self._packing_templates[id(packed)]
            schedule = self._add_schedule(_PACKING_SCHEDULE, [[self._add_template(template, None, Mode.DIRECT_SUMS)]])
            destination = Word(Base.PACKED, self.packed_bytes)
            self.packed_bytes += round_up(packed.nbytes, _PACKED_ALIGNMENT)
            record = self._add([0, destination, schedule], is_shared=False)
            self._packings[id(packed)] = _Packing(destination, [*self._packings_for(template), record])
        return self._packings[id(packed)]

    def _add(self, record: Sequence[int | Word], is_shared: bool = True) -> Word:
        words = [word if isinstance(word, Word) else (Base.NONE, word) for word in record]
        bases, values = np.array(words, np.int64).reshape(-1, 2).T
        return self._add_table(values, bases, is_shared)

    def _add_table(self, values: np.ndarray, bases: np.ndarray | None = None, is_shared: bool = True) -> Word:
        part = encoded(values.ravel(), np.zeros(values.size, np.int64) if bases is None else bases.ravel())
        if is_shared and part in self._offsets:
            return Word(Base.RECORDS, self._offsets[part])
        offset = 8 * self.word_count
        if is_shared:
            self._offsets[part] = offset
        self._parts.append(part)
        self.word_count += values.size
        return Word(Base.RECORDS, offset)


def _form_for(entry: Entry, threads: int) -> Template:
    return next((form for form in entry.forms if form.threads == threads), entry.forms[0])


def encoded(values: np.ndarray, bases: np.ndarray) -> bytes:
    """Words as a part of a stream, which `BASE_BITS` describes."""
    zigzag = (values << 1 ^ values >> 63).view(np.uint64)
    rest = zigzag[:, None] >> np.arange(7 - BASE_BITS, 64, 7, dtype=np.uint64)
    digits = np.column_stack([zigzag << BASE_BITS | bases.astype(np.uint64), rest]).astype(np.uint8) & 0x7F
    goes_on = rest > 0
    digits[:, :-1] |= goes_on.astype(np.uint8) << 7
    return bytes(digits[np.column_stack([np.ones(len(values), bool), goes_on])].tobytes())
