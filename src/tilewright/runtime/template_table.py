"""The templates of each unit of a schedule. The walker reads them with no lock, while other threads add to them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tilewright.jit.engine import unmap_compiler
from tilewright.runtime.linking import LinkedTemplate
from tilewright.runtime.memory import address_of
from tilewright.runtime.template import Template
from tilewright.runtime.walker.words import Mode
from tilewright.sizes.classes import SizeClass

# A unit's oldest templates are dropped once it has so many, and they also hold so many words. They share all weights.
_MOST_TEMPLATES = 128
_MOST_WORDS = 1 << 19

Lower = Callable[[int, SizeClass, Sequence[int], bool], Template]
"""Makes a template of a unit that admits these variables. The flag asks for the figures that `explain` shows."""


class _Listing(NamedTuple):
    """One unit's templates, newest first. It is replaced whole, and never changed."""

    templates: tuple[LinkedTemplate, ...]
    words: np.ndarray

    @classmethod
    def of(cls, templates: Sequence[LinkedTemplate]) -> _Listing:
        return cls(tuple(templates), np.array([len(templates), *(each.address for each in templates)], np.int64))


_EMPTY = _Listing.of(())


class Epoch:
    """A run holds the epoch in which it starts, and so keeps alive every listing that is replaced after that."""

    __slots__ = ("listings", "next")

    def __init__(self) -> None:
        self.listings: list[_Listing] = []
        self.next: Epoch | None = None


class TemplateTable:
    """A thread waits only for one that is lowering the same class of the same unit."""

    def __init__(self, units: int, lower: Lower) -> None:
        self._lower = lower
        self._listings = [_EMPTY] * units
        self._addresses = np.full(units, address_of(_EMPTY.words), np.int64)
        self.address = address_of(self._addresses)
        self.epoch = Epoch()
        self.by_address: WeakValueDictionary[int, LinkedTemplate] = WeakValueDictionary()
        self._locks: dict[Hashable, threading.RLock] = {}

    def templates(self, unit: int) -> Sequence[LinkedTemplate]:
        return self._listings[unit].templates

    def listing_address(self, unit: int) -> int:
        return int(self._addresses[unit])

    def provide(self, unit: int, size_class: SizeClass, variables: Sequence[int], mode: int) -> LinkedTemplate:
        """A template that admits these variables. If none is listed, `lower` gives one."""
        key = (unit, size_class)
        with self._lock(key):
            try:
                return self._listed(unit, size_class, variables, mode) or self._new(unit, size_class, variables, mode)
            finally:
                self._locks.pop((os.getpid(), key), None)

    def add(self, unit: int, linked: LinkedTemplate) -> None:
        with self._lock(None):
            old = self._listings[unit]
            templates = [linked, *old.templates]
            if len(templates) > _MOST_TEMPLATES and sum(len(each.template.words) for each in templates) > _MOST_WORDS:
                templates.pop()
            new = _Listing.of(templates)
            self.by_address[linked.address] = linked
            address = address_of(new.words)
            # In this order, whenever Ctrl-C comes, the listing at the address is alive.
            self.epoch.listings += (old, new)
            self.epoch.next = Epoch()
            self._listings[unit] = new
            self._addresses[unit] = address
            self.epoch = self.epoch.next

    def _lock(self, key: Hashable) -> threading.RLock:
        # A forked child must not wait for a thread that it has not inherited, so each process has its own locks.
        return self._locks.setdefault((os.getpid(), key), threading.RLock())

    def _listed(self, unit: int, size_class: SizeClass, variables: Sequence[int], mode: int) -> LinkedTemplate | None:
        for linked in self.templates(unit):
            is_alike = linked.mode == mode and linked.size_class == size_class and linked.only in (None, variables)
            if is_alike and linked.template.sizes.evaluate(variables) is not None:
                return linked
        return None

    def _new(self, unit: int, size_class: SizeClass, variables: Sequence[int], mode: int) -> LinkedTemplate:
        reports = bool(mode & Mode.REPORTS)
        template = self._lower(unit, size_class, variables, reports)
        # The figures of a report hold only for the sizes that it was made at.
        linked = LinkedTemplate(template, size_class, mode, variables if reports else None)
        unmap_compiler()
        self.add(unit, linked)
        return linked
