"""The disk cache saves a compile, and no fault in it costs more than one."""

import os

import numpy as np
import pytest

from tests.launch import launch
from tilewright.jit import INT64, cache, codegen
from tilewright.runtime.pool import thread_pool


@pytest.fixture
def folder(tmp_path, monkeypatch):
    thread_pool(1)  # The pool's own kernels must not land in this folder.
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compiles(folder, monkeypatch):
    """A function that runs a kernel as a new process would, and says whether that took a compile."""
    texts, object_code = [], codegen.object_code
    monkeypatch.setattr(codegen, "object_code", lambda text, target: texts.append(text) or object_code(text, target))

    def run(number=7):
        texts.clear()
        out = np.zeros(1, np.int64)
        launch(lambda k: k.tensor("out", INT64, 1).store(0, value=number), out=out)
        assert out[0] == number
        return bool(texts)

    return run


def test_a_kernel_is_compiled_once(compiles):
    assert [compiles(1), compiles(1), compiles(2), compiles(1)] == [True, False, True, False]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-10], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "truncated", "corrupt"],
)
def test_a_damaged_file_is_replaced(compiles, folder, damage):
    compiles()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_file_under_another_kernels_name_is_not_run(compiles, folder):
    compiles(1)
    compiles(2)
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert compiles(1) + compiles(2) == 1


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")
def test_a_file_that_others_could_write_is_not_run(compiles, folder):
    compiles()
    next(folder.iterdir()).chmod(0o666)
    assert [compiles(), compiles()] == [True, False]


def test_kernels_run_when_the_cache_cannot_be_written(compiles, folder):
    folder.write_text("A file is in the folder's way, which stops even root.")
    assert [compiles(), compiles()] == [True, True]


def test_the_environment_moves_the_cache(compiles, folder, monkeypatch):
    compiles()
    moved = folder.parent / "some" / "other place"
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(moved))
    assert compiles()
    assert os.listdir(moved) == os.listdir(folder)


def test_a_full_cache_loses_its_oldest_kernels_and_nothing_else(folder, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY_BYTES", 3500)
    for age, name in enumerate("abcd", start=1):
        cache.write(f"{name}.kernel", bytes(1000))
        os.utime(folder / f"{name}.kernel", (0, 1000 - age))
    (folder / "notes.txt").write_bytes(bytes(5000))
    cache.write("0.kernel", bytes(1000))
    assert sorted(os.listdir(folder)) == ["0.kernel", "a.kernel", "b.kernel", "notes.txt"]


def test_the_dump_switch_saves_a_kernels_assembly(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DUMP", str(tmp_path / "dump"))

    def nothing(k):
        pass

    launch(nothing)
    (file,) = (tmp_path / "dump").glob("nothing-*.s")
    assert "kernel:" in file.read_text()
