"""Keeps a forked child from inheriting a lock that some other thread held, and that nobody would ever release."""

import importlib
import os
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")

lock = threading.RLock()
"""A fork waits for whoever holds this."""


def hold_during_forks(held: "threading.RLock") -> None:
    """A fork takes the locks in the reverse order of these calls."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=held.acquire, after_in_parent=held.release, after_in_child=held.release)


@cache
def imported(name: str) -> ModuleType:
    """A module that is imported on first need. Python holds a lock for each module until that is whole."""
    with lock:
        return importlib.import_module(name)


class cached_property(Generic[_Value]):
    """That of functools, without the lock that it takes in Python 3.11."""

    def __init__(self, function: Callable[[Any], _Value]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            raise AttributeError(self._function.__name__)
        value = instance.__dict__[self._function.__name__] = self._function(instance)
        return value
