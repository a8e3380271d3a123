"""Keeps what was packed from a module's weights for as long as they stay the same."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from tilewright.routines.fingerprint import Fingerprinter
from tilewright.runtime.plan import Workspaces
from tilewright.runtime.threads import resolve_threads

Packed = TypeVar("Packed")
_StateReader = Callable[[Sequence[torch.Tensor]], object]
"""Gives a value that changes when the weights do."""

# Entries go when their weights do, so this only has to exceed the number of live modules that share one graph.
_MOST_MODULES = 256

_caches: "weakref.WeakSet[WeightCache]" = weakref.WeakSet()


def refresh() -> None:
    """Make every compiled model pack its weights again at its next call. Only `frozen` models need this."""
    for cache in list(_caches):
        cache.clear()


class _Entry(NamedTuple, Generic[Packed]):
    packed: Packed
    read_state: _StateReader
    state: object
    """What `read_state` gave before the weights were packed."""
    watchers: list[weakref.ref]


class WeightCache(Generic[Packed]):
    """One entry for each set of tensors: Dynamo runs all instances of a class through one graph.

    Each lookup reads all the tensors' bytes. If they are `frozen`, it reads only torch's counts of their edits.
    """

    def __init__(self, frozen: bool, workspaces: Workspaces) -> None:
        self._frozen = frozen
        self._workspaces = workspaces
        self._entries: dict[Hashable, _Entry[Packed]] = {}
        _caches.add(self)

    def find(self, tensors: Sequence[torch.Tensor], pack: Callable[[Sequence[torch.Tensor]], Packed]) -> Packed:
        """`pack(tensors)`, which must not keep their memory alive."""
        # Dynamo does not guard on a parameter's layout while Inductor's freezing is on.
        key = tuple([(x.data_ptr(), x.shape, x.stride()) for x in tensors])
        entries = self._entries
        entry = entries.get(key)
        if entry is not None and entry.read_state(tensors) == entry.state:
            return entry.packed
        # The old weights go first, so that the two sets never exist together.
        del entry
        entries.pop(key, None)
        if len(entries) >= _MOST_MODULES:
            entries.pop(list(entries)[0], None)
        # An entry goes with any of its storages, so a reused address cannot find it.
        watchers = [weakref.ref(x.untyped_storage(), lambda _: entries.pop(key, None)) for x in tensors]
        read_state = _versions if self._frozen else _fingerprint_reader(tensors, self._workspaces)
        state = read_state(tensors)
        entries[key] = entry = _Entry(pack(tensors), read_state, state, watchers)
        return entry.packed

    def clear(self) -> None:
        self._entries.clear()


def _fingerprint_reader(tensors: Sequence[torch.Tensor], workspaces: Workspaces) -> _StateReader:
    """It holds only the tensors' addresses, which are in their entry's key."""
    fingerprinter = Fingerprinter(map(_addresses_of, tensors), workspaces)
    return lambda _: fingerprinter.read(resolve_threads(torch.get_num_threads()))


def _addresses_of(x: torch.Tensor) -> range:
    """From the tensor's first byte to its last, with any gaps. No stride is negative in torch."""
    last_element = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return range(x.data_ptr(), x.data_ptr() + (last_element + 1) * x.element_size())


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:
        # A tensor that was made in inference mode has none.
        return [-1 if x.is_inference() else x._version for x in tensors]
