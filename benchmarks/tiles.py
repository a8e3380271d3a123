"""Shows that `map_tiles` takes flat memory and linear time: a U-Net from Zarr to Zarr, on two worker processes."""

import math
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from distributed import Client

import tilewright as tw
from benchmarks.report import Report, run
from zoo.cluster import local_cluster, measure
from zoo.network import Network
from zoo.suite import unet
from zoo.tables import Table


def main(
    side: Annotated[int, typer.Option(min=1, help="The side of the smaller image.")] = 2048,
    width: Annotated[float, typer.Option(help="The U-Net's channels, as a share of the usual ones.")] = 0.25,
    tile: Annotated[int | None, typer.Option(min=1, help="The side of a tile.")] = None,
) -> Report:
    """Print the table. It needs Linux."""
    net = Network((1, 3, 256, 256), width=width)
    rows = []
    model = tw.load(net.serialize(unet(net)))
    with local_cluster() as cluster, Client(cluster) as client, tempfile.TemporaryDirectory() as folder:
        # The first job loads the model and compiles its kernels.
        measure(client, model, (side, side), Path(folder), tile)
        for size in ((side, side), (2 * side, 5 * side)):
            seconds, peak = measure(client, model, size, Path(folder), tile)
            millions = math.prod(size) / 1e6
            figures = f"{millions:.1f}", f"{seconds:.2f}", f"{seconds / millions:.3f}", f"{peak / 1e6:.0f}"
            rows.append([f"{size[0]} × {size[1]}", *figures])
    yield Table(["Image", "Megapixels", "Seconds", "Seconds a megapixel", "A worker's peak, MB"], rows, "tiles")


if __name__ == "__main__":
    run(main)
