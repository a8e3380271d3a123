"""How torch.compile uses the weight store: an entry lasts while a module's weights live and stay the same."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch

from tilewright.routines.fingerprint import Fingerprinter
from tilewright.runtime.threads import resolve_threads
from tilewright.runtime.weight_store import Budget, Discard, StoreEntry, WeightStore
from tilewright.runtime.workspace import Workspaces

Packed = TypeVar("Packed")
_StateReader = Callable[[Sequence[torch.Tensor]], object]
"""Gives a value that changes when the weights do."""

# Entries go when their weights do, so this only has to exceed the number of live modules that share one graph.
_MOST_MODULES = 256

_stores: "weakref.WeakSet[WeightStore]" = weakref.WeakSet()


def refresh() -> None:
    """Make every compiled model pack its weights again at its next call. Only `frozen` models need this."""
    for store in list(_stores):
        store.entries.clear()


class WatchedWeights(StoreEntry, Generic[Packed]):
    """The result of `pack(weights)`, which must not keep the weights' memory alive.

    Each lookup reads all the weights' bytes. If they are `frozen`, it reads only torch's counts of their edits.
    """

    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        discard: Discard,
        pack: Callable[[Sequence[torch.Tensor]], Packed],
        frozen: bool,
        workspaces: Workspaces,
    ) -> None:
        # The entry goes with any of its storages, so a reused address cannot find it.
        self._watchers = [weakref.ref(x.untyped_storage(), discard) for x in weights]
        self._read_state = _versions if frozen else _fingerprint_reader(weights, workspaces)
        # The state is read first, so that an edit during packing is seen by the next call.
        self._state = self._read_state(weights)
        self.packed = pack(weights)

    def is_current(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._read_state(weights) == self._state


def module_store() -> WeightStore[torch.Tensor, WatchedWeights]:
    """A store for one partition. It gets an entry for each module: Dynamo runs all of a class through one graph."""
    store = WeightStore[torch.Tensor, WatchedWeights](_placement, Budget(_MOST_MODULES))
    _stores.add(store)
    return store


def _placement(x: torch.Tensor) -> Hashable:
    # Dynamo does not guard on a parameter's layout while Inductor's freezing is on.
    return x.data_ptr(), x.shape, x.stride()


def _fingerprint_reader(tensors: Sequence[torch.Tensor], workspaces: Workspaces) -> _StateReader:
    """A reader that hashes the tensors' bytes. It holds only their addresses, which are in their entry's key."""
    fingerprinter = Fingerprinter(map(_addresses_of, tensors), workspaces)
    return lambda _: fingerprinter.read(resolve_threads(torch.get_num_threads()))


def _addresses_of(x: torch.Tensor) -> range:
    """The addresses from the tensor's first byte to its last, with any gaps. No stride is negative in torch."""
    last_element = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return range(x.data_ptr(), x.data_ptr() + (last_element + 1) * x.element_size())


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:
        # A tensor that was made in inference mode has none.
        return [-1 if x.is_inference() else x._version for x in tensors]
