"""How the graph API uses the weight store: entries keep their buffers alive, within one capacity for the process."""

import numbers
from collections.abc import Hashable, Sequence

import numpy as np

from tilewright.compiler.executable import Executable
from tilewright.errors import InvalidArgumentError
from tilewright.runtime.weight_store import Budget, StoreEntry, WeightStore
from tilewright.support.internals import address_of

# Roughly what an entry's plans weigh. It bounds the number of entries whose constants are tiny.
_ENTRY_BYTES = 1 << 18

# Room for VGG-16's 530 MB of weights, the most of any common CNN, with their packed forms.
_budget = Budget(2 << 30)


class PackedConstants(StoreEntry):
    """A program with one set of constant buffers in it. Its cost is in bytes."""

    cost = _ENTRY_BYTES

    def __init__(self, executable: Executable, buffers: Sequence[np.ndarray]) -> None:
        self.executable = executable
        self._buffers = buffers
        """While the buffers live, nothing else can take their addresses."""
        self._weighed_in = executable.templates.epoch

    def weigh(self) -> None:
        """Count what the last run has packed. Only a new template packs anything, and it starts a new epoch."""
        if self._weighed_in is self.executable.templates.epoch:
            return
        self._weighed_in = self.executable.templates.epoch
        # A buffer that was folded or widened is no longer in the program, but is still held.
        in_program = set(map(id, self.executable.program.constants.values()))
        replaced = sum(x.nbytes for x in self._buffers if id(x) not in in_program)
        cost = _ENTRY_BYTES + replaced + self.executable.builder.constant_bytes()
        if cost != self.cost:
            self.cost = cost
            _budget.trim()


def constant_store() -> WeightStore[np.ndarray, PackedConstants]:
    """A store for one compiled partition."""
    return WeightStore(_placement, _budget)


def set_constant_cache_capacity(capacity: int) -> int:
    """Set the bytes that constant inputs and their packed forms may take in all, and return the previous capacity."""
    if not isinstance(capacity, numbers.Integral) or capacity < 0:
        raise InvalidArgumentError(f"capacity is {capacity!r}, but must be a number of bytes.")
    previous = _budget.capacity
    _budget.capacity = int(capacity)
    _budget.trim()
    return previous


def _placement(x: np.ndarray) -> Hashable:
    return address_of(x), x.shape, x.strides
