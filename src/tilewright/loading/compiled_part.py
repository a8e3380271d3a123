"""The part of a `.tw` file that runs without the compiler: one schedule, and its templates for each target.

| Key of `compiled` | Value, in which a section or a document is given by its number |
|---|---|
| `layout` | What `layout()` gave. Nothing below can be read under another value. |
| `shapes` | For each sample that it was compiled for, the inputs' shapes by name. A range is a text, as in "32:640".  |
| `catalogue` | A document with the fields of `Catalogue` |
| `targets` | For each: its `name`, `triple`, `features` and `checked`, the `pool`'s images, and a `listing` |

A listing is a document with a row (unit, class, guards, forms) for each template. The guards are a document. The forms
are pairs (threads, document), and differ only in how many threads their work is divided for.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from enum import EnumType
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.jit import Status, Target
from tilewright.jit.image import Image
from tilewright.jit.target import baseline_beside
from tilewright.loading.archive import RECORDS, ArchiveReader, ArchiveWriter, NotStoredError, field_names
from tilewright.loading.container import Container
from tilewright.runtime import array
from tilewright.runtime.pool import PoolImages, pool_with
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.settings import Packings
from tilewright.runtime.template import Template
from tilewright.runtime.walker import pool_words, words
from tilewright.runtime.workspace import Workspaces
from tilewright.sizes.classes import SizeClass
from tilewright.sizes.program import SizeProgram

if TYPE_CHECKING:
    from tilewright.loading.translation import Translation
    from tilewright.ops.host import HostOp

# Raise this when stored data gets another meaning in a way that `layout` does not see: the encoding of a document or
# an image, the classes of sizes, the order of a tensor's words, or what the walker expects of an answer.
_LAYOUT_VERSION = 1

ShapesByName = dict[str, list[int | str]]


@cache
def layout() -> str:
    """Names the records of a file, and the words that its walker shares with Python. No other edit changes it."""
    enums = [value for module in (words, pool_words) for value in vars(module).values() if isinstance(value, EnumType)]
    numbers = {enum.__name__: [*enum.__members__.items()] for enum in (*enums, Status)}  # type: ignore[var-annotated]
    fields = {name: field_names(record) for name, record in RECORDS.items()}
    sizes = words.INSTRUCTION_WORDS, words.ITEM_BYTES_SHIFT, words.PLANS_KEPT, pool_words.LINE, pool_words.MAX_THREADS
    bases = array.ABSOLUTE, array.ARENA, array.WORDS, array.TABLES, array.FIRST_PORT, array.SCRATCH
    members = sorted((name, member, int(number)) for name, rows in numbers.items() for member, number in rows)
    facts = members, fields, sizes, bases, words.SIZE_OPERATIONS
    return f"{_LAYOUT_VERSION}.{zlib.crc32(repr(facts).encode()):08x}"


class Catalogue(NamedTuple):
    """What all the targets of a file share."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    defaults: tuple[tuple[int, TensorInfo], ...]
    schedule: Schedule
    host_ops: tuple[int | None, ...]
    """The document of each host step's `HostOp`, or None for one with a body, which needs the compiler."""


class Entry(NamedTuple):
    """A unit's template, in one form for each of some thread counts."""

    unit: int
    size_class: SizeClass
    forms: Sequence[Template]

    @property
    def guards(self) -> SizeProgram:
        return self.forms[0].sizes._replace(body=())


class TargetTemplates(NamedTuple):
    target: Target
    entries: Sequence[Entry]
    packings: Packings | None = None
    """The weights to store as the calls that pack them."""
    is_packed: bool = True
    """Whether those that ordinary runs read are stored packed nevertheless, so that a start only maps them."""


