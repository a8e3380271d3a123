"""Lets another thread stop a run, at the places where Ctrl-C would stop one of the main thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_should_stop = ContextVar[Callable[[], bool] | None]("should_stop", default=None)


class Interrupted(BaseException):
    """A run was asked to stop. Like `KeyboardInterrupt`, it passes the handlers that recover from errors."""


@contextmanager
def interruptible(should_stop: Callable[[], bool]) -> Iterator[None]:
    """Inside the block, this thread's runs raise `Interrupted` soon after `should_stop()` becomes true."""
    token = _should_stop.set(should_stop)
    try:
        yield
    finally:
        _should_stop.reset(token)


def check_interruption() -> None:
    """Raise `Interrupted` if this thread's run has been asked to stop."""
    should_stop = _should_stop.get()
    if should_stop is not None and should_stop():
        raise Interrupted
