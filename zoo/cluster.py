"""A local Dask cluster, and the time and memory that `map_tiles` takes on it."""

import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

import tilewright as tw
from tilewright.dask import map_tiles

CHUNK = 512


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    """The most resident memory that any one worker had."""


def local_cluster() -> LocalCluster:
    """Two processes of one thread, which listen on the loopback address alone."""
    # With no address for them, the scheduler would serve its health pages on every interface, even with no dashboard.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=scheduler)


def measure(client: Client, model: tw.Model, size: tuple[int, int], folder: Path, tile: int | None) -> Measurement:
    """Run the model over a photo's worth of noise, which is stored as bytes."""
    chunks = (3, CHUNK, CHUNK)
    random = np.random.default_rng(0)
    image = zarr.create_array(folder / "in.zarr", shape=(3, *size), chunks=chunks, dtype="u1", overwrite=True)
    for top in range(0, size[0], CHUNK):
        image[:, top : top + CHUNK] = random.integers(0, 256, (3, min(CHUNK, size[0] - top), size[1]), np.uint8)
    # Writing 5 there resets the process's peak.
    client.run(lambda: Path("/proc/self/clear_refs").write_text("5"))
    with tempfile.TemporaryDirectory(dir=folder) as out:
        started = time.perf_counter()
        result = map_tiles(model, da.from_zarr(image)[None].astype(np.float32) / 255, tile=tile)
        client.compute(result.to_zarr(f"{out}/out.zarr", compute=False)).result()
        seconds = time.perf_counter() - started
    statuses = client.run(lambda: Path("/proc/self/status").read_text()).values()
    return Measurement(seconds, 1024 * max(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses))
