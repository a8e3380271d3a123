"""Calls kernels on arrays that exist, without a plan: for work that is sized anew in each call."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewright.jit import Kernel, Status, Target
from tilewright.runtime.array import ABSOLUTE, Shape, dense_strides
from tilewright.runtime.memory import allocate
from tilewright.runtime.pool import thread_pool
from tilewright.runtime.walker.pool_words import LINE, JobWord
from tilewright.runtime.workspace import Workspace, Workspaces
from tilewright.support.internals import address_of

_Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_Context = ctypes.c_int64 * (ABSOLUTE + 1)
_workspaces = Workspaces()

Line = np.ndarray | tuple[int, int]
"""A gapless tensor of one axis: an array, or its address and its length."""


class Scratch(NamedTuple):
    """A tensor that each thread has to itself, `offset` bytes into the thread's scratch."""

    offset: int
    shape: Shape
    dtype: np.dtype


class Call(NamedTuple):
    kernel: Kernel
    tasks: int
    arguments: Sequence[Any]
    """Numbers, tuples of them, arrays, `Line`s and `Scratch`, in the order in which the kernel declares them."""


def call_now(target: Target, kernel: Kernel, *arguments: Any) -> int:
    """Run task 0 of a kernel on the caller's thread, and give its `Status`. The arguments are as in a `Call`."""
    words = _words(target, kernel, arguments)
    context = _Context()
    function, pack = _entry(kernel.code.address, len(words))
    function(pack(*words), context, 0, None)
    status: int = context[0]
    return status


@lru_cache(maxsize=256)
def _entry(address: int, words: int) -> tuple[Callable[..., None], Callable[..., bytes]]:
    """The function at an address, and what packs its arguments. Making them is a tenth of a tiny transpose."""
    return _Function(address), struct.Struct(f"{words}q").pack


def call_on_threads(target: Target, calls: Sequence[Call], threads: int, scratch_bytes: int = 0) -> int:
    """Run kernels in turn, and give their `Status`. Subnormals are not flushed."""
    words = [np.array(_words(target, call.kernel, call.arguments), np.int64) for call in calls]
    rows = []
    first_task = 0
    for call, own_words in zip(calls, words):
        rows.append((call.kernel.code.address, address_of(own_words), first_task, call.tasks, False))
        first_task += call.tasks
    table = np.array(rows, np.int64)
    scratch = allocate(threads * scratch_bytes) if scratch_bytes else table
    with _workspaces.borrowed() as workspace:
        return _run_job(workspace, table, threads, address_of(scratch), scratch_bytes)


def _run_job(workspace: Workspace, table: np.ndarray, threads: int, scratch: int, scratch_bytes: int) -> int:
    pool = thread_pool(threads)
    job = workspace.job
    context = workspace.context
    ctypes.memset(job, 0, 8 * (JobWord.CURSORS + threads * LINE))
    head: list[Any] = [address_of(table), len(table), threads, ctypes.addressof(context), scratch, scratch_bytes]
    job[: len(head)] = head
    job[JobWord.POOL] = pool.address
    context[0] = Status.PAUSED
    while context[0] == Status.PAUSED:
        context[0] = Status.OK
        pool.run(job)
    status: int = context[0]
    return status


def _words(target: Target, kernel: Kernel, arguments: Sequence[Any]) -> list[int]:
    """The arguments as the words that `Builder` reads."""
    words: list[int] = []
    is_checked = target.checked
    for value, (name, length, dtype, _) in zip(arguments, kernel.parameters, strict=True):
        if dtype is None:
            words += (value,) if length is None else value
            continue
        if type(value) is tuple:
            address, size = value
            bounds = (0, size * dtype.itemsize) if is_checked else ()
            words += (ABSOLUTE, address) + bounds + (size, 1)
            continue
        if type(value) is Scratch:
            address = value.offset
            layout = (*value.shape, *dense_strides(value.shape))
        else:
            assert value.dtype == dtype and value.ndim == length, f"{kernel.name}: {name} is {value.dtype}"
            address = address_of(value)
            layout = (len(value), 1) if length == 1 and value.flags.c_contiguous else _layout(value)
        if is_checked:
            words += (ABSOLUTE, address, 0, _extent(layout) * dtype.itemsize, *layout)
        else:
            words += (ABSOLUTE, address, *layout)
    return words


def _layout(array: np.ndarray) -> tuple[int, ...]:
    """The shape, and then the strides in elements."""
    assert array.shape[-1] <= 1 or array.strides[-1] == array.itemsize or not array.size, "rows must be gapless"
    return (*array.shape, *[stride // array.itemsize for stride in array.strides])


def _extent(layout: tuple[int, ...]) -> int:
    shape = layout[: len(layout) // 2]
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, layout[len(shape) :]))
