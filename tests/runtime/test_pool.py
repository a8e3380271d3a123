"""The pool runs every task once, whoever turns up to help."""

import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.launch import launch
from tests.runtime.relay import Relay
from tests.service.harness import posix
from tilewright.jit import FLOAT32, INT64, Status
from tilewright.jit.kernel import compilation_of
from tilewright.runtime import dispatch, pool
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.requests import DirectSumsNeeded
from tilewright.runtime.walker.pool_words import LINE, PoolWord, WorkerWord
from tilewright.runtime.workspace import Workspace

CALLS = [5, 1, 40, 2, 0, 17]


def meet(k, arrived, threads):
    """Wait until `threads` tasks are running at once. It gives up after some seconds, and says how many came."""
    arrived.atomic("add", 0, value=1)
    tries = k.variable(0)
    with k.repeat() as leave_if:
        leave_if((arrived.atomic_load(0) >= threads) | (tries.value > 1 << 34))
        tries.value += 1
    return arrived.atomic_load(0)


def threads_that_meet(threads):
    def kernel(k):
        arrived, seen = k.tensor("arrived", INT64, 1), k.tensor("seen", INT64, 1)
        seen.store(k.task, value=meet(k, arrived, seen.shape[0]))

    seen = np.zeros(threads, np.int64)
    launch(kernel, tasks=threads, threads=threads, arrived=np.zeros(1, np.int64), seen=seen)
    return seen.min()


def output_of(script):
    """What a new interpreter prints. It must end by itself, and cleanly."""
    command = [sys.executable, "-c", "from tests.runtime.relay import Relay\n" + textwrap.dedent(script)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.fixture
def fresh_pool(monkeypatch):
    """The next run makes a pool of its own, from newly traced code."""
    monkeypatch.setattr(pool, "_pools", {})
    monkeypatch.setattr(pool, "_own_pool", cache(pool._own_pool.__wrapped__))
    monkeypatch.setattr(pool, "compile_kernel", lambda *key: compilation_of.__wrapped__(*key).kernel())


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.integers(1, 9), st.lists(st.integers(0, 40), max_size=12), st.sampled_from([0, 200, 20_000]))
def test_every_task_runs_once_and_after_the_call_before(threads, calls, rounds):
    relay = Relay(threads, calls, rounds)
    assert all(relay.runs_in_order() for _ in range(3))


def test_concurrent_callers_share_the_workers():
    def call_often(threads):
        relay = Relay(threads, CALLS)
        return all(relay.runs_in_order() for _ in range(200))

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(call_often, [1, 2, 3, 4]))


def test_sleeping_workers_wake_for_a_run(fresh_pool):
    words = pool.thread_pool(3)._words
    for _ in range(3):
        deadline = time.monotonic() + 60
        while not words[PoolWord.FIRST_WORKER + WorkerWord.ASLEEP :: LINE][:2].all():
            assert time.monotonic() < deadline, "An idle worker never went to sleep."
            time.sleep(0.005)
        assert threads_that_meet(3) == 3


def test_no_wake_up_is_lost_when_workers_sleep_at_once(fresh_pool, monkeypatch):
    monkeypatch.setattr(dispatch, "_SPINS", 0)
    monkeypatch.setattr(dispatch, "_YIELDS", 0)
    relay = Relay(3, [3], rounds=0)
    assert all(relay.runs_in_order() for _ in range(2000))
    assert threads_that_meet(3) == 3


def test_a_run_finishes_when_no_worker_starts(fresh_pool, monkeypatch):
    monkeypatch.setattr(pool, "_start_thread", lambda function, argument: -1)
    relay = Relay(4, CALLS)
    assert all(relay.runs_in_order() for _ in range(3))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_paused_run_resumes_where_it_stopped(fresh_pool, monkeypatch, threads):
    monkeypatch.setattr(dispatch, "PAUSE_NANOSECONDS", 0)
    shared, entries = pool.thread_pool(threads), []
    walk = shared.walk
    shared.walk = lambda state: entries.append(walk(state))
    relay = Relay(threads, CALLS)
    assert all(relay.runs_in_order() for _ in range(20))
    assert len(entries) > 40


@pytest.mark.parametrize("threads", [1, 4])
def test_a_failure_names_its_step_and_stops_the_later_ones(threads):
    def kernel(k):
        ran, bad_task = k.tensor("ran", INT64, 1), k.size("bad_task")
        k.fail_if(k.task.equals(bad_task), Status.NEEDS_DIRECT_SUMS)
        ran.atomic("add", 0, value=1)

    planner, workspace = Planner(Settings(threads)), Workspace()
    counts = planner.port((6,), INT64)
    for number in range(6):
        planner.begin("Conv", name=f"layer{number}")
        ran = counts.sliced(0, number, number + 1)
        planner.call(planner.kernel(kernel), 4, ran=ran, bad_task=3 if number == 4 else -1)
    plan = planner.finish()
    for _ in range(300):
        ran = np.zeros(6, np.int64)
        with pytest.raises(DirectSumsNeeded, match="Conv 'layer4'"):
            plan.run([ran], workspace)
        assert ran[:4].tolist() == [4] * 4 and ran[5] == 0


def test_every_thread_flushes_subnormals_only_in_a_call_that_may_and_the_callers_mode_is_restored():
    def halve(k):
        x, arrived = k.tensor("x", FLOAT32, 1), k.tensor("arrived", INT64, 1)
        meet(k, arrived, x.shape[0])
        x.store(k.task, value=x.load(k.task) * 0.5)

    smallest_normal = np.float32(2.0**-126)
    for may_flush, expected_bits in [(True, 0), (False, 1 << 22), (True, 0)]:
        x = np.full(2, smallest_normal)
        launch(halve, tasks=2, threads=2, may_flush=may_flush, x=x, arrived=np.zeros(1, np.int64))
        assert x.view(np.int32).tolist() == [expected_bits] * 2
        assert (smallest_normal * np.float32(0.5)).view(np.int32) == 1 << 22


@posix
def test_a_child_forked_amid_runs_and_compiles_has_a_working_pool():
    script = """
        import os, signal, threading
        from tests.launch import launch
        from tests.runtime.test_pool import threads_that_meet

        def keep_busy(work):
            while not done.is_set():
                work()

        def compile_anew():
            launch(lambda k: k.index(int.from_bytes(os.urandom(4))) + k.task)

        done = threading.Event()
        for work in (Relay(2, [50] * 20).runs_in_order, compile_anew):
            threading.Thread(target=keep_busy, args=[work]).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                compile_anew()
                os._exit(0 if Relay(2, [9, 9]).runs_in_order() and threads_that_meet(2) == 2 else 1)
            print(os.waitpid(child, 0)[1])
        done.set()
    """
    assert output_of(script) == ["0"] * 5


def test_ctrl_c_stops_a_long_run_and_leaves_the_pool_usable():
    script = """
        import signal, threading

        endless, short = Relay(2, [1_000_000], rounds=10_000_000), Relay(2, [9, 9])
        short.runs_in_order()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            endless.runs_in_order()
        except KeyboardInterrupt:
            print(short.runs_in_order())
    """
    assert output_of(script) == ["True"]


def test_the_process_exits_cleanly_while_a_daemon_thread_runs():
    script = """
        import threading

        threading.Thread(target=Relay(2, [100_000], rounds=10_000_000).runs_in_order, daemon=True).start()
        print(Relay(4, [9] * 100, rounds=100_000).runs_in_order())
    """
    assert output_of(script) == ["True"]
