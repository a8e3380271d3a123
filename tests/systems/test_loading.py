"""A kernel is loaded whole, or refused with an error. LLVM itself reports nothing, and the process would crash."""

import numpy as np
import pytest

import tilewright as tw
from tests.launch import launch
from tests.reference import assert_close, conv, random
from tests.service.harness import lines_of, linux
from tests.systems.triples import LINUX_ARM, MACOS_ARM, WINDOWS, on_system
from tilewright.jit import FLOAT32, current_target, engine
from tilewright.jit.kernel import trace
from tilewright.jit.symbols import undefined_symbols
from tilewright.jit.target import BASELINE, NEON

FRAME = 50_000
"""Numbers on the stack: 49 pages."""


def reverse_on_the_stack(k):
    x, stack = k.tensor("x", FLOAT32, 2)[k.task], k.local(FLOAT32, FRAME)
    with k.loop(FRAME) as position:
        stack.store(position, value=x.load(position))
    with k.loop(FRAME) as position:
        x.store(position, value=stack.load(FRAME - 1 - position))


def remainder(k):
    """Its IR names no function. LLVM's back end makes it a call to fmodf."""
    x = k.tensor("x", FLOAT32, 1)
    x.store(0, value=k.emit(f"frem {x.load(0)}, {x.load(1).ref}", FLOAT32))


def emitted(target, function):
    return engine.object_code(trace(target, function).module(), target.instructions)


def test_a_frame_of_many_pages_runs_on_the_caller_and_on_workers():
    x = random(16, FRAME)
    expected = x[:, ::-1].copy()
    launch(reverse_on_the_stack, tasks=16, threads=3, x=x)
    np.testing.assert_array_equal(x, expected)


def test_a_ragged_winograd_layer_runs_with_its_large_frame():
    x, weight = random(1, 19, 12, 12), random(19, 19, 3, 3)
    assert_close(tw.conv(x, weight, algorithm="winograd4"), conv(x, weight))


def test_a_call_that_the_back_end_adds_is_bound():
    x = np.float32([7.5, 2])
    launch(remainder, x=x)
    assert x[0] == 1.5


def test_a_call_that_the_back_end_adds_is_refused_if_the_system_lacks_it(monkeypatch):
    class Empty:
        def __getitem__(self, name):
            raise AttributeError(name)

    code = emitted(current_target(), remainder)
    monkeypatch.setattr(engine, "c_library", Empty)
    with pytest.raises(tw.UnsupportedError, match="calls 'fmodf'"):
        engine.Code(code, current_target().instructions)


@pytest.mark.parametrize(
    ("target", "probe"),
    [
        (on_system(BASELINE, WINDOWS), {"__chkstk"}),
        (on_system(NEON, LINUX_ARM), set()),
        (on_system(NEON, MACOS_ARM), set()),
        (BASELINE, set()),
    ],
    ids=["windows", "linux-arm", "macos-arm", "linux"],
)
def test_the_symbols_of_each_systems_objects_are_found(target, probe):
    assert undefined_symbols(emitted(target, reverse_on_the_stack)) == probe
    code = emitted(target, remainder)
    assert undefined_symbols(code) == {"fmodf"}
    for damaged in (code[:100], b"MZ" + code, b""):
        with pytest.raises(tw.UnsupportedError, match="object code"):
            undefined_symbols(damaged)


@linux
def test_a_process_that_may_not_make_memory_executable_gets_an_error():
    script = """
        import ctypes

        PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0))):
            sys.exit()
        for _ in range(2):
            try:
                print(tw.conv(image(4, 1), image(2, 1)).shape)
            except tw.UnsupportedError as error:
                print(error)
    """
    lines = lines_of(script)
    if not lines:
        pytest.skip("PR_SET_MDWE needs Linux 6.3, and no emulator")
    assert len(lines) == 2 and all("may not make memory executable" in line for line in lines)
