"""A model's own pool of threads, which run the same `serve` as Python's."""

from tilewright.exporting.host.calls import FailIf, allocate_words, part_of, release, table
from tilewright.exporting.host.systems import system_of
from tilewright.exporting.words import LibraryWord, ModelWord, Result
from tilewright.jit import Builder, Value, View
from tilewright.runtime.walker.pool_words import LINE, STOP, PoolWord, WorkerWord

_THREAD = len(WorkerWord)
"""The word after a worker's own, which holds its thread."""


def yield_core(k: Builder) -> None:
    system_of(k).yield_core()


def stopped_clock(k: Builder) -> None:
    """A run reads the time only so as to return for Python's signals. With this clock it never pauses."""
    k.arguments.store(0, value=0)
    k.arguments.store(1, value=0)


def acquire_lock(k: Builder) -> None:
    system_of(k).wait(k.arguments.address)


def release_lock(k: Builder) -> None:
    system_of(k).post(k.arguments.address)


def start_pool(model: View, threads: Value, fail_if: FailIf) -> None:
    k = model.k
    system = system_of(k)
    library = table(model, ModelWord.LIBRARY)
    pool = allocate_words(k, threads * LINE + int(PoolWord.FIRST_WORKER), fail_if)
    model.store(ModelWord.POOL, value=pool.address)
    for word in (PoolWord.YIELD, PoolWord.CLOCK, PoolWord.ACQUIRE, PoolWord.RELEASE, PoolWord.RUN_JOB):
        pool.store(word, value=part_of(library, LibraryWord[word.name]).address)
    with k.loop(threads - 1) as number:
        worker = _worker(pool, number)
        worker.store(WorkerWord.POOL, value=pool.address)
        worker.store(WorkerWord.LOCK, value=system.new_semaphore())
        fail_if(worker.load(WorkerWord.LOCK).equals(0), Result.OUT_OF_MEMORY)
        pool.store(PoolWord.WORKERS, value=number + 1)
        worker.store(_THREAD, value=system.start_thread(part_of(library, LibraryWord.SERVE).address, worker.address))
        fail_if(worker.load(_THREAD).equals(0), Result.NO_THREAD)


def stop_pool(model: View) -> None:
    """End the workers and free the pool, however far `start_pool` came."""
    k = model.k
    system = system_of(k)
    pool = table(model, ModelWord.POOL)
    with k.when(~pool.address.equals(0)):
        with k.loop(pool.load(PoolWord.WORKERS)) as number:
            _worker(pool, number).atomic("xchg", WorkerWord.MAILBOX, value=STOP)
            system.post(_worker(pool, number).load(WorkerWord.LOCK))
        with k.loop(pool.load(PoolWord.WORKERS)) as number:
            worker = _worker(pool, number)
            with k.when(~worker.load(_THREAD).equals(0)):
                system.join(worker.load(_THREAD))
            system.free_semaphore(worker.load(WorkerWord.LOCK))
    release(k, pool.address)


def _worker(pool: View, number: Value) -> View:
    return pool.moved(number * LINE + int(PoolWord.FIRST_WORKER))
