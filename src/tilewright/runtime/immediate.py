"""Calls kernels without a plan, for work so small that building one would show in its time.

The kernels' arguments must all be gapless tensors of one axis, and are given in the order in which they are declared.
"""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from tilewright.jit import Kernel, Status, Target
from tilewright.runtime.array import ABSOLUTE
from tilewright.runtime.plan import Workspaces
from tilewright.support.internals import address_of

_Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_Context = ctypes.c_int64 * (ABSOLUTE + 1)
_workspaces = Workspaces()


def call_now(target: Target, kernel: Kernel, *arrays: np.ndarray) -> Status:
    """Run task 0 of a kernel on the caller's thread."""
    words = _arguments(target, kernel, arrays)
    context = _Context()
    _Function(kernel.code.address)(struct.pack(f"{len(words)}q", *words), context, 0, None)
    return Status(context[0])


def call_on_threads(target: Target, calls: Sequence[tuple[Kernel, int]], threads: int, *arrays: np.ndarray) -> Status:
    """Run kernels in turn on the same arguments, each for its number of tasks. Subnormals are not flushed."""
    words = np.array(_arguments(target, calls[0][0], arrays), np.int64)
    rows = []
    first_task = 0
    for kernel, tasks in calls:
        assert kernel.parameters == calls[0][0].parameters
        rows.append((kernel.code.address, address_of(words), first_task, tasks, False))
        first_task += tasks
    table = np.array(rows, np.int64)
    with _workspaces.borrowed() as workspace:
        workspace.fit(arena_bytes=0, ports=0)
        return Status(workspace.run_calls(address_of(table), len(calls), threads))


def _arguments(target: Target, kernel: Kernel, arrays: Sequence[np.ndarray]) -> list[int]:
    words: list[int] = []
    for array, parameter in zip(arrays, kernel.parameters, strict=True):
        assert array.dtype == parameter.dtype and array.ndim == parameter.length == 1 and array.flags.c_contiguous
        bounds = (0, array.nbytes) if target.checked else ()
        words += (ABSOLUTE, address_of(array), *bounds, len(array), 1)
    return words
