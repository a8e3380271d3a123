"""What differs between systems around a model: file names, encodings, open files, Ctrl-C and memory."""

import os
import shutil
import stat
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import save_model

import tilewright as tw
from tests.models import build, node
from tests.service.harness import DEADLINE, finish, image, lines_of, network, start, windows
from tilewright.cli.files.outputs import write_arrays
from tilewright.errors import OutOfMemoryError
from tilewright.jit import cache
from tilewright.jit.host import macos
from tilewright.runtime import headroom, memory

NAME = "données 模型 🙂"
X = np.ones((2, 3), np.float32)


def command(*words, **environment):
    """The status, output and errors of `tilewright`, in a process of its own."""
    words = [sys.executable, "-m", "tilewright", *map(str, words)]
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, timeout=DEADLINE)
    return done.returncode, done.stdout, done.stderr


def test_a_folder_runs_and_resumes_under_names_that_are_not_ascii(tmp_path):
    (photos := tmp_path / NAME / "in" / NAME).mkdir(parents=True)
    np.save(photos / f"{NAME}.npy", image())
    model, out, kernels = (tmp_path / NAME / name for name in (f"{NAME}.onnx", "out", "kernels"))
    model.write_bytes(network().SerializeToString())
    for summary in (b"1 written, 0 already done, 0 failed", b"0 written, 1 already done, 0 failed"):
        status, output, errors = command("run", model, photos.parent, "-o", out, TILEWRIGHT_CACHE=str(kernels))
        assert (status, errors) == (0, b"") and summary in output
    with np.load(out / NAME / f"{NAME}.npy.npz") as result:
        np.testing.assert_array_equal(result["y"], tw.load(model)(image()))
    assert any(kernels.glob("*.kernel"))


def test_external_data_is_found_under_a_name_that_is_not_ascii(tmp_path):
    source = build([node("Add", "x w")], {"x": X}, {"w": X})
    # The writer is given plain names, so that only our reading is tested.
    (plain := tmp_path / "plain").mkdir()
    save_model(source, plain / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    model = tw.load(plain.rename(tmp_path / NAME) / "m.onnx")
    np.testing.assert_array_equal(model(X), 2 * X)
    # Windows could not delete a file that the model still had open.
    for path in (tmp_path / NAME).iterdir():
        path.unlink()


def test_a_legacy_code_page_gets_escapes_for_the_letters_that_it_lacks(tmp_path):
    (model := tmp_path / NAME).write_bytes(build([node("Relu", "x")], {"x": X}).SerializeToString())
    escaped = NAME.encode("cp437", "backslashreplace")
    status, output, errors = command("explain", model, "--shape", "2,3", PYTHONIOENCODING="cp437")
    assert (status, errors) == (0, b"") and escaped.replace(b" ", b"") in b"".join(output.split())
    status, _, errors = command("explain", model / "missing", PYTHONIOENCODING="cp437")
    assert status == 1 and errors.startswith(b"Error: ") and escaped in errors


def test_two_processes_fill_one_cache_at_once(tmp_path):
    script = """
        from tilewright.jit import cache

        for turn in range(300):
            cache.write("shared.kernel", b"whole" * 1000)
            assert cache.read("shared.kernel") in (b"whole" * 1000, None)
        print(tw.conv(np.ones((1, 1, 4), np.float32), np.ones((1, 1, 2), np.float32)).sum())
    """
    processes = [start(script, TILEWRIGHT_CACHE=tmp_path) for _ in range(2)]
    assert [finish(process) for process in processes] == [["6.0"]] * 2
    assert {len(path.stem) for path in tmp_path.glob("*.kernel")} == {len("shared"), 40}


def test_a_kernel_that_another_process_is_reading_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    cache.write("a.kernel", b"code")
    with open(tmp_path / "a.kernel", "rb"):
        cache.write("a.kernel", b"code")
        assert cache.read("a.kernel") == b"code" and os.listdir(tmp_path) == ["a.kernel"]
        monkeypatch.setattr(cache, "CAPACITY_BYTES", 0)
        cache.trim()


def test_large_blocks_are_granted_and_one_of_terabytes_is_an_error():
    with pytest.raises(OutOfMemoryError, match="MiB"):
        memory.allocate(64 << 40)
    for allocate in (memory.allocate, memory.allocate_lasting):
        allocate(40 << 20).fill(1)


def test_macos_has_room_for_its_memory_and_its_disk(monkeypatch):
    monkeypatch.setattr(headroom, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(macos, "sysctl", {"hw.memsize": 8 << 30}.get)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20 << 30))
    assert headroom.headroom().size == 28 << 30


