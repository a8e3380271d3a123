"""Turns schedules and templates into plain data in the sections of a container, and back.

A document is a section of JSON, in which a list stands for a tuple. Every object has one key, which says what it is:

| Key | Value, in which a section is given by its number |
|---|---|
| The name of one of `RECORDS` | Its fields, in order |
| `same step` | The position of a `Step` among those earlier in the document |
| `array` | The section, the first element's offset, the shape, the strides in bytes, and the type |
| `packed` | The shape, the type, and the document of a template that writes the array to its one port |
| `kernel` | The name, the signature, and the section of the image |
| `host op` | A number that tells equal ops apart, the kind, the attributes by name, and the rest of a `HostOp` |
| `dtype`, `bytes`, `box` | A type's name; hexadecimal digits; the items of a sequence, or null for an empty optional |

Equal sections are stored once. Arrays are used where they lie.
"""

import ctypes
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.jit import Kernel, load_together
from tilewright.jit.image import Image
from tilewright.jit.signature import Signature
from tilewright.loading.container import Container
from tilewright.runtime.memory import allocate_lasting
from tilewright.runtime.plan import Plan
from tilewright.runtime.schedule import HostStep, Schedule, Scope, Unit
from tilewright.runtime.step import Step
from tilewright.runtime.template import HostPart, Place, Segment, Template
from tilewright.runtime.workspace import Workspaces
from tilewright.sizes.classes import Around, Classifier, PortClass, SizeClass, Span
from tilewright.sizes.program import SizeProgram
from tilewright.support import boxes
from tilewright.support.forking import imported
from tilewright.support.internals import address_of

RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(TensorInfo, Schedule, Unit, HostStep, Scope, Step),
        *(Template, Segment, HostPart, Place, SizeProgram),
        *(Classifier, SizeClass, PortClass, Span, Around),
    )
}
PackingsByArray = Mapping[int, tuple[np.ndarray, Template]]


class NotStoredError(Exception):
    """A file cannot hold something, or does not. The message names it."""


def field_names(record: Any) -> tuple[str, ...]:
    names: tuple[str, ...] = getattr(record, "_fields", ())
    return names or tuple(field.name for field in dataclasses.fields(record) if field.metadata.get("is_stored", True))


class _Document(NamedTuple):
    """A document that is being written."""

    packings: PackingsByArray
    steps: dict[int, int]
    """The position of each step so far, by its `id`."""


def spanned_bytes(x: np.ndarray) -> tuple[memoryview, int]:
    """The memory of an array, and its first element's offset there. Templates hold its strides, so its gaps count."""
    low, high = np.lib.array_utils.byte_bounds(x) if x.size else (address_of(x),) * 2
    return memoryview((ctypes.c_ubyte * (high - low)).from_address(low)).cast("B"), address_of(x) - low


class ArchiveWriter:
    def __init__(self) -> None:
        self.sections: list[memoryview] = []
        self._sections_by_hash: dict[int, int] = {}
        self._written: dict[int, tuple[object, Any]] = {}
        """Each array and kernel that has been added, with its JSON, by its `id`."""
        self._operators: dict[int, tuple[object, int]] = {}
        """Each host operator and its number, by its `id`. Templates that share a random op share its draws."""
        self.host_kinds: set[str] = set()

    def add_bytes(self, data: bytes | memoryview) -> int:
        """Add a section, whose memory must stay as it is, and give its number."""
        number = self._sections_by_hash.setdefault(imported("xxhash").xxh3_128_intdigest(data), len(self.sections))
        if number == len(self.sections):
            self.sections.append(memoryview(data))
        return number

    def add_document(self, value: object, packings: PackingsByArray | None = None) -> int:
        """Add a document, and give its section. A new array among `packings` is stored as the calls that pack it."""
        encoded = self._encoded(value, _Document(packings or {}, {}))
        return self.add_bytes(json.dumps(encoded, separators=(",", ":")).encode())

    def _encoded(self, part: Any, document: _Document) -> Any:
        kind = type(part)
        if part is None or isinstance(part, int | float | str):
            return part
        if kind in (tuple, list):
            return [self._encoded(item, document) for item in part]
        if kind is Step:
            if id(part) in document.steps:
                return {"same step": document.steps[id(part)]}
            document.steps[id(part)] = len(document.steps)
        if RECORDS.get(kind.__name__) is kind:
            return {kind.__name__: [self._encoded(getattr(part, name), document) for name in field_names(kind)]}
        return self._special(part, document)

    def _special(self, part: Any, document: _Document) -> Any:
        if isinstance(part, np.dtype):
            return {"dtype": part.name}
        if isinstance(part, bytes):
            return {"bytes": part.hex()}
        if isinstance(part, np.generic):
            return part.item()
        if isinstance(part, imported("tilewright.ops.host").HostOp):
            return {"host op": self._encoded((*self._operator(part.operator), part.subject, part.inputs), document)}
        if not isinstance(part, np.ndarray | Kernel):
            raise NotStoredError(f"a {type(part).__name__}")
        if isinstance(part, np.ndarray) and boxes.is_box(part):
            return {"box": self._encoded(tuple(boxes.items_of(part)), document) if boxes.has_element(part) else None}
        if id(part) not in self._written:
            self._written[id(part)] = part, self._add_data(part, document.packings)
        return self._written[id(part)][1]

    def _operator(self, operator: Any) -> tuple[int, str, list[tuple[str, Any]]]:
        kinds = [name for name, kind in imported("tilewright.ops").KINDS.items() if kind is type(operator)]
        if not kinds:
            raise NotStoredError(type(operator).__name__)
        _, number = self._operators.setdefault(id(operator), (operator, len(self._operators)))
        self.host_kinds.add(kinds[0])
        attributes = [(field.name, getattr(operator, field.name)) for field in operator.attribute_fields()]
        return number, kinds[0], attributes

    def _add_data(self, part: np.ndarray | Kernel, packings: PackingsByArray) -> Any:
        if isinstance(part, Kernel):
            return {"kernel": [part.name, part.signature.encoded().decode(), self.add_bytes(part.image.encoded())]}
        if id(part) in packings:
            return {"packed": [part.shape, part.dtype.name, self.add_document(packings[id(part)][1], packings)]}
        data, offset = spanned_bytes(part)
        return {"array": [self.add_bytes(data), offset, part.shape, part.strides, part.dtype.name]}


