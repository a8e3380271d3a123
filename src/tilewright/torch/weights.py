"""Keeps what was packed from a module's weights for as long as they stay the same."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from tilewright.torch.tensors import shared_array

Packed = TypeVar("Packed")

# Entries go when their weights do, so this only has to exceed the number of live modules that share one graph.
_MOST_MODULES = 256
# A tensor's samples are picked among this many elements: enough to hold a weight that 99% pruning has left.
_CANDIDATES = 1024
_PRIME = 2_654_435_761

_caches: "weakref.WeakSet[WeightCache]" = weakref.WeakSet()


def refresh() -> None:
    """Make every compiled model pack its weights again at its next call. Nothing is compiled again."""
    for cache in list(_caches):
        cache.clear()


class _Samples:
    """Reads a few elements of each of some float32 tensors, all in one NumPy call.

    torch counts no new version for an edit through `.data`, or for a batch norm's update of its statistics. Those
    change nearly every element, so a few give them away. The tensors must be alive, and where they were, at each read.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses = np.concatenate([_sampled_addresses(x) for x in tensors])
        first = int(addresses.min())
        self._bytes = ((addresses - first)[:, None] + np.arange(4)).reshape(-1)
        span = (int(self._bytes.max()) + 1,)
        self.__array_interface__ = {"version": 3, "data": (first, True), "typestr": "|u1", "shape": span}

    def read(self) -> bytes:
        return np.asarray(self).take(self._bytes).tobytes()


def _sampled_addresses(x: torch.Tensor) -> np.ndarray:
    """Only four, because each is a cache miss in every call, and ResNet-50 has 267 tensors.

    Scaling leaves zeros as they are, clipping changes only the largest weights, and pruning only the smallest.
    """
    values = np.atleast_1d(shared_array(x))
    # A prime step, unlike an even spacing, does not keep falling on one tap or one channel.
    numbers = np.arange(min(values.size, _CANDIDATES), dtype=np.int64) * _PRIME % values.size
    sizes = np.abs(values[np.unravel_index(numbers, values.shape)])
    picked = [0, values.size - 1, numbers[sizes.argmax()], numbers[np.where(sizes > 0, sizes, np.inf).argmin()]]
    return x.data_ptr() + x.element_size() * np.dot(x.stride() or (1,), np.unravel_index(picked, values.shape))


class _Copies:
    """Whole copies of the tensors that were made in inference mode. torch counts no edit of those at all."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._copies = {number: bytearray(_memory_of(x)) for number, x in enumerate(tensors) if x.is_inference()}

    def match(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(copy == _memory_of(tensors[number]) for number, copy in self._copies.items())


def _memory_of(x: torch.Tensor) -> memoryview:
    return shared_array(x).ravel("K").data


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:
        # A tensor that was made in inference mode has none.
        return [-1 if x.is_inference() else x._version for x in tensors]


class _Entry(NamedTuple, Generic[Packed]):
    packed: Packed
    versions: list[int]
    samples: _Samples
    values: bytes
    copies: _Copies
    watchers: list[weakref.ref]

    def is_current(self, tensors: Sequence[torch.Tensor], versions: list[int]) -> bool:
        return self.versions == versions and self.samples.read() == self.values and self.copies.match(tensors)


class WeightCache(Generic[Packed]):
    """One entry for each set of tensors: Dynamo runs all instances of a class through one graph."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], _Entry[Packed]] = {}
        _caches.add(self)

    def find(self, tensors: Sequence[torch.Tensor], pack: Callable[[Sequence[torch.Tensor]], Packed]) -> Packed:
        """`pack(tensors)`, which must not keep their memory alive."""
        key, versions = tuple([x.data_ptr() for x in tensors]), _versions(tensors)
        entries = self._entries
        entry = entries.get(key)
        if entry is not None and entry.is_current(tensors, versions):
            return entry.packed
        # The old weights go first, so that the two sets never exist together.
        del entry
        entries.pop(key, None)
        if len(entries) >= _MOST_MODULES:
            entries.pop(list(entries)[0], None)
        # An entry goes with any of its storages, so a reused address cannot find it.
        watchers = [weakref.ref(x.untyped_storage(), lambda _: entries.pop(key, None)) for x in tensors]
        samples = _Samples(tensors)
        values, copies = samples.read(), _Copies(tensors)
        entries[key] = entry = _Entry(pack(tensors), versions, samples, values, copies, watchers)
        return entry.packed

    def clear(self) -> None:
        self._entries.clear()
