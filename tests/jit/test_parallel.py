"""Helper processes give the code that this process would, and no fault in them costs more than time."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from tilewright.jit import INT64, codegen, compile_kernel, current_target, helper, kernel, parallel
from tilewright.jit.kernel import compiling_together
from tilewright.jit.linker import link
from tilewright.runtime.immediate import call_now
from tilewright.support import forking

_serials = itertools.count()


@pytest.fixture
def helpers(tmp_path, monkeypatch):
    """Those that have been started. The cache is empty, and any two kernels are worth a helper."""
    started = []

    class Watched(helper.Helper):
        def __init__(self):
            super().__init__()
            started.append(self)

    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(parallel, "BACKLOG_PER_HELPER", 1)
    monkeypatch.setattr(parallel, "IDLE_SECONDS", 120)
    monkeypatch.setattr(helper, "Helper", Watched)
    parallel.end_helpers()
    yield started
    parallel.end_helpers()


def queue_kernels():
    def storing(k, number):
        # Each kernel has other code, so that none is found in the cache.
        k.opaque(next(_serials))
        k.tensor("out", INT64, 1).store(0, value=number)

    return [compile_kernel(current_target(), storing, number) for number in range(3)]


def results_of(kernels):
    out = np.full((len(kernels), 1), -1, np.int64)
    for each, row in zip(kernels, out):
        call_now(current_target(), each, row)
    return out.ravel().tolist()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_until_all_are_taken():
    wait_until(lambda: not kernel._batch.get().queue._unstarted())


def have_ended(helpers):
    return all(each._process.returncode is not None for each in helpers)


def test_a_helper_gives_the_same_code_and_fills_the_cache(helpers, tmp_path, monkeypatch):
    compile_here = codegen.object_code
    monkeypatch.setattr(codegen, "object_code", None)
    with compiling_together(lambda: 1):
        kernels = queue_kernels()
        texts = [each.compilation.modules[0].text for each in kernels]
        wait_until_all_are_taken()
    instructions = current_target().instructions
    assert [each.image for each in kernels] == [link([compile_here(text, instructions)]) for text in texts]
    assert results_of(kernels) == [0, 1, 2] and len(list(tmp_path.glob("*.kernel"))) == 3


def test_plans_in_a_row_share_a_helper(helpers):
    for _ in range(2):
        with compiling_together(lambda: 1):
            kernels = queue_kernels()
            wait_until_all_are_taken()
        assert results_of(kernels) == [0, 1, 2]
    assert len(helpers) == 1


def test_an_idle_helper_ends(helpers, monkeypatch):
    monkeypatch.setattr(parallel, "IDLE_SECONDS", 0.01)
    with compiling_together(lambda: 1):
        queue_kernels()
    wait_until(lambda: have_ended(helpers) and not parallel._crew().helpers)
    assert len(helpers) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_ends_the_helpers_and_the_plan_goes_on(helpers):
    with compiling_together(lambda: 1):
        kernels = queue_kernels()
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        assert len(helpers) == 1 and have_ended(helpers)
    assert results_of(kernels) == [0, 1, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_ends_a_helper_that_started_while_it_waited(helpers):
    is_forking = threading.Event()
    is_locked = threading.Event()
    # The latest handler runs first.
    os.register_at_fork(before=is_forking.set)

    def plan():
        with forking.lock:
            is_locked.set()
            is_forking.wait(120)
            time.sleep(0.05)
            with compiling_together(lambda: 1):
                queue_kernels()

    thread = threading.Thread(target=plan)
    thread.start()
    is_locked.wait(120)
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    thread.join()
    assert len(helpers) == 1 and have_ended(helpers)


def test_a_helper_that_ended_in_a_pause_of_its_plan_is_replaced(helpers, monkeypatch):
    monkeypatch.setattr(parallel, "IDLE_SECONDS", 0.01)
    with compiling_together(lambda: 1):
        queue_kernels()
        wait_until(lambda: not parallel._crew().helpers)
        queue_kernels()
        assert len(helpers) > 1


def test_a_helper_that_cannot_work_is_not_started_for_each_plan(helpers, monkeypatch):
    monkeypatch.setattr(helper, "_PROGRAM", "")
    for _ in range(2):
        with compiling_together(lambda: 1):
            kernels = queue_kernels()
            wait_until(lambda: not parallel._crew().helpers)
        assert results_of(kernels) == [0, 1, 2]
    assert len(helpers) == 1


_WRITE_TO_A_DEAD_HELPER = """
import signal
from concurrent.futures import Future
from tilewright.jit import current_target, modules, parallel

def object_code():
    module = modules.Module("empty", "define void @kernel() { ret void }", current_target().instructions)
    crew.offer(module, future := Future())
    return future.result(120)

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
parallel.IDLE_SECONDS = 120
crew = parallel._crew()
crew.start_helper()
assert object_code()
[process] = crew.helpers
process.kill()
process._process.wait()
assert object_code() is None
"""


@pytest.mark.skipif(not hasattr(signal, "SIGPIPE"), reason="needs SIGPIPE")
def test_a_dead_helper_does_not_kill_a_program_that_leaves_sigpipe_at_its_default():
    subprocess.run([sys.executable, "-c", _WRITE_TO_A_DEAD_HELPER], check=True, timeout=300)


def test_a_helper_starts_without_numpy(monkeypatch):
    monkeypatch.setattr(helper, "_PROGRAM", 'import sys; sys.modules["numpy"] = None' + helper._PROGRAM)
    with closing(helper.Helper()) as process:
        process.wait_until_ready()
        assert process.object_code("define void @kernel() { ret void }", current_target().instructions)


def test_a_helper_that_dies_at_work_leaves_its_kernel_to_this_process(helpers, monkeypatch):
    program = helper._PROGRAM.replace("serve()", "import tilewright.jit.codegen as c; c.object_code = None; serve()")
    monkeypatch.setattr(helper, "_PROGRAM", program)
    with compiling_together(lambda: 1):
        kernels = queue_kernels()
        assert helpers[0]._process.wait(120)
    assert results_of(kernels) == [0, 1, 2]


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "uwsgi"), ("executable", "no/python")])
def test_a_program_that_cannot_start_python_compiles_alone(helpers, monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    with compiling_together(lambda: 1):
        kernels = queue_kernels()
    assert results_of(kernels) == [0, 1, 2] and not helpers


def test_ctrl_c_ends_the_helpers_and_the_kernels_compile_when_needed(helpers):
    with pytest.raises(KeyboardInterrupt), compiling_together(lambda: 1):
        kernels = queue_kernels()
        raise KeyboardInterrupt
    assert len(helpers) == 1 and have_ended(helpers)
    assert results_of(kernels) == [0, 1, 2]