def write(
    archive: ArchiveWriter, translation: Translation, targets: Sequence[TargetTemplates], shapes: Sequence[ShapesByName]
) -> dict[str, Any]:
    """Add the compiled part to an archive, and give the value of `compiled`."""
    scheduled = translation.runner.units.scheduled
    host_ops = tuple(_add_host_op(archive, step.host_op) for step in scheduled.dynamic_steps)
    defaults = tuple(translation.defaults.items())
    catalogue = Catalogue(translation.inputs, translation.outputs, defaults, scheduled.schedule, host_ops)
    return {
        "layout": layout(),
        "shapes": shapes,
        "catalogue": archive.add_document(tuple(catalogue)),
        "targets": [_add_target(archive, each) for each in targets],
    }


def _add_host_op(archive: ArchiveWriter, host_op: HostOp) -> int | None:
    with contextlib.suppress(NotStoredError):
        return archive.add_document(host_op)
    return None


def _add_target(archive: ArchiveWriter, templates: TargetTemplates) -> dict[str, Any]:
    listing = []
    # An array keeps the form in which it is first added, so those that ordinary runs read come first.
    for entry in sorted(templates.entries, key=lambda entry: not entry.size_class.optimistic):
        is_packed = templates.is_packed and entry.size_class.optimistic
        packings = None if is_packed or templates.packings is None else templates.packings.by_array
        forms = [(form.threads, archive.add_document(form, packings)) for form in entry.forms]
        listing.append((entry.unit, entry.size_class, archive.add_document(entry.guards), forms))
    instructions = templates.target.instructions
    return {
        "name": instructions.name,
        "triple": instructions.triple,
        "features": sorted(instructions.features),
        "checked": templates.target.checked,
        "pool": [archive.add_bytes(image.encoded()) for image in PoolImages.of(baseline_beside(templates.target))],
        "listing": archive.add_document(listing),
    }


class CompiledPart:
    """One of a file's `targets`, which is `target` on this CPU. Each template is read when a run first needs it."""

    def __init__(self, container: Container, stored: dict[str, Any], target: Target, threads: int) -> None:
        self.target = target
        self._threads = threads
        images = PoolImages(*(Image.decoded(container.section(section)) for section in stored["pool"]))
        self.workspaces = Workspaces(pool=pool_with(images))
        self._reader = ArchiveReader(container, self.workspaces, threads)
        self.catalogue = Catalogue(*self._reader.document(container.contents["compiled"]["catalogue"]))
        self._documents: dict[int, Any] = {}
        self._listing: dict[tuple[int, SizeClass], list[tuple[int, dict[int, int]]]] = {}
        for unit, size_class, guards, forms in self._reader.document(stored["listing"]):
            self._listing.setdefault((unit, size_class), []).append((guards, dict(forms)))

    def template(self, unit: int, size_class: SizeClass, values: Sequence[int], reports: bool) -> Template:
        """The stored template that admits these values of the class's variables, as a machine's `lower` gives it."""
        for guards, forms in self._listing.get((unit, size_class), ()):
            if self._document(guards).evaluate(values) is not None:
                return self._best_form(forms)
        sizes = f" at the sizes {list(values)}" if values else ""
        raise NotStoredError(f"a plan for {size_class}{sizes}")

    def run_host_step(self, number: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
        section = self.catalogue.host_ops[number]
        if section is None:
            raise NotStoredError(f"a plan for the body of {self.catalogue.schedule.host_steps[number].step.title}")
        host_op: HostOp = self._document(section)
        return host_op.results(inputs)

    def entries(self) -> Iterator[Entry]:
        for (unit, size_class), rows in self._listing.items():
            yield from (Entry(unit, size_class, [self._best_form(forms)]) for _, forms in rows)

    def _best_form(self, forms: dict[int, int]) -> Template:
        """The form with the fewest tasks that are not too few for the threads."""
        return self._reader.template(forms[min((n for n in forms if n >= self._threads), default=max(forms))])

    def _document(self, section: int) -> Any:
        if section not in self._documents:
            self._documents.setdefault(section, self._reader.document(section))
        return self._documents[section]
