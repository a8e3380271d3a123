"""Calls kernels without a plan, for work so small that building one would show in its time.

The kernels' arguments must all be gapless tensors of one axis, and are given in the order in which they are declared.
"""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from tilewright.jit import Kernel, Status, Target
from tilewright.runtime.array import ABSOLUTE
from tilewright.runtime.pool import thread_pool
from tilewright.runtime.walker.pool_words import LINE, JobWord
from tilewright.runtime.workspace import Workspace, Workspaces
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
        return _run_job(workspace, table, threads)


def _run_job(workspace: Workspace, table: np.ndarray, threads: int) -> Status:
    pool = thread_pool(threads)
    job = workspace.job
    context = workspace.context
    ctypes.memset(job, 0, 8 * (JobWord.CURSORS + threads * LINE))
    job[: JobWord.CONTEXT + 1] = [address_of(table), len(table), threads, ctypes.addressof(context)]
    job[JobWord.POOL] = pool.address
    context[0] = Status.PAUSED
    while context[0] == Status.PAUSED:
        context[0] = Status.OK
        pool.run(job)
    return Status(context[0])


def _arguments(target: Target, kernel: Kernel, arrays: Sequence[np.ndarray]) -> list[int]:
    words: list[int] = []
    for array, parameter in zip(arrays, kernel.parameters, strict=True):
        assert array.dtype == parameter.dtype and array.ndim == parameter.length == 1 and array.flags.c_contiguous
        bounds = (0, array.nbytes) if target.checked else ()
        words += (ABSOLUTE, address_of(array), *bounds, len(array), 1)
    return words
