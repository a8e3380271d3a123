"""Tells a valid model that asks for long work from an input on which Tilewright is too slow."""

import math
import traceback
from contextlib import suppress
from unittest import mock

from tilewright.compiler import inference, loops, lowering

LARGE_RESULT = 1 << 22
"""A model with a result of more elements than this may take any time to compute it."""


class _LargeResultError(Exception):
    pass


def asks_for_long_work(timeout, run_again):
    """Whether the time went on a loop, or on a large result. Neither excuses a timeout while an op is planned."""
    files = {frame.filename for frame in traceback.extract_tb(timeout.__traceback__)}
    if lowering.__file__ in files:
        return False
    return loops.__file__ in files or _has_large_result(run_again)


def _has_large_result(run):
    """An empty result is never large, however long its other axes are."""
    check = inference._checked

    def stop_if_large(result):
        if math.prod(result.shape) > LARGE_RESULT:
            raise _LargeResultError
        return check(result)

    try:
        with mock.patch.object(inference, "_checked", stop_if_large), suppress(TimeoutError):
            run()
    except _LargeResultError:
        return True
    return False
