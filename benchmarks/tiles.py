"""Shows that `map_tiles` takes flat memory and linear time: a U-Net from Zarr to Zarr, on two worker processes."""

import argparse
import math
import tempfile
from pathlib import Path

from distributed import Client

import tilewright as tw
from benchmarks.report import describe_machine, markdown_table
from zoo.cluster import local_cluster, measure
from zoo.network import Network
from zoo.suite import unet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=2048, help="the side of the smaller image")
    parser.add_argument("--width", type=float, default=0.25, help="the U-Net's channels, as a share of the usual ones")
    parser.add_argument("--tile", type=int, help="the side of a tile")
    arguments = parser.parse_args()
    net, side, rows = Network((1, 3, 256, 256), width=arguments.width), arguments.side, []
    model = tw.load(net.serialize(unet(net)))
    with local_cluster() as cluster, Client(cluster) as client, tempfile.TemporaryDirectory() as folder:
        # The first job loads the model and compiles its kernels.
        measure(client, model, (side, side), Path(folder), arguments.tile)
        for size in ((side, side), (2 * side, 5 * side)):
            seconds, peak = measure(client, model, size, Path(folder), arguments.tile)
            millions = math.prod(size) / 1e6
            figures = f"{millions:.1f}", f"{seconds:.2f}", f"{seconds / millions:.3f}", f"{peak / 1e6:.0f}"
            rows.append([f"{size[0]} × {size[1]}", *figures])
    print(describe_machine(), end="\n\n")
    print(markdown_table(["Image", "Megapixels", "Seconds", "Seconds a megapixel", "A worker's peak, MB"], rows))


if __name__ == "__main__":
    main()
