"""The pool of native worker threads, which never take the GIL.

All models share one pool. Only a `.tw` file whose walker or workers have other code gets a pool of its own.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from tilewright.jit import Target, compile_kernel, engine
from tilewright.jit.image import Image
from tilewright.jit.target import host_targets
from tilewright.runtime.memory import allocate
from tilewright.runtime.walker.pool_words import LINE, MAX_THREADS, PoolWord, WorkerWord
from tilewright.support.forking import imported
from tilewright.support.internals import address_of

_POINTER = ctypes.c_void_p
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _POINTER, _POINTER)(("PyThread_start_new_thread", ctypes.pythonapi))
_new_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


def _kernel_functions() -> tuple[Callable[..., None], ...]:
    """The sources of `PoolImages`. A compiled model brings those images, so it never imports them."""
    dispatch = imported("tilewright.runtime.dispatch")
    return dispatch.run_job, dispatch.serve, imported("tilewright.runtime.walker.instructions").walk_schedule


class PoolImages(NamedTuple):
    """The code that runs a schedule, apart from the kernels of its templates."""

    run_job: Image
    serve: Image
    walk: Image

    @classmethod
    def of(cls, baseline: Target) -> "PoolImages":
        """The images for the architecture and system of a baseline target."""
        return cls(*(compile_kernel(baseline, entry).image for entry in _kernel_functions()))


class ThreadPool:
    """The worker threads. They are started on first need, and live as long as the process."""

    def __init__(self, images: PoolImages) -> None:
        run_job, serve, walk = engine.load(images)
        self._words = allocate(8 * (PoolWord.FIRST_WORKER + MAX_THREADS * LINE), 8 * LINE).view(np.int64)
        self._words[:] = 0
        # Workers outlive the interpreter, so their code and their words are never freed.
        serve.keep_for_ever()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))
        self.address = address_of(self._words)
        self.run = ctypes.CFUNCTYPE(None, _POINTER)(run_job.address)
        self.walk = ctypes.CFUNCTYPE(None)(walk.address)
        """The walker, which takes a workspace's state. With no argument declared, ctypes passes that array sooner."""
        self._words[PoolWord.RUN_JOB] = run_job.address
        self.workers = 0
        self._serve = serve.address
        if sys.platform == "win32":
            yield_core = ctypes.windll.kernel32.SwitchToThread
            clock = engine.c_library()._timespec64_get
        else:
            yield_core = engine.c_library().sched_yield
            clock = engine.c_library().timespec_get
        for word, function in (
            (PoolWord.YIELD, yield_core),
            (PoolWord.CLOCK, clock),
            (PoolWord.ACQUIRE, ctypes.pythonapi.PyThread_acquire_lock),
            (PoolWord.RELEASE, ctypes.pythonapi.PyThread_release_lock),
        ):
            self._words[word] = ctypes.cast(function, _POINTER).value or 0

    def start_workers(self, threads: int) -> None:
        """Have enough workers for a run on `threads` threads."""
        if self._words[PoolWord.WORKERS] < threads - 1:
            with engine.lock:
                self._grow(threads - 1)

    def _grow(self, workers: int) -> None:
        while self.workers < workers:
            words = self._words[PoolWord.FIRST_WORKER + self.workers * LINE :][:LINE]
            words[:] = 0
            words[WorkerWord.POOL] = self.address
            words[WorkerWord.LOCK] = lock = _new_lock()
            _acquire(lock, 1)
            # A worker that fails to start is one that never wakes, and runs finish without it.
            self.workers += 1
            _start_thread(self._serve, address_of(words))
        self._words[PoolWord.WORKERS] = self.workers

    def forget_workers(self) -> None:
        self.workers = self._words[PoolWord.WORKERS] = 0


_pools: dict[PoolImages, ThreadPool] = {}


def pool_with(images: PoolImages) -> ThreadPool:
    """The pool that runs exactly this code."""
    with engine.lock:
        if images not in _pools:
            _pools[images] = ThreadPool(images)
        return _pools[images]


@cache
def _baseline() -> Target:
    return replace(host_targets()[-1], checked=False)


@cache
def _own_pool() -> ThreadPool:
    return pool_with(PoolImages.of(_baseline()))


def queue_pool_kernels() -> None:
    """Inside `compiling_in_parallel`, have helper processes start on those that the kernel cache lacks."""
    for entry in _kernel_functions():
        compile_kernel(_baseline(), entry)


def thread_pool(threads: int) -> ThreadPool:
    """The pool that this build's own code runs, with enough workers for a run on `threads` threads."""
    pool = _own_pool()
    pool.start_workers(threads)
    return pool


def _after_fork() -> None:
    for pool in _pools.values():
        pool.forget_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
