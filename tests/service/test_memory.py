"""Memory goes back as soon as it is dropped, and a run that cannot have enough raises."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.models import build, node
from tests.service.harness import image, lines_of, linux, network
from tilewright.runtime import cgroups, headroom, memory

pytestmark = linux
MIB = 1 << 20


@pytest.fixture(scope="module")
def wide_path(tmp_path_factory):
    """Its weights take 10 MiB, and as much again once they are packed."""
    path = tmp_path_factory.mktemp("service") / "wide.onnx"
    path.write_bytes(network(width=512).SerializeToString())
    return path


def test_release_and_dropping_free_memory_without_the_cycle_collector(model_path, wide_path):
    script = """
        import gc, weakref

        gc.disable()
        model, x = tw.load(sys.argv[1]), image(512)
        expected, used = model(x), resident()
        model.release()
        print(used - resident() > x.nbytes, np.array_equal(model(x), expected))
        for make in (lambda: tw.load(sys.argv[2]), lambda: tw.Conv(image(3, 512).repeat(512, 0))):
            thing = make()
            thing(image(16, 512))
            used, reference = resident(), weakref.ref(thing)
            del thing
            print(used - resident() > 9 << 20, reference() is None)
    """
    assert lines_of(script, model_path, wide_path) == ["True True"] * 3


def test_three_hundred_models_leave_memory_flat(tmp_path):
    (tmp_path / "m.onnx").write_bytes(network(width=128).SerializeToString())
    script = """
        import gc

        gc.disable()
        for number in range(330):
            tw.load(sys.argv[1])(image(24, 128))
            if number in (29, 329):
                print(resident())
    """
    before, after = map(int, lines_of(script, tmp_path / "m.onnx"))
    # Each model takes over 3 MiB.
    assert after - before < 3 * MIB


def test_llvm_is_not_resident_once_a_model_runs(model_path, tmp_path):
    script = """
        import re

        for size in (24, 5):
            tw.load(sys.argv[1])(image(size))
            sizes = re.findall(r"r-xp .*libllvmlite.*\\n(?:.*\\n)*?Rss: +(\\d+)", open("/proc/self/smaps").read())
            print(len(sizes) > 0, sum(map(int, sizes)) < 8000)
    """
    assert lines_of(script, model_path, TILEWRIGHT_CACHE=tmp_path) == ["True True"] * 2


@pytest.fixture(params=["machine", "v1", "v2"])
def place(request, tmp_path, monkeypatch):
    """A system that grants any block, but has only 48 MiB left. This gives the words that name it."""
    limit, usage, droppable = 500 * MIB, 490 * MIB, 38 * MIB
    files = {
        "machine": {"meminfo": "MemAvailable:  40960 kB\nSwapFree:  8192 kB"},
        "v1": {
            "membership": "4:memory:/docker/a",
            "memory/memory.limit_in_bytes": limit,
            "memory/memory.usage_in_bytes": usage,
            "memory/memory.stat": f"total_inactive_file {droppable - 8 * MIB}",
            "memory/memory.kmem.usage_in_bytes": 8 * MIB,
        },
        "v2": {
            "membership": "0::/pod/a",
            "pod/a/memory.max": "max",
            "pod/memory.max": limit,
            "pod/memory.current": usage,
            "pod/memory.stat": f"anon 7\nactive_file {droppable}",
        },
    }[request.param]
    for name, text in ({"meminfo": "MemAvailable: 9999999 kB"} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(headroom, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(headroom, "_own_groups", lambda: cgroups.groups("memory", tmp_path, tmp_path / "membership"))
    monkeypatch.setattr(memory, "_granted", memory._GrantedBlocks())
    return "on this machine" if request.param == "machine" else "under the control group's limit of 500 MiB"


def test_outputs_that_fit_only_one_by_one_are_refused_and_a_smaller_run_works(place, tmp_path):
    # It takes a new process, because pages that earlier tests left in the heap would need no more memory.
    script = """
        from pathlib import Path
        from tilewright.runtime import cgroups, headroom

        def ones(mebibytes):
            return np.broadcast_to(np.float32(1), (mebibytes, 1 << 18))

        folder = Path(sys.argv[1])
        headroom.MEMINFO, cgroups.ROOT, cgroups.MEMBERSHIP = folder / "meminfo", folder, folder / "membership"
        model = tw.load(folder / "m.onnx")
        try:
            model(ones(30))
        except MemoryError as error:
            print(isinstance(error, tw.Error), error)
        # Results that have been written are in the system's count, so they are not counted again.
        kept = [model(ones(20)) for _ in range(3)]
        print(all(a[-1, -1] == -1 and b[-1, -1] == 1 for a, b in kept))
    """
    x = np.ones((1, MIB // 4), np.float32)
    source = build([node("Neg", "x", "a"), node("Abs", "x", "b")], {"x": x}, outputs="a b")
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    refusal, smaller = lines_of(script, tmp_path)
    assert refusal == f"True This needs 60 MiB of memory, but only 48 MiB are left {place}."
    assert smaller == "True"


def test_an_arena_counts_together_with_the_output(place, model_path):
    with pytest.raises(MemoryError, match=f"only 48 MiB are left {place}"):
        tw.load(model_path)(image(512))


def test_the_check_can_be_turned_off(place, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_MEMORY_CHECK", "0")
    assert memory.allocate(60 * MIB).size == 60 * MIB


def test_packed_weights_that_do_not_fit_are_refused(place):
    layer = tw.Conv(np.ones((960, 960, 3, 3), np.float32), algorithm="winograd2")
    with pytest.raises(MemoryError, match="needs 56 MiB of memory"):
        layer(image(8, 960))


def test_an_address_space_limit_gives_errors_and_no_crash(model_path, tmp_path):
    script = """
        import resource

        model, large = tw.load(sys.argv[1]), np.zeros((1, 32, 1024, 1024), np.float32)
        layer = tw.Conv(np.ones((1536, 1536, 3, 3), np.float32), algorithm="winograd2")
        expected, unseen = model(image()), tw.Conv(np.ones((1, 1, 2, 2)), activation="gelu")
        # The large image may take other kernels, which are compiled here, where there is room.
        tw.load(sys.argv[1])(large)
        os.environ["TILEWRIGHT_CACHE"] = sys.argv[2]
        for spare, work in [
            (100, lambda: model(large)),
            (340, lambda: model(large)),
            (100, lambda: layer(image(8, 1536))),
            (4, lambda: unseen(np.ones((1, 1, 4, 4)))),
        ]:
            size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
            resource.setrlimit(resource.RLIMIT_AS, (size + (spare << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
            try:
                work()
            except tw.Error as error:
                print(error)
            assert np.array_equal(model(image()), expected)
    """
    lines = lines_of(script, model_path, tmp_path)
    arena, output, weights, compiling = (int(re.search(r"(\d+) MiB, which the system refused", x)[1]) for x in lines)
    assert (output, weights, compiling) == (128, 144, 48) and arena >= 128


def test_a_result_of_terabytes_is_refused_with_its_size():
    x = np.ones((1, 1), np.float32)
    source = build([node("Expand", "x shape")], {"x": x}, {"shape": np.array([1 << 20, 1 << 20])})
    with pytest.raises(MemoryError, match="4,194,304 MiB"):
        tw.load(source.SerializeToString())(x)
