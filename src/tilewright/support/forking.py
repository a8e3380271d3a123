"""Keeps a forked child from inheriting a lock that some other thread held, and that nobody would ever release."""

import gc
import importlib

# Handlers run before a fork in the reverse order of their registration. The handler of logging takes a lock which
# the holder of `lock` may need, so it has to run after this module's, and therefore be registered first.
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, Generic, TypeVar

from tilewright.support.signals import signals_deferred

_Value = TypeVar("_Value")
# Fewer new objects than this take the garbage collector well under a millisecond to search.
_MANY_OBJECTS = 2000

lock = threading.RLock()
"""The lock that a fork waits for. Hold it for any work that a child must not inherit half done."""
_inner_locks: list["threading.RLock"] = []
_taken_by_fork: list["threading.RLock"] = []
_preparations: list[Callable[[], None]] = []


def hold_during_forks(inner: "threading.RLock") -> None:
    """Make each fork hold `inner` too. It takes `lock` first, and then such locks, the latest added first."""
    _inner_locks.append(inner)


def call_before_forks(prepare: Callable[[], None]) -> None:
    """Make each fork call `prepare` once it holds its locks, so that no other thread can undo the work."""
    _preparations.append(prepare)


def _before_fork() -> None:
    lock.acquire()
    # The lists are read only now: the import that this fork has waited for may have added to them.
    for inner in _inner_locks[::-1]:
        inner.acquire()
        _taken_by_fork.append(inner)
    for prepare in _preparations:
        prepare()


def _after_fork() -> None:
    while _taken_by_fork:
        _taken_by_fork.pop().release()
    lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


@cache
def imported(name: str) -> ModuleType:
    """Import a module on first need, and keep forks out meanwhile: a child would inherit Python's import lock.

    Ctrl-C waits too, because inside an import it can leave that lock held, which would hang every other thread.
    """
    with lock, signals_deferred(), _collector_paused():
        return importlib.import_module(name)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """An import makes many objects and next to no garbage. The collector's search for it took a sixth of the time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # Freezing and thawing moves all objects to the oldest generation, so the next collection skips them. A program
        # that has frozen objects of its own is left alone, since those would be thawed too.
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()


class cached_property(Generic[_Value]):
    """Like `functools.cached_property`, but without the lock that it takes in Python 3.11, which a fork could copy."""

    def __init__(self, function: Callable[[Any], _Value]) -> None:
        self._function = function
        self.__doc__ = function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            raise AttributeError(self._function.__name__)
        value = instance.__dict__[self._function.__name__] = self._function(instance)
        return value
