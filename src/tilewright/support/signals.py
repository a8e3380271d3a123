"""Holds back Ctrl-C, and any other signal that Python handles, while a block runs."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = tuple(map(int, signal.valid_signals()))
# More than any system's `struct sigaction`, which is only copied here. glibc's takes 152.
_SIGACTION_BYTES = 512
_sigaction: Any = None if sys.platform == "win32" else ctypes.PyDLL(None).sigaction


@contextmanager
def signals_deferred() -> Iterator[None]:
    """The handlers run when the block ends. Only the main thread is ever interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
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


def _install(handlers: Mapping[int, Handler]) -> None:
    # Only the main interpreter may set handlers, and only that one runs them.
    with suppress(ValueError):
        for number, handler in handlers.items():
            _set_python_handler(number, handler)


def _set_python_handler(number: int, handler: Handler) -> None:
    """Change what Python calls, and keep what the system calls.

    `signal.signal` sets both. It would drop a C handler that is chained before Python's, and flags like SA_RESTART.
    """
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    is_saved = _sigaction is not None and _sigaction(number, None, action) == 0
    try:
        signal.signal(number, handler)
    finally:
        if is_saved:
            _sigaction(number, action, None)
