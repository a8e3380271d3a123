"""Both kinds of job on a cluster of two processes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from distributed import WorkerPlugin

import tilewright as tw
from tests.dask.test_folder import read, results, save
from tests.reference import assert_close
from tilewright.dask import map_tiles
from zoo.cluster import measure


class Stall(WorkerPlugin):
    """Stops the worker that finishes the job's fifth task, so that it surely has work in hand when it is killed."""

    name = "stall"

    def __init__(self, folder):
        self.folder = folder

    def transition(self, key, start, finish, **_):
        if finish == "memory" and len(os.listdir(self.folder)) < 5:
            (self.folder / os.urandom(8).hex()).touch()
        elif finish == "executing" and len(os.listdir(self.folder)) >= 5:
            try:
                os.symlink(str(os.getpid()), self.folder / "stalled")
            except FileExistsError:
                return
            time.sleep(60)


def kill_a_worker_during(job, client, folder):
    folder.mkdir()
    client.wait_for_workers(2, timeout=60)
    pids = client.run(os.getpid).values()
    client.register_plugin(Stall(folder))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job)
        while not (folder / "stalled").is_symlink():
            assert not running.done(), running.result()
            time.sleep(0.01)
        pid = int(os.readlink(folder / "stalled"))
        assert pid in pids and not running.done()
        os.kill(pid, signal.SIGKILL)
        outcome = running.result(timeout=120)
    client.unregister_worker_plugin("stall")
    return outcome


def test_a_worker_loads_a_model_once_and_gives_a_task_one_thread(client, model_path):
    def note_loads():
        set_state, tw.Model.loads = tw.Model.__setstate__, []

        def noted(model, state):
            set_state(model, state)
            tw.Model.loads.append(model.threads)

        tw.Model.__setstate__ = noted

    client.run(note_loads)
    client.run(lambda: os.environ.update(TILEWRIGHT_THREADS="8"))
    model = tw.load(model_path, exact=True)
    for size in (100, 120):
        client.compute(map_tiles(model, da.ones((1, 3, size, size), dtype=np.float32), tile=10)).result()
    assert list(client.run(lambda: tw.Model.loads).values()) == [[1], [1]]


def test_a_folder_loses_nothing_to_a_killed_worker(client, run, tmp_path):
    for number in range(40):
        save(tmp_path / f"in/{number}.npy", number)
    (tmp_path / "in/notes.txt").write_text("no image")
    status, stdout, stderr = kill_a_worker_during(
        lambda: run("--scheduler", client.scheduler.address), client, tmp_path / "marks"
    )
    assert status == 1 and "40 written, 0 already done, 1 failed" in stdout and "notes.txt" in stderr
    run(out=tmp_path / "alone")
    assert results(tmp_path / "out") == results(tmp_path / "alone")
    for name in results(tmp_path / "out"):
        np.testing.assert_array_equal(read(tmp_path / "out" / name), read(tmp_path / "alone" / name))


def test_tiles_lose_nothing_to_a_killed_worker(client, model_path, tmp_path):
    model, x = tw.load(model_path), np.random.default_rng(0).standard_normal((1, 3, 101, 131), np.float32)
    da.from_array(x, chunks=50).to_zarr(tmp_path / "x.zarr")
    result = map_tiles(model, da.from_zarr(tmp_path / "x.zarr"), tile=16)
    store = result.to_zarr(tmp_path / "y.zarr", compute=False)
    kill_a_worker_during(lambda: client.compute(store).result(), client, tmp_path / "marks")
    written = da.from_zarr(tmp_path / "y.zarr").compute(scheduler="sync")
    np.testing.assert_array_equal(written, result.compute(scheduler="sync"))
    assert_close(written, model(x), 1e-4)


def test_a_bad_address_is_named(run, tmp_path):
    save(tmp_path / "in/a.npy")
    status, _, stderr = run("--scheduler", "tcp://127.0.0.1:port")
    assert status == 1 and "Cannot reach the Dask scheduler at 'tcp://127.0.0.1:port'" in stderr


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="it reads peak memory as Linux reports it")
def test_peak_memory_is_flat_with_ten_times_the_pixels(client, model_path, tmp_path):
    model = tw.load(model_path)
    client.wait_for_workers(2, timeout=60)
    # The first job compiles. The large image and its result are 280 MB, and a band of its chunks is 60 MB.
    _, small, large = (measure(client, model, (512, width), tmp_path, tile=256) for width in (2048, 2048, 20480))
    assert large.peak_bytes - small.peak_bytes < 20e6
