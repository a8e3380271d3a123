"""Turns objects that hold kernels and constants, such as templates, into sections of a container, and back.

The objects are pickled, so only the build that wrote them reads them. Each constant becomes a section of its own,
which is used where it lies.
"""

import ctypes
import io
import pickle
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.jit import Kernel, Target
from tilewright.jit.cache import Supply
from tilewright.jit.image import Image
from tilewright.loading.container import Container
from tilewright.support import forking
from tilewright.support.internals import address_of


class ArchiveWriter:
    """Collects sections. Memory that is added twice becomes one section."""

    def __init__(self) -> None:
        self.sections: list[memoryview] = []
        self.cache_entries: dict[str, int] = {}
        """The section of each entry of the kernel cache."""
        self._numbers: dict[tuple[int, int], int] = {}
        self._owners: list[np.ndarray] = []
        self._random_ops: dict[int, int] = {}
        """A number for each random op, by its id. Templates that share an op must share its sequence of draws."""

    def add_bytes(self, data: bytes | memoryview) -> int:
        """Add a section, and give its number."""
        return self._add_memory(np.frombuffer(data, np.uint8))[0]

    def add_kernel(self, kernel: Kernel) -> None:
        for name, content in kernel.cache_entries().items():
            if name not in self.cache_entries:
                self.cache_entries[name] = self.add_bytes(content)

    def add_object(self, value: object, constants: Iterable[np.ndarray] = ()) -> int:
        """Pickle `value` into a section, and give its number. Each of `constants` gets a section of its own."""
        apart = set(map(id, constants))

        def reference(part: Any) -> tuple | None:
            if isinstance(part, Kernel):
                self.add_kernel(part)
                return "kernel", part.name, part.signature
            if isinstance(part, np.ndarray) and id(part) in apart and part.size:
                return "constant", *self._add_memory(part), part.shape, part.strides, part.dtype
            if getattr(type(part), "is_random", False):
                # An op's generator is left out, or else every process that loads the file would draw the same noise.
                attributes = {field.name: getattr(part, field.name) for field in fields(part)}
                number = self._random_ops.setdefault(id(part), len(self._random_ops))
                return "random op", number, type(part), attributes
            return None

        pickler = pickle.Pickler(stream := io.BytesIO(), 5)
        pickler.persistent_id = reference  # type: ignore[method-assign]
        pickler.dump(value)
        return self.add_bytes(stream.getvalue())

    def _add_memory(self, array: np.ndarray) -> tuple[int, int]:
        """Add all the memory that `array` spans, gaps included. Give the section, and the first element's offset."""
        low, high = byte_bounds(array) if array.size else (address_of(array),) * 2
        if (low, high) not in self._numbers:
            self._numbers[low, high] = len(self.sections)
            self.sections.append(memoryview((ctypes.c_ubyte * (high - low)).from_address(low)).cast("B"))
            self._owners.append(array)
        return self._numbers[low, high], address_of(array) - low


class ArchiveReader:
    def __init__(self, container: Container, supply: Supply, target: Target) -> None:
        self._container = container
        self._supply = supply
        self._target = target
        self._kernels: dict[str, Kernel] = {}
        self._random_ops: dict[int, object] = {}

    def object_at(self, section: int) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(self._container.section(section)))
        unpickler.persistent_load = self._resolve  # type: ignore[method-assign]
        # A host step imports the module of its op.
        with forking.lock:
            return unpickler.load()

    def _resolve(self, reference: tuple) -> object:
        kind, *facts = reference
        if kind == "constant":
            section, offset, shape, strides, dtype = facts
            return np.ndarray(shape, dtype, self._container.section(section), offset, strides)
        if kind == "random op":
            number, operator_class, attributes = facts
            return self._random_ops.setdefault(number, operator_class(**attributes))
        name, signature = facts
        image = Image.decoded(self._supply.entries[signature.code_entry])
        kernel = Kernel.from_image(name, self._target.instructions, signature, image)
        return self._kernels.setdefault(signature.digest, kernel)
