"""A second start from an ONNX file takes the compiled model from the cache, and any fault there costs only time."""

import hashlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from onnx import save_model

import tilewright as tw
from tests.models import build, node
from tests.service.harness import image, lines_of, network, posix
from tilewright.loading import container, model_cache
from tilewright.model import source_of


@pytest.fixture(scope="module")
def plain():
    return tw.load(network().SerializeToString())


@pytest.fixture
def path(plain, tmp_path, monkeypatch):
    # The kernels are in memory from here on, so the new cache costs no compile.
    plain(image()), plain(image(40))
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(model_cache, "LEAST_FILE_BYTES", 0)
    monkeypatch.setattr(model_cache, "is_edited", lambda: False)
    (tmp_path / "model.onnx").write_bytes(network().SerializeToString())
    return tmp_path / "model.onnx"


def is_planned(path, plain, *sizes, **options):
    """Load, run and drop the model, and say whether it needed the compiler."""
    model = tw.load(path, **options)
    for x in map(image, sizes or [24]):
        np.testing.assert_allclose(model(x), plain(x), atol=1e-4 if options else 0, rtol=0)
    return source_of(model).is_translated


def test_a_second_process_imports_no_compiler(plain, tmp_path):
    (tmp_path / "model.onnx").write_bytes(network(seed=int.from_bytes(os.urandom(4))).SerializeToString())
    script = """
        import hashlib
        from tilewright.loading import model_cache

        model_cache.LEAST_FILE_BYTES = 0
        model = tw.load(sys.argv[1])
        print(hashlib.sha256(model(image())).hexdigest())
        print(any(name in sys.modules for name in ("tilewright.compiler", "google.protobuf", "llvmlite")))
    """
    digest = hashlib.sha256(tw.load(tmp_path / "model.onnx")(image())).hexdigest()
    assert [lines_of(script, tmp_path / "model.onnx") for _ in range(2)] == [[digest, "True"], [digest, "False"]]


@pytest.mark.filterwarnings("error")
def test_an_entry_gathers_the_sizes_of_every_start(path, plain):
    assert [is_planned(path, plain, *sizes) for sizes in ([24], [24], [40], [24, 40])] == [True, False, True, False]
    assert len(model_cache.entries()) == 1


def test_the_key_is_the_content_and_the_options(path, plain, tmp_path):
    is_planned(path, plain)
    assert not is_planned(path.rename(tmp_path / "other.onnx"), plain)
    assert is_planned(tmp_path / "other.onnx", plain, exact=True)
    (tmp_path / "other.onnx").write_bytes(other := network(seed=1).SerializeToString())
    assert is_planned(tmp_path / "other.onnx", tw.load(other))


def test_bytes_external_data_and_the_switch_leave_nothing(path, plain, tmp_path, monkeypatch):
    is_planned(path.read_bytes(), plain)
    save_model(network(), tmp_path / "split.onnx", save_as_external_data=True, location="split.data")
    is_planned(tmp_path / "split.onnx", plain)
    monkeypatch.setenv("TILEWRIGHT_MODEL_CACHE", "0")
    is_planned(path, plain)
    assert not model_cache.entries()


def test_a_damaged_entry_is_replaced(path, plain):
    is_planned(path, plain)
    (entry,) = model_cache.entries()
    for content in (entry.read_bytes()[:-1] + b"?", b""):
        entry.write_bytes(content)
        assert [is_planned(path, plain) for _ in range(2)] == [True, False]


@posix
def test_an_entry_is_private_and_one_that_others_may_write_is_not_run(path, plain):
    is_planned(path, plain)
    (entry,) = model_cache.entries()
    assert not (entry.stat().st_mode | entry.parent.stat().st_mode) & 0o077
    entry.chmod(0o666)
    assert is_planned(path, plain)


def test_the_least_recently_used_entry_makes_room(path, plain, monkeypatch):
    is_planned(path, plain)
    ((old, status),) = model_cache.entries().items()
    os.utime(old, (1, 1))
    monkeypatch.setattr(model_cache, "CAPACITY_BYTES", status.st_size + 20_000)
    is_planned(path, plain, exact=True)
    assert len(model_cache.entries()) == 1 and not old.exists()


@pytest.mark.filterwarnings("error")
def test_a_full_disk_costs_only_time(path, plain, monkeypatch):
    def fill(file, contents, sections):
        file.write(b"part")
        raise OSError("No space left on device")

    monkeypatch.setattr(container, "write", fill)
    assert is_planned(path, plain) and not model_cache.entries()


@pytest.mark.filterwarnings("error")
def test_a_second_start_warms_sizes_that_its_entry_lacks(path, plain):
    is_planned(path, plain)
    model = tw.load(path)
    model.warm({model.inputs[0].name: image(40).shape})
    np.testing.assert_array_equal(model(image(40)), plain(image(40)))


def test_a_deleted_file_leaves_no_copy_of_its_weights(path):
    model = tw.load(path)
    path.unlink()
    model(image())
    del model
    assert not model_cache.entries()


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_a_file_in_memory_stays_off_the_disk(path, plain):
    with open(os.memfd_create("model"), "wb", buffering=0) as file:
        file.write(path.read_bytes())
        is_planned(f"/proc/self/fd/{file.fileno()}", plain)
    assert not model_cache.entries()


def test_seeded_draws_do_not_depend_on_earlier_starts(path):
    def draws(*sizes):
        model = tw.load(path)
        return [float(model(np.zeros(size, np.float32))[0]) for size in sizes]

    save_model(build([node("RandomUniformLike", "x", seed=1.0)], {"x": np.zeros(1, np.float32)}), path)
    draws(1)
    second = draws(1, 1, 5000, 1)
    assert len(set(second)) == 4 and second == draws(1, 1, 5000, 1)


def test_callers_that_meet_a_gap_together_share_one_translation(path, plain):
    is_planned(path, plain)
    source = source_of(tw.load(path))
    with ThreadPoolExecutor(8) as callers:
        translations = list(callers.map(lambda _: source.translation(), range(8)))
    assert len(set(map(id, translations))) == 1


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_small_models_hold_no_file_descriptors(path, plain):
    is_planned(path, plain)
    before = len(os.listdir("/proc/self/fd"))
    models = [tw.load(path) for _ in range(10)]
    assert len(os.listdir("/proc/self/fd")) <= before and all(source_of(model).compiled for model in models)


def test_ctrl_c_while_an_entry_is_written_reaches_the_program(path, plain, monkeypatch, request):
    # A background job starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(container, "write", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        is_planned(path, plain)
        for _ in range(3000):
            time.sleep(0.01)
    assert not model_cache.entries()
