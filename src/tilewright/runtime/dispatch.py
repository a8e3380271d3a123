"""The native side of the thread pool: the code that walks a table of calls, and the workers' loop.

Tasks are numbered across the whole table, so two kinds of counter, which only grow, hold all of a run's state. Each
thread's share has a cursor: the next task to claim. `DONE` counts finished tasks, and a call may start when it
reaches the number of that call's first task. A worker can therefore join late, or never.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.jit import INT32, INT64, Builder, Effort, Status, Value, View
from tilewright.jit.machine import pause, subnormals
from tilewright.runtime.walker.pool_words import (
    BUSY,
    FREE,
    LINE,
    MAX_THREADS,
    STOP,
    CallWord,
    JobWord,
    PoolWord,
    WorkerWord,
)

# About 10 microseconds of pauses, and then the core is offered to other threads.
_SPINS = 256
# About a millisecond of yields, which spans the Python between two runs. After that, a worker sleeps.
_YIELDS = 2000
# Python handles Ctrl-C only when native code returns.
PAUSE_NANOSECONDS = 100_000_000


def run_job(k: Builder) -> None:
    """Run the job at `arguments` on this thread, with any workers that are free."""
    k.effort = Effort.LIGHT
    job = k.arguments
    pool = k.memory(job.load(JobWord.POOL))
    helpers = k.local(INT64, MAX_THREADS)
    invited = k.variable(0)
    job.store(JobWord.LEFT, value=0)
    with k.loop(pool.atomic_load(PoolWord.WORKERS)) as number:
        worker = pool.moved(number * LINE + int(PoolWord.FIRST_WORKER))
        place = invited.value + 1
        with k.when(place < job.load(JobWord.THREADS)):
            with k.when(worker.compare_exchange(WorkerWord.MAILBOX, expected=FREE, value=job.address + place)):
                helpers.store(place - 1, value=worker.address)
                invited.value = place
                with k.when(worker.atomic("xchg", WorkerWord.ASLEEP, value=0) > 0):
                    k.call_void(pool.load(PoolWord.RELEASE), [worker.load(WorkerWord.LOCK)])

    work(k, job, pool, k.index(0), is_caller=True)

    # The job's memory is the caller's, so no worker may be left inside it.
    joined = k.variable(0)
    with k.loop(invited.value) as number:
        worker = k.memory(helpers.load(number))
        withdrawn = worker.compare_exchange(WorkerWord.MAILBOX, expected=job.address + number + 1, value=FREE)
        joined.value += (~withdrawn).astype(INT64)
    with _waiting(k, pool) as (leave_if, _):
        leave_if(job.atomic_load(JobWord.LEFT) >= joined.value)


def serve(k: Builder) -> None:
    """The whole life of the worker whose words are at `arguments`."""
    k.effort = Effort.LIGHT
    worker = k.arguments
    pool = k.memory(worker.load(WorkerWord.POOL))
    with k.repeat() as stop_if:
        with _waiting(k, pool) as (leave_if, tries):
            leave_if(worker.atomic_load(WorkerWord.MAILBOX) > BUSY)
            with k.when(tries > _SPINS + _YIELDS):
                _sleep(k, worker, pool)
                leave_if(tries > 0)
        offer = worker.atomic_load(WorkerWord.MAILBOX)
        stop_if(offer.equals(STOP))
        with k.when(offer > BUSY), k.when(worker.compare_exchange(WorkerWord.MAILBOX, expected=offer, value=BUSY)):
            job = k.memory(offer & -MAX_THREADS)
            work(k, job, pool, offer & (MAX_THREADS - 1), is_caller=False)
            worker.atomic("xchg", WorkerWord.MAILBOX, value=FREE)
            job.atomic("add", JobWord.LEFT, value=1)


def _sleep(k: Builder, worker: View, pool: View) -> None:
    """Block on the worker's lock. Whoever clears `ASLEEP` owes one release, unless that is the worker itself."""
    worker.atomic("xchg", WorkerWord.ASLEEP, value=1)
    owed = k.variable(1)
    with k.when(worker.atomic_load(WorkerWord.MAILBOX) > BUSY):
        owed.value = 1 - worker.atomic("xchg", WorkerWord.ASLEEP, value=0)
    with k.when(owed.value > 0):
        k.call(pool.load(PoolWord.ACQUIRE), [worker.load(WorkerWord.LOCK), "i32 1"], INT32)


@contextmanager
def _waiting(k: Builder, pool: View) -> Iterator[tuple[Callable[[Value], None], Value]]:
    tries = k.variable(0)
    with k.repeat() as leave_if:
        yield leave_if, tries.value
        tries.value += 1
        pause(k)
        with k.when(tries.value > _SPINS):
            k.call(pool.load(PoolWord.YIELD), [], INT32)


def now(k: Builder, pool: View) -> Value:
    """The time in nanoseconds, by C11's timespec_get."""
    time = k.local(INT64, 2)
    k.call(pool.load(PoolWord.CLOCK), [time.address, "i32 1"], INT32)
    return time.load(0) * 1_000_000_000 + (time.load(1) & 0xFFFFFFFF)


def work(k: Builder, job: View, pool: View, place: Value, is_caller: bool) -> None:
    """One thread's part in a job."""
    threads = job.load(JobWord.THREADS)
    context = k.memory(job.load(JobWord.CONTEXT))
    scratch = job.load(JobWord.SCRATCH) + place * job.load(JobWord.SCRATCH_BYTES)
    table = k.memory(job.load(JobWord.TABLE))
    times = job.load(JobWord.TIMES)
    started = now(k, pool) if is_caller else k.index(0)
    mark = k.variable(started)

    def stopped() -> Value:
        return context.atomic_load(0) > int(Status.OK)

    with k.loop(job.load(JobWord.CALLS)) as number, k.when(~stopped()):
        call = table.moved(number * int(CallWord.WORDS))
        first = call.load(CallWord.FIRST_TASK)
        tasks = call.load(CallWord.TASKS)
        pending = job.atomic_load(JobWord.DONE) < first + tasks
        finished = k.variable(0)
        # A thread starts on its own share, whose inputs it probably wrote, and then takes over the others'.
        with k.when(pending), subnormals(k, call.load(CallWord.FLUSH) > 0), k.loop(place, place + threads) as turn:
            share = k.select(turn < threads, turn, turn - threads)
            cursor = job.moved(share * LINE + int(JobWord.CURSORS))
            start, stop = (first + (tasks * part + threads - 1) // threads for part in (share, share + 1))
            with k.repeat() as leave_if:
                seen = cursor.atomic_load(0)
                task = k.maximum(seen, start)
                leave_if((task >= stop) | stopped())
                with k.when(cursor.compare_exchange(0, expected=seen, value=task + 1)):
                    arguments = [call.load(CallWord.ARGUMENTS), context.address, task - first, scratch]
                    k.call_void(call.load(CallWord.FUNCTION), arguments)
                    finished.value += 1
                    if is_caller:
                        with k.when(~(now(k, pool) - started).within(PAUSE_NANOSECONDS)):
                            context.atomic("max", 0, value=int(Status.PAUSED))
        with k.when(finished.value > 0):
            job.atomic("add", JobWord.DONE, value=finished.value)
        with _waiting(k, pool) as (leave_if, _):
            leave_if((job.atomic_load(JobWord.DONE) >= first + tasks) | stopped())
        if is_caller:
            with k.when(times > 0):
                time = now(k, pool)
                spent = k.memory(times)
                spent.store(number, value=spent.load(number) + time - mark.value)
                mark.value = time
