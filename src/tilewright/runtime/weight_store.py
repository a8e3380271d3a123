"""Keeps packed weights by the addresses of the tensors that they were packed from.

An address can be reused, and the memory at it edited. Each interface guards against that in its `StoreEntry`.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from tilewright.jit import engine


class StoreEntry:
    """What was packed from one set of weights."""

    cost = 1
    """The entry's share of its `Budget`."""

    def is_current(self, weights: Sequence[Any]) -> bool:
        """Whether the weights still hold what was packed from them."""
        return True


_Entry = TypeVar("_Entry", bound=StoreEntry)
_Weight = TypeVar("_Weight")
Discard = Callable[..., None]
"""Takes one entry out of its store. It ignores its arguments, so that it can be a weak reference's callback."""


class Budget:
    """A limit on the total cost of the entries in some stores. The least recently used entries go first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._recent: OrderedDict[weakref.ref[StoreEntry], Discard] = OrderedDict()
        """Least recently used first. The references are weak, so that entries are freed with their store."""

    def add(self, entry: StoreEntry, discard: Discard) -> None:
        self._recent[weakref.ref(entry)] = discard
        self.trim()

    def mark_used(self, entry: StoreEntry) -> None:
        try:
            self._recent.move_to_end(weakref.ref(entry))
        except KeyError:
            return  # Another thread has just evicted the entry, or is still adding it.

    def trim(self) -> None:
        """Evict the entries that do not fit. Call this after changing the capacity, or an entry's cost."""
        with engine.lock:
            total = 0
            for reference in reversed(list(self._recent)):
                entry = reference()
                if entry is None:
                    del self._recent[reference]
                elif total + entry.cost <= self.capacity:
                    total += entry.cost
                else:
                    self._recent.pop(reference)()


class WeightStore(Generic[_Weight, _Entry]):
    """An entry for each set of weights that a program has run with. `placement` gives a weight's address and layout."""

    def __init__(self, placement: Callable[[_Weight], Hashable], budget: Budget) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        self._placement = placement
        self._budget = budget

    def find(self, weights: Sequence[_Weight], pack: Callable[[Sequence[_Weight], Discard], _Entry]) -> _Entry:
        """The entry for these weights. `pack` makes it if there is none, or if the weights have changed."""
        key = tuple(map(self._placement, weights))
        entry = self._current(key, weights)
        if entry is not None:
            return entry
        # The compiler's lock is the one that a fork waits for.
        with engine.lock:
            entry = self._current(key, weights)
            if entry is None:
                discard = self._discarder(key)
                entry = self.entries[key] = pack(weights, discard)
                self._budget.add(entry, discard)
        return entry

    def _current(self, key: Hashable, weights: Sequence[_Weight]) -> _Entry | None:
        entry = self.entries.get(key)
        if entry is None:
            return None
        if not entry.is_current(weights):
            # The old packed weights go before the new ones are made, so that the two never exist together.
            self.entries.pop(key, None)
            return None
        self._budget.mark_used(entry)
        return entry

    def _discarder(self, key: Hashable) -> Discard:
        reference = weakref.ref(self)

        def discard(*_: object) -> None:
            if (store := reference()) is not None:
                store.entries.pop(key, None)

        return discard
