"""Holds back Ctrl-C, and any other signal that Python handles, while a block runs."""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

_SIGNALS = tuple(map(int, signal.valid_signals()))


@contextmanager
def signals_deferred() -> Iterator[None]:
    """The handlers run when the block ends."""
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    is_deferring = False

    def stand_in(number: int, frame: FrameType | None) -> None:
        # A handler that raises can keep the others from being put back, so this one has to work without the block.
        if is_deferring:
            pending.callback(handlers[number], number, frame)
        else:
            handlers[number](number, frame)

    with ExitStack() as pending:
        try:
            _install(dict.fromkeys(handlers, stand_in))
            is_deferring = True
            yield
        finally:
            is_deferring = False
            _install(handlers)


def _install(handlers: Mapping[int, Callable[[int, FrameType | None], object]]) -> None:
    # Only the main interpreter's main thread may set handlers, and only that one runs them.
    with suppress(ValueError):
        for number, handler in handlers.items():
            signal.signal(number, handler)
