"""Forks, exits, Ctrl-C and the floating-point mode: what a model must not break in the process around it."""

import platform
import signal

import numpy as np
import pytest

from tests.models import build, node
from tests.service.harness import finish, lines_of, linux, posix, start

# Each call compiles a kernel that no cache holds, and drops the one before.
COMPILE_ANEW = """
        from tilewright.jit import current_target
        from tilewright.jit.kernel import compilation_of

        def compile_anew():
            function = lambda k: k.index(int.from_bytes(os.urandom(4))) + k.task
            compilation_of.__wrapped__(current_target(), function).kernel().code
"""
FORK = """
        import signal, threading, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def in_child(check):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if check() else 1)
            print(os.waitpid(child, 0)[1], flush=True)
"""


@posix
def test_a_child_forked_amid_loads_runs_and_compiles_works(model_path):
    script = """
        def keep_busy(work):
            while not done.is_set():
                work()

        def check():
            compile_anew()
            return all(np.array_equal(each(image()), expected) for each in (model, tw.load(sys.argv[1])))

        model, done = tw.load(sys.argv[1], threads=2), threading.Event()
        expected = model(image())
        for work in (lambda: model(image(40)), lambda: tw.load(sys.argv[1])(image()), compile_anew):
            threading.Thread(target=keep_busy, args=[work]).start()
        for _ in range(10):
            in_child(check)
        done.set()
    """
    assert lines_of(COMPILE_ANEW + FORK + script, model_path) == ["0"] * 10


@posix
def test_a_fork_waits_for_a_thread_that_calls_llvm_for_another_library():
    script = """
        import llvmlite.binding as llvm

        def linger():
            if threading.current_thread() is not threading.main_thread():
                inside.set()
                time.sleep(0.2)

        inside = threading.Event()
        compile_anew()
        llvm.ffi.register_lock_callback(linger, lambda: None)
        threading.Thread(target=llvm.get_process_triple).start()
        inside.wait()
        in_child(lambda: compile_anew() is None)
    """
    assert lines_of(COMPILE_ANEW + FORK + script) == ["0"]


@posix
def test_a_fork_waits_for_the_imports_of_a_first_load(model_path):
    script = """
        def linger(event, arguments):
            if event == "import" and arguments[0].startswith("google.protobuf.internal") and not inside.is_set():
                inside.set()
                time.sleep(0.2)

        inside = threading.Event()
        sys.addaudithook(linger)
        threading.Thread(target=tw.load, args=[sys.argv[1]]).start()
        inside.wait()
        in_child(lambda: tw.load(sys.argv[1])(image()).any())
    """
    assert lines_of(FORK + script, model_path) == ["0"]


