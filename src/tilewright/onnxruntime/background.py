"""The threads on which `run_async` runs."""

import logging
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tilewright.runtime.threads import usable_cores
from tilewright.support.forking import imported

Callback = Callable[[list[Any], Any, str], object]
"""A callback takes the outputs, the caller's own data, and an error message that is empty after a success."""


def run_in_background(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    _executor(os.getpid()).submit(_run_and_report, run, callback, user_data)


@lru_cache(1)
def _executor(process: int) -> Any:
    """A forked child has none of its parent's threads, so it gets an executor of its own."""
    # With one thread, a callback that waits for another run would wait for ever.
    return imported("concurrent.futures.thread").ThreadPoolExecutor(max(usable_cores(), 2), "tilewright-run_async")


def _run_and_report(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    try:
        results = run()
        message = ""
    except Exception as error:  # Whatever it is, the caller is waiting for the callback.
        results = []
        message = str(error) or type(error).__name__
    try:
        callback(results, user_data, message)
    except Exception:
        logging.getLogger("tilewright").exception("The callback of run_async failed.")