class ArchiveReader:
    """Reads the documents of one target. It packs weights in `workspaces`, on `threads`."""

    def __init__(self, container: Container, workspaces: Workspaces, threads: int) -> None:
        self._container = container
        self._workspaces = workspaces
        self._threads = threads
        self._kernels: dict[int, Kernel] = {}
        self._packed_arrays: dict[int, np.ndarray] = {}
        self._operators: dict[int, object] = {}

    def document(self, section: int) -> Any:
        steps: list[Step] = []

        def decoded(tagged: dict[str, Any]) -> Any:
            ((tag, facts),) = tagged.items()
            if tag == "same step":
                return steps[facts]
            if tag not in RECORDS:
                return _SPECIAL_READERS[tag](self, _as_tuples(facts))
            record = RECORDS[tag](*_as_tuples(facts))
            if tag == "Step":
                steps.append(record)
            return record

        return _as_tuples(json.loads(bytes(self._container.section(section)), object_hook=decoded))

    def template(self, section: int) -> Template:
        """A template, with its code loaded. Any number of threads can share its tasks."""
        template: Template = self.document(section)
        load_together(template.kernels)
        return dataclasses.replace(template, threads=self._threads)

    def _array(self, facts: tuple) -> np.ndarray:
        section, offset, shape, strides, dtype = facts
        if 0 in shape:
            return np.empty(shape, named_dtype(dtype))
        return np.ndarray(shape, named_dtype(dtype), self._container.section(section), offset, strides)

    def _packed(self, facts: tuple) -> np.ndarray:
        shape, dtype_name, section = facts
        if section not in self._packed_arrays:
            dtype = named_dtype(dtype_name)
            data = allocate_lasting(dtype.itemsize * int(np.prod(shape))).view(dtype).reshape(shape)
            with self._workspaces.borrowed() as workspace:
                Plan(self.template(section), 1).run([data], workspace)
            self._packed_arrays.setdefault(section, data)
        return self._packed_arrays[section]

    def _kernel(self, facts: tuple) -> Kernel:
        name, signature, section = facts
        if section not in self._kernels:
            image = Image.decoded(self._container.section(section))
            kernel = Kernel.from_image(name, Signature.decoded(signature), image)
            self._kernels.setdefault(section, kernel)
        return self._kernels[section]

    def _host_op(self, facts: tuple) -> object:
        number, kind, attributes, *rest = facts
        host_op = imported("tilewright.ops.host").HostOp
        try:
            # An op is made anew, so a random one draws new noise in each process.
            operator = imported("tilewright.ops").KINDS[kind](**dict(attributes))
        except (KeyError, TypeError):
            raise NotStoredError(f"the op {kind} in this release's form") from None
        return host_op(self._operators.setdefault(number, operator), *rest)


_SPECIAL_READERS: dict[str, Callable[[ArchiveReader, Any], object]] = {
    "array": ArchiveReader._array,
    "packed": ArchiveReader._packed,
    "kernel": ArchiveReader._kernel,
    "host op": ArchiveReader._host_op,
    "dtype": lambda _, name: named_dtype(name),
    "bytes": lambda _, digits: bytes.fromhex(digits),
    "box": lambda _, items: boxes.empty_optional() if items is None else boxes.as_sequence(items),
}


def _as_tuples(value: Any) -> Any:
    if type(value) is not list:
        return value
    return tuple([_as_tuples(item) if type(item) is list else item for item in value])