def test_a_fork_lets_the_thread_that_it_waits_for_write_to_the_log():
    script = """
        import threading, time
        from tilewright.support import forking
        import logging

        def log_while_compiling():
            with forking.lock:
                inside.set()
                time.sleep(0.2)
                logging.getLogger("tilewright.new").debug("A new logger takes the lock of the module logging.")

        inside = threading.Event()
        threading.Thread(target=log_while_compiling).start()
        inside.wait()
        if (child := os.fork()) == 0:
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert lines_of(script) == ["0"]


def test_the_interpreter_exits_cleanly_amid_runs_and_compiles(model_path):
    script = """
        import atexit, threading

        def for_ever(work):
            while True:
                work()
                started.release()

        model, started = tw.load(sys.argv[1], threads=2), threading.Semaphore(0)
        model.cycle, layer = model, tw.Conv(image(1))
        for work in (lambda: model(image(64)), compile_anew):
            threading.Thread(target=for_ever, args=[work], daemon=True).start()
        for _ in range(5):
            started.acquire()
        atexit.register(lambda: print(model(image()).shape))
    """
    for process in [start(COMPILE_ANEW + script, model_path) for _ in range(3)]:
        assert finish(process) == ["(1, 32, 24, 24)"]


@posix
def test_ctrl_c_ends_a_run_of_many_minutes_and_the_model_works_on(tmp_path):
    weights = {"w": np.full((1, 1, 301, 301), 1 / 301**2, np.float32)}
    nodes = [node("Conv", f"x{layer} w", f"x{layer + 1}", pads=[150] * 4) for layer in range(50)]
    source = build(nodes, {"x0": weights["w"]}, weights, "x50")
    (tmp_path / "slow.onnx").write_bytes(source.SerializeToString())
    script = """
        import signal, threading, time
        from tilewright.runtime.requests import Requests

        def announced(requests, request):
            if request.name == "PAUSE":
                Requests.answer = answer
                threading.Timer(0.05, print, ["running"], {"flush": True}).start()
            answer(requests, request)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = tw.load(sys.argv[1], threads=2, exact=True)
        before = model(image(8, 1) * 1e30)
        try:
            answer, Requests.answer = Requests.answer, announced
            model(np.ones((1, 1, 2000, 2000), np.float32))
        except KeyboardInterrupt:
            print(np.array_equal(model(image(8, 1) * 1e30), before))
    """
    process = start(script, tmp_path / "slow.onnx")
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert finish(process) == ["True"]


def test_ctrl_c_at_each_call_inside_llvmlite_arrives_and_frees_nothing_twice():
    script = """
        import gc, itertools, signal

        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name in ("close", "detach", "__init__", "_dispose"):
                if "llvmlite" in frame.f_code.co_filename and not is_finalising(frame) and next(calls) == moment:
                    signal.raise_signal(signal.SIGINT)

        def is_finalising(frame):
            return frame is not None and (frame.f_code.co_name == "__del__" or is_finalising(frame.f_back))

        signal.signal(signal.SIGINT, signal.default_int_handler)
        compile_anew()
        for moment in itertools.count():
            calls = itertools.count()
            try:
                sys.setprofile(interrupt)
                compile_anew()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            gc.collect()
        print(moment == next(calls) > 20, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert lines_of(COMPILE_ANEW + script) == ["True True"]


def test_ctrl_c_waits_for_the_import_of_the_compiler():
    script = """
        import signal

        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "llvmlite.binding":
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        try:
            compile_anew()
        except KeyboardInterrupt:
            print("tilewright.jit.codegen" in sys.modules)
    """
    assert lines_of(COMPILE_ANEW + script) == ["True"]


@posix
def test_a_c_handler_that_is_chained_before_pythons_survives_a_compile():
    script = """
        import faulthandler, signal, tempfile

        signal.signal(signal.SIGINT, lambda *_: print("Python's handler"))
        with tempfile.TemporaryFile() as trace:
            faulthandler.register(signal.SIGINT, trace, chain=True)
            compile_anew()
            signal.raise_signal(signal.SIGINT)
            print(os.fstat(trace.fileno()).st_size > 0)
    """
    assert lines_of(COMPILE_ANEW + script) == ["Python's handler", "True"]


@posix
def test_ctrl_c_at_any_moment_of_a_compile_or_a_cold_call_harms_nothing(model_path):
    script = """
        import ctypes, gc, signal, threading

        sys.unraisablehook = lambda _: None  # Python cannot raise from a destructor, and would say so.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        expected = tw.load(sys.argv[1])(image())
        for moment in np.linspace(0.0001, 0.01, 60):
            model = tw.load(sys.argv[1])
            for work in (compile_anew, lambda: model(image())):
                try:
                    signal.setitimer(signal.ITIMER_REAL, moment)
                    work()
                    signal.setitimer(signal.ITIMER_REAL, 0)
                # ctypes wraps what is raised while it converts an argument.
                except (KeyboardInterrupt, ctypes.ArgumentError):
                    pass
            assert np.array_equal(model(image()), expected)
        gc.collect()
        threading.Thread(target=lambda: print(compile_anew())).start()
    """
    assert lines_of(COMPILE_ANEW + script, model_path) == ["None"]


@linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads MXCSR")
def test_the_callers_floating_point_mode_survives_runs_and_errors(tmp_path):
    inputs = {"x": np.ones(1, np.float32), "i": np.zeros(1, np.int64)}
    weights = {"w": np.full((64, 64), 1e-21, np.float32)}
    source = build([node("MatMul", "x w", "product"), node("Gather", "product i")], inputs, weights)
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    script = """
        import ctypes

        libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        x, models = np.full(64, 1e-20, np.float32), [tw.load(sys.argv[1], exact=exact) for exact in (False, True)]
        # The default, flush-to-zero, and rounding up. The low six bits are flags, not the mode.
        for mode in (0x1F80, 0x9FC0, 0x5F80):
            libm.fegetenv(state)
            state[7] = mode
            libm.fesetenv(state)
            for model in models:
                is_kept = bool(model(x, np.array([0])).view(np.int32)[0])
                try:
                    model(x, np.array([64]))
                except tw.InvalidArgumentError:
                    libm.fegetenv(state)
                    print(is_kept, state[7] & ~63 == mode)
    """
    assert lines_of(script, tmp_path / "m.onnx") == ["False True", "True True"] * 3


@posix
def test_forked_children_draw_their_own_noise():
    script = """
        import os
        import numpy as np
        from tests.models import load, node

        x = np.zeros(4, np.float32)
        model = load([node("RandomUniformLike", "x")], {"x": x})
        model(x)
        for _ in range(2):
            if os.fork() == 0:
                print(model(x), flush=True)
                os._exit(0)
            os.wait()
    """
    assert len(set(lines_of(script))) == 2