def test_exec_passes_on_arguments_that_a_shell_would_expand(tmp_path):
    (program := tmp_path / f"{NAME}.py").write_text("import sys; print(ascii(sys.argv[1:]))")
    words = ["*", "~", "%PATH%", "$PATH", 'a "b" c\\', "", NAME]
    status, output, errors = command("exec", program, *words)
    assert (status, output.decode().strip(), errors) == (0, ascii(words), b"")


@windows
def test_exec_ends_with_a_status_of_32_bits(tmp_path):
    (program := tmp_path / "p.py").write_text("import ctypes; ctypes.windll.kernel32.ExitProcess(0xC000013A)")
    assert command("exec", program)[0] == 0xC000013A


@windows
def test_exec_runs_a_batch_file_as_a_command(tmp_path):
    (program := tmp_path / "run.bat").write_text("@echo %PYTHONPATH%")
    status, output, _ = command("exec", program)
    assert status == 0 and b"redirect" in output


@windows
def test_the_consoles_ctrl_c_ends_a_run_and_exec_waits_for_the_program(tmp_path):
    script = """
        import ctypes, os, signal, sys, threading, time
        from tests.runtime.relay import Relay

        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # A test runner may have switched Ctrl-C off.
        endless, short = Relay(2, [1_000_000], rounds=10_000_000), Relay(2, [9, 9])
        short.runs_in_order()
        try:
            threading.Timer(0.1, os.kill, [0, signal.CTRL_C_EVENT]).start()
            endless.runs_in_order()
        except KeyboardInterrupt:
            time.sleep(1)
            sys.exit(7 if short.runs_in_order() else 8)
    """
    (program := tmp_path / "p.py").write_text(f"import sys; sys.path.append({os.getcwd()!r})" + textwrap.dedent(script))
    # This flag gives the command a console of its own, so that the event reaches nothing else.
    words, flags = [sys.executable, "-m", "tilewright", "exec", program], subprocess.CREATE_NO_WINDOW
    done = subprocess.run(words, creationflags=flags, capture_output=True, timeout=DEADLINE)
    assert (done.returncode, done.stderr) == (7, b"")


@windows
def test_hidden_files_in_a_folder_are_passed_over(tmp_path):
    import ctypes

    (folder := tmp_path / "in").mkdir()
    np.save(folder / "a.npy", X)
    (folder / "Thumbs.db").touch()
    assert ctypes.windll.kernel32.SetFileAttributesW(str(folder / "Thumbs.db"), stat.FILE_ATTRIBUTE_HIDDEN)
    (model := tmp_path / "m.onnx").write_bytes(build([node("Relu", "x")], {"x": X}).SerializeToString())
    assert b"1 written, 0 already done, 0 failed" in command("run", model, folder, "-o", tmp_path / "out")[1]


@windows
def test_a_result_that_is_open_elsewhere_is_an_error_and_stays_as_it_was(tmp_path):
    (path := tmp_path / "out.npz").write_bytes(b"old")
    with path.open("rb"), pytest.raises(tw.InvalidArgumentError, match="out.npz: cannot write the file"):
        write_arrays(path, {"y": X})
    assert os.listdir(tmp_path) == ["out.npz"] and path.read_bytes() == b"old"


@windows
def test_the_default_thread_count_follows_the_affinity():
    script = """
        import psutil
        from tilewright.runtime.threads import usable_cores

        psutil.Process().cpu_affinity([0])
        print(usable_cores())
    """
    assert lines_of(script) == ["1"]
