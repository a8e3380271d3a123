"""Tells a listener, such as a command on a terminal, which slow thing the library is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[tuple[str, ...]], None]
"""Is given the activities in progress, outermost first, whenever they change."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_activities: ContextVar[tuple[str, ...]] = ContextVar("activities", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """It hears of the calling thread's activities only."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def activity(text: str) -> Iterator[None]:
    listener = _listener.get()
    if listener is None:
        yield
        return
    token = _activities.set((*_activities.get(), text))
    try:
        listener(_activities.get())
        yield
    finally:
        _activities.reset(token)
        listener(_activities.get())
