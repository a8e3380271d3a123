"""Carries a model to Dask's workers, each of which loads it once."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.model import Model, fingerprint

T = TypeVar("T")

# Enough for a few models that follow each other in one graph.
_MOST_MODELS = 4
_loaded: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


@dataclass(frozen=True, eq=False, repr=False)
class Parcel:
    """A model's pickled state. Unlike a `Model`, it costs nothing to unpickle, so the scheduler never loads it."""

    name: str
    state: dict[str, Any]

    @classmethod
    def of(cls, model: Model) -> "Parcel":
        state = model.__getstate__()
        # Dask runs one task for each core that a worker was given, so a task's share is one thread.
        threads = state["options"]["threads"] or 1
        return cls(f"{fingerprint(model)}-{threads}", {**state, "options": {**state["options"], "threads": threads}})

    def opened(self, prepare: Callable[[Model], T]) -> T:
        """The result of `prepare` on the model. Each process loads and prepares the model only once."""
        key = self.name, prepare
        with _lock:
            if key not in _loaded:
                model = Model.__new__(Model)
                model.__setstate__(self.state)
                _loaded[key] = prepare(model)
                if len(_loaded) > _MOST_MODELS:
                    _loaded.popitem(last=False)
            _loaded.move_to_end(key)
            result: T = _loaded[key]
        return result


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
