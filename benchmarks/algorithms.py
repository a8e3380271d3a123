"""Time every convolution algorithm on layers that each favour another one, and name the two fastest."""

import numpy as np

import tilewright as tw
from benchmarks.report import Report, run
from zoo.tables import Table

# Input channels, output channels, taps along an axis, stride, groups, and the side of the image.
LAYERS = (
    (256, 64, 1, 1, 1, 56),
    (128, 128, 3, 1, 128, 56),
    (64, 64, 2, 2, 1, 56),
    (256, 256, 7, 4, 1, 14),
    (832, 128, 5, 1, 1, 7),
    (64, 128, 3, 2, 1, 56),
    (128, 128, 3, 1, 1, 112),
    (16, 16, 31, 1, 1, 256),
)


def row(channels: int, out_channels: int, taps: int, stride: int, groups: int, side: int) -> list[str]:
    random = np.random.default_rng(0)
    weight = random.standard_normal((out_channels, channels // groups, taps, taps), np.float32)
    layer = tw.Conv(weight, stride=stride, padding="same", groups=groups, threads=1)
    explanation = layer.explain(random.standard_normal((1, channels, side, side), np.float32), measure=True)
    times = sorted((each.measured_seconds, each.name) for each in explanation.candidates if each.measured_seconds)
    title = f"{channels}→{out_channels}, {taps}×{taps}"
    if groups > 1:
        title += ", depthwise"
    if stride > 1:
        title += f", stride {stride}"
    fastest = [cell for seconds, name in times[:2] for cell in (f"`{name}`", f"{seconds * 1e3:.2f}")]
    return [f"{title}, on {side}×{side}", *fastest]


def main() -> Report:
    """Print the table, from one thread."""
    yield Table(["Layer", "Fastest", "ms", "Runner-up", "ms"], [row(*layer) for layer in LAYERS], "algorithms")


if __name__ == "__main__":
    run(main)
