"""The exceptions that Tilewright raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every Tilewright error."""


class InvalidArgumentError(Error, ValueError):
    """A file, graph, array or option breaks a rule."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but Tilewright cannot run it."""


class OutOfMemoryError(Error, MemoryError):
    """A run needs more memory than the machine gives."""


@contextmanager
def blame(subject: object) -> Iterator[None]:
    """Put the name of `subject` in front of any Tilewright error raised inside."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{subject}: {error}") from None
