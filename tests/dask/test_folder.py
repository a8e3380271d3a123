"""`tilewright run` on a folder, in one process."""

import os
import sys

import numpy as np
import pytest
from PIL import Image

import tilewright as tw
from tests.service.harness import linux, posix
from tilewright.cli import main
from tilewright.cli.folders import job as folder_job
from zoo.network import Network


def save(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    x = np.random.default_rng(seed).standard_normal((1, 3, 9, 11), np.float32)
    np.save(path, x)
    return x


def read(path):
    with np.load(path) as archive:
        (array,) = archive.values()
    return array


def results(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())[1:]


def test_each_file_gets_a_result_of_its_own(run, tmp_path, model_path):
    x = save(tmp_path / "in/deep/a.npy")
    Image.new("RGB", (8, 6), "red").save(tmp_path / "in/a.png")
    Image.new("RGB", (5, 7), "blue").save(tmp_path / "in/a.jpg")
    (tmp_path / "in/.hidden").write_text("")
    assert run() == (0, f"{tmp_path / 'out'}: 3 written, 0 already done, 0 failed.\n", "")
    assert results(tmp_path / "out") == ["a.jpg.npz", "a.png.npz", "deep/a.npy.npz"]
    assert read(tmp_path / "out/a.jpg.npz").shape == (1, 4, 7, 5)
    np.testing.assert_array_equal(read(tmp_path / "out/deep/a.npy.npz"), tw.load(model_path)(x))


def test_photos_of_every_kind_give_the_result_of_their_colour(run, tmp_path):
    grey, turned = Image.new("RGB", (8, 6), (102,) * 3), Image.Exif()
    turned[0x0112] = 6
    for mode in ("RGB", "L", "P", "RGBA", "CMYK"):
        grey.convert(mode).save(tmp_path / f"in/{mode}.tiff")
    Image.fromarray(np.full((6, 8), 102 * 257, np.uint16)).save(tmp_path / "in/deep.png")
    grey.resize((6, 8)).save(tmp_path / "in/turned.png", exif=turned)
    assert "7 written" in run()[1]
    for name in results(tmp_path / "out"):
        np.testing.assert_allclose(read(tmp_path / "out" / name), read(tmp_path / "out/RGB.tiff.npz"), atol=1e-6)


@posix
def test_files_that_fail_are_reported_and_the_rest_is_done(run, tmp_path):
    save(tmp_path / "in/z.npy")
    (tmp_path / "in/notes.txt").write_text("no image")
    np.save(tmp_path / "in/flat.npy", np.zeros(3, np.float32))
    (tmp_path / "in/lost.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "in/pipe.png")
    status, stdout, stderr = run()
    assert (status, results(tmp_path / "out")) == (1, ["z.npy.npz"])
    assert "1 written, 0 already done, 4 failed" in stdout
    for name in ("notes.txt", "flat.npy", "lost.png", "pipe.png"):
        assert f"Failed: {tmp_path / 'in' / name}: " in stderr


def test_a_job_that_is_interrupted_as_it_writes_resumes(run, tmp_path, monkeypatch):
    for number in range(5):
        save(tmp_path / f"in/{number}.npy", number)
    write_array = np.lib.format.write_array

    def interrupted(*arguments, **options):
        if (tmp_path / "out/1.npy.npz").exists():
            raise KeyboardInterrupt
        write_array(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(np.lib.format, "write_array", interrupted)
        assert run() == (130, "", "Interrupted with 2 of 5 done. The same command resumes.\n")
    assert results(tmp_path / "out") == ["0.npy.npz", "1.npy.npz"]
    (tmp_path / "out/.0123456789abcdef.partial").write_text("what a killed process leaves")
    assert "3 written, 2 already done" in run("--threads", 1)[1]
    assert results(tmp_path / "out") == [f"{number}.npy.npz" for number in range(5)]


def test_a_file_that_changed_is_done_again(run, tmp_path, model_path):
    save(tmp_path / "in/a.npy")
    run()
    x = save(tmp_path / "in/a.npy", seed=1)
    os.utime(tmp_path / "in/a.npy", (0, 0))
    os.utime(tmp_path / "out/a.npy.npz", (1000, 1000))
    assert "1 written" in run()[1]
    np.testing.assert_array_equal(read(tmp_path / "out/a.npy.npz"), tw.load(model_path)(x))


def test_older_files_that_take_the_same_names_are_done_again(run, tmp_path, model_path):
    x = save(tmp_path / "next/a.npy", seed=1)
    os.utime(tmp_path / "next/a.npy", (0, 0))
    save(tmp_path / "in/a.npy")
    run()
    (tmp_path / "in").rename(tmp_path / "last")
    (tmp_path / "next").rename(tmp_path / "in")
    assert "1 written" in run()[1]
    np.testing.assert_array_equal(read(tmp_path / "out/a.npy.npz"), tw.load(model_path)(x))


def test_a_file_that_changes_as_it_runs_is_done_again(run, tmp_path, monkeypatch):
    save(tmp_path / "in/a.npy")
    write_arrays = folder_job.write_arrays

    def overtaken(*arguments):
        np.save(tmp_path / "in/a.npy", np.ones((1, 3, 4, 4), np.float32))
        write_arrays(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(folder_job, "write_arrays", overtaken)
        run()
    assert "1 written" in run()[1]
    assert read(tmp_path / "out/a.npy.npz").shape == (1, 4, 4, 4)


def test_a_file_dated_in_the_future_is_done_once(run, tmp_path):
    save(tmp_path / "in/a.npy")
    os.utime(tmp_path / "in/a.npy", (4e9, 4e9))
    run()
    assert "0 written, 1 already done" in run()[1]


def test_the_record_of_a_later_release_asks_for_that_release(run, tmp_path):
    save(tmp_path / "in/a.npy")
    run()
    record = tmp_path / "out/.tilewright-job.json"
    record.write_text(record.read_text().replace('"version": 2', '"version": 3'))
    assert "has version 3, but this release reads up to 2. Upgrade" in run()[2]


def test_another_jobs_results_are_neither_reused_nor_replaced(run, tmp_path, model_path):
    save(tmp_path / "in/a.npy")
    save(tmp_path / "other/a.npy", seed=1)
    run()
    before = (tmp_path / "out/a.npy.npz").read_bytes()
    assert "differs in its input folder" in run(folder=tmp_path / "other")[2]
    assert "differs in its image options" in run("--bgr")[2]
    assert "differs in its model options" in run("--precision", "fast")[2]
    net = Network(("batch", 3, "height", "width"))
    model_path.write_bytes(net.serialize(net.conv(net.INPUT, 4, gain=2)))
    assert "differs in its model" in run()[2]
    (tmp_path / "out/.tilewright-job.json").unlink()
    assert "holds a.npy.npz" in run()[2]
    assert (tmp_path / "out/a.npy.npz").read_bytes() == before


@posix
def test_links_are_followed_once_and_results_are_not_inputs(run, tmp_path):
    save(tmp_path / "elsewhere/a.npy")
    (tmp_path / "in/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert "1 written" in run(out=tmp_path / "in/out")[1]
    assert "0 written, 1 already done, 0 failed" in run(out=tmp_path / "in/out")[1]


def test_results_may_not_land_in_the_input_folder(run, tmp_path):
    save(tmp_path / "in/in/a.npy")
    status, _, stderr = run(out=tmp_path)
    assert status == 1 and "would land among the inputs" in stderr
    assert not list(tmp_path.rglob("*.npz"))


@linux
def test_names_that_a_file_system_confuses_do_not_share_a_result(run, tmp_path):
    for name in ("a.npy", "A.npy"):
        save(tmp_path / "in" / name)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".tilewright-job.json".upper()).touch()  # It is there on a file system that ignores case.
    status, stdout, stderr = run()
    assert status == 1 and "1 written" in stdout and "ignores case" in stderr


def test_a_terminal_gets_a_progress_bar(run, tmp_path, monkeypatch):
    save(tmp_path / "in/a.npy")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "1/1" in run()[2]


def test_bad_command_lines_are_named(run, tmp_path, model_path, capsys):
    assert "holds no files" in run()[2]
    assert "must be another one" in run(out=tmp_path / "in")[2]
    assert "need a folder" in run(out=model_path)[2]
    assert "takes no --labels" in run("--labels", "labels.txt")[2]
    assert "--scheduler runs a folder" in run("--scheduler", "127.0.0.1:1", folder=model_path)[2]
    with pytest.raises(SystemExit):
        main(["run", str(model_path), str(tmp_path / "in")])
    assert "holds no files" in capsys.readouterr().err
