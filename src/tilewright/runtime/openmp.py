"""Runs jobs on another library's OpenMP threads, which would otherwise spin on the cores that our workers need."""

import ctypes
import os
from dataclasses import replace

from tilewright.jit import INT32, INT64, Builder, compile_kernel
from tilewright.jit.target import host_targets
from tilewright.runtime.dispatch import work
from tilewright.runtime.walker.pool_words import JobWord

_POINTER = ctypes.c_void_p


def join_job(k: Builder) -> None:
    """What each thread of the team does with the job at `arguments`. The caller is thread 0."""
    job = k.arguments
    pool = k.memory(job.load(JobWord.POOL))
    place = k.call(job.load(JobWord.THREAD_NUMBER), [], INT32).astype(INT64)
    with k.when(place < 1):
        work(k, job, pool, place, is_caller=True)
    with k.when(place > 0):
        work(k, job, pool, place, is_caller=False)


class OpenMPTeam:
    """The threads of `library`, reached by GNU's OpenMP interface. On Linux, LLVM's and Intel's runtimes offer it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._parallel = ctypes.cast(library.GOMP_parallel, _POINTER).value or 0
        self._thread_number = ctypes.cast(library.omp_get_thread_num, _POINTER).value or 0
        self._code = compile_kernel(replace(host_targets()[-1], checked=False), join_job).code
        # A daemon thread may still be in a run when the interpreter exits.
        self._code.keep_for_ever()
        self._process = os.getpid()

    def entry_points(self) -> tuple[int, int, int]:
        """As a `Team` gives them. In a forked child, GNU's runtime would wait for threads that only the parent has."""
        return (self._parallel, self._code.address, self._thread_number) if os.getpid() == self._process else (0, 0, 0)
