"""The records that the thread pool shares with the walker and its host, as arrays of int64 words."""

from enum import IntEnum

LINE = 16
"""Words that keep two counters apart: a cache line, and the neighbour that is prefetched with it."""


class CallWord(IntEnum):
    """The words of one row of a table. `FLUSH` is 1 if the call counts subnormal numbers as 0."""

    FUNCTION, ARGUMENTS, FIRST_TASK, TASKS, FLUSH, WORDS = range(6)


class JobWord(IntEnum):
    """The words of one run. The counters start at `LEFT`, and are zeroed before each run."""

    TABLE, CALLS, THREADS, CONTEXT, SCRATCH, SCRATCH_BYTES, TIMES, POOL = range(8)
    THREAD_NUMBER = 8
    """In a run on an OpenMP team, the function that gives each thread its place."""
    LEFT = LINE
    DONE = 2 * LINE
    CURSORS = 3 * LINE


class PoolWord(IntEnum):
    """The words that the process shares: the system's functions, and then each worker's words."""

    WORKERS, YIELD, CLOCK, ACQUIRE, RELEASE, RUN_JOB = range(6)
    FIRST_WORKER = LINE


class WorkerWord(IntEnum):
    """A worker's words. `MAILBOX` holds `FREE`, `BUSY`, `STOP`, or a job's address plus the worker's place in it."""

    MAILBOX, ASLEEP, LOCK, POOL = range(4)


FREE = 0
BUSY = 1
STOP = 2
MAX_THREADS = 256
"""A job's address is a multiple of this, which leaves its low bits for a thread's place."""
