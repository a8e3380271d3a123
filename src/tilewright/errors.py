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
    """Put the name of `subject` in front of any Tilewright error raised inside. NumPy's MemoryError becomes one."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{subject}: {error}") from None
    except MemoryError as error:
        raise out_of_memory(subject, error) from None


def out_of_memory(subject: object, error: MemoryError) -> OutOfMemoryError:
    return OutOfMemoryError(f"{subject}: there is not enough memory. {error}".rstrip())
