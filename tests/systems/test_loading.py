"""A kernel is loaded whole, or refused with an error."""

import numpy as np
import pytest

import tilewright as tw
from tests.launch import launch
from tests.models import build, node
from tests.reference import assert_close, conv, random
from tests.service.harness import lines_of, linux
from tests.systems.triples import LINUX_ARM, MACOS_ARM, WINDOWS, on_system
from tilewright.jit import FLOAT32, INT64, compile_kernel, current_target, engine, load_together
from tilewright.jit.image import Image
from tilewright.jit.target import BASELINE, NEON
from tilewright.runtime.immediate import call_now
from tilewright.runtime.pool import thread_pool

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


def scale_or_count(k, factor):
    """It has a vector constant, and a switch that LLVM makes a jump table."""
    x, choice = k.tensor("x", FLOAT32, 1), k.tensor("choice", INT64, 1).load(0)
    x.store(0, value=x.vector(0, lanes=4) * (k.lane_numbers(4).astype(FLOAT32) + factor))
    cases = range(4, 20)
    k.line(f"switch {choice}, label %done [{' '.join(f'i64 {case}, label %case{case}' for case in cases)}]")
    for case in cases:
        k.line(f"case{case}:")
        # The builder does not see these labels, and would reuse one case's addresses in the next.
        with k._function.block():
            x.store(case, value=x.load(case - 1 - case % 3) + case)
        k.line("br label %done")
    k.line("done:")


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

    image = compile_kernel(current_target(), remainder).image
    monkeypatch.setattr(engine, "c_library", Empty)
    with pytest.raises(tw.UnsupportedError, match="calls 'fmodf'"):
        engine.load([image])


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
def test_a_kernel_is_linked_for_any_system_and_lists_its_imports(target, probe):
    assert set(compile_kernel(target, reverse_on_the_stack).image.imports) == probe
    image = compile_kernel(target, remainder).image
    assert image.imports == ("fmodf",) and Image.decoded(image.encoded()) == image


def test_kernels_that_are_loaded_together_share_a_mapping_and_find_their_constants():
    target = current_target()
    factors = (0.5, 1.5, 2.5)
    kernels = [compile_kernel(target, scale_or_count, factor) for factor in factors]
    load_together(kernels)
    assert len({kernel.code.mapping for kernel in kernels}) == 1
    for kernel, factor, case in zip(kernels, factors, (7, 12, 19)):
        x = np.ones(20, np.float32)
        call_now(target, kernel, x, np.int64([case]))
        assert x[:4].tolist() == [lane + factor for lane in range(4)]
        assert x[4:].tolist() == [1 + case * (place == case) for place in range(4, 20)]


def test_a_models_code_is_unmapped_with_the_last_model_that_uses_it(monkeypatch):
    def loaded_model():
        model = tw.load(source.SerializeToString())
        model(x)
        return model

    x = random(64)
    source = build([node("Elu", "x", "a", alpha=0.8125), node("Softsign", "a")], {"x": x})
    thread_pool(1)
    mapped = {}
    allocate, free = engine.pages.allocate, engine.pages.free
    monkeypatch.setattr(engine.pages, "allocate", lambda size: mapped.setdefault(address := allocate(size), address))
    monkeypatch.setattr(engine.pages, "free", lambda address, size: free(mapped.pop(address), size))
    first = loaded_model()
    count = len(mapped)
    second = loaded_model()
    del first
    assert len(mapped) == count > 0
    del second
    assert not mapped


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
