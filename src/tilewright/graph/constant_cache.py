"""Keeps what has been made from constant inputs, such as packed weights, within one capacity for the process."""

import numbers
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.compiler.executable import Executable
from tilewright.errors import InvalidArgumentError
from tilewright.jit import engine
from tilewright.runtime.plan import Plan
from tilewright.support.internals import address_of

# Roughly what an entry's plans weigh. It bounds the number of entries whose constants are tiny.
_ENTRY_BYTES = 1 << 18

# Room for VGG-16's 530 MB of weights, the most of any common CNN, with their packed forms.
_capacity = 2 << 30
_recent: OrderedDict["weakref.ref[Packed]", None] = OrderedDict()
"""Least recently used first. An entry belongs to its partition, and leaves here when that is dropped."""


@dataclass(eq=False)
class Packed:
    """A program with one set of constant buffers in it."""

    executable: Executable
    buffers: Sequence[np.ndarray]
    """While these live, nothing else can take their addresses."""
    key: Hashable
    owner: "weakref.ref[ConstantCache]"
    size: int = _ENTRY_BYTES
    last_plan: Plan | None = None


class ConstantCache:
    """One compiled partition's share of the cache."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Packed] = {}

    def find(self, buffers: Sequence[np.ndarray], build: Callable[[Sequence[np.ndarray]], Executable]) -> Packed:
        key = tuple([(address_of(x), x.shape, x.strides) for x in buffers])
        try:
            entry = self.entries[key]
            _recent.move_to_end(weakref.ref(entry))
        except KeyError:
            # The compiler's lock is the one that a fork waits for.
            with engine.lock:
                entry = self.entries.get(key) or Packed(build(buffers), buffers, key, weakref.ref(self))
                self.entries[key] = entry
                _recent[weakref.ref(entry)] = None
                _trim()
        return entry

    def weigh(self, entry: Packed, plan: Plan) -> None:
        """Count what a run has packed. Only a new plan packs anything."""
        if plan is not entry.last_plan:
            # A buffer that was folded or widened is no longer in the program, but is still held.
            in_program = set(map(id, entry.executable.program.constants.values()))
            replaced = sum(x.nbytes for x in entry.buffers if id(x) not in in_program)
            entry.last_plan = plan
            size = _ENTRY_BYTES + replaced + entry.executable.constant_bytes()
            if size != entry.size:
                entry.size = size
                _trim()


def set_constant_cache_capacity(capacity: int) -> int:
    """Set the bytes that constant inputs and their packed forms may take in all, and return the previous capacity."""
    global _capacity
    if not isinstance(capacity, numbers.Integral) or capacity < 0:
        raise InvalidArgumentError(f"capacity is {capacity!r}, but must be a number of bytes.")
    previous = _capacity
    _capacity = int(capacity)
    _trim()
    return previous


def _trim() -> None:
    with engine.lock:
        total = 0
        for reference in reversed(list(_recent)):
            entry = reference()
            if entry is not None and total + entry.size <= _capacity:
                total += entry.size
                continue
            del _recent[reference]
            if entry is not None and (owner := entry.owner()) is not None:
                owner.entries.pop(entry.key, None)
