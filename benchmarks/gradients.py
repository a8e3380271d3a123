"""Time the gradients of real networks' layers against torch's."""

import math
import random
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

import tilewright as tw
from benchmarks.layers import FAMILIES, LISTS, TOLERANCE, family_of, pads_evenly
from benchmarks.report import Report, refuse_unknown, run
from tilewright.cli.measuring.comparison import time_in_turns
from tilewright.cli.terminal import warn
from zoo.conv_shapes import FOLDER, ConvShape, read_shapes
from zoo.tables import Table

GRADIENTS = ("x", "weight")


def main(
    lists: Annotated[list[str] | None, typer.Argument(help=f"Lists of shapes.  [default: {', '.join(LISTS)}]")] = None,
    family: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(FAMILIES)}; repeat it.")] = None,
    threads: Annotated[list[int] | None, typer.Option(min=1, help="Repeat it.  [default: 1 and 2]")] = None,
    batch: Annotated[int, typer.Option(min=1, help="The images in a batch.")] = 4,
    max_gflop: Annotated[float, typer.Option(min=0, help="Leave out larger layers.")] = math.inf,
    sample: Annotated[int | None, typer.Option(min=1, help="Take only this many layers of each family.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each call on a layer.")] = 0.06,
    folder: Annotated[Path, typer.Option(help="oneDNN's tests/benchdnn/inputs/conv, or a copy.")] = FOLDER,
) -> Report:
    """Print the geometric means of torch's time over ours, for each family of layers."""
    refuse_unknown(family, FAMILIES)
    rows = []
    for name, shapes in sampled(lists or list(LISTS), folder, batch, max_gflop, sample).items():
        for count in (threads or [1, 2]) if shapes and name in (family or FAMILIES) else ():
            ratios = []
            for shape in shapes:
                times = time_in_turns(checked_calls(shape, count), seconds, pauses=count > 1)
                ours, theirs = np.reshape(times, (2, len(GRADIENTS)))
                ratios.append([*theirs / ours, theirs.sum() / ours.sum()])
                warn(f"{shape}, threads={count}: {', '.join(f'{each:.2f}' for each in ratios[-1])}")
            means = [*map(statistics.geometric_mean, zip(*ratios)), min(each[-1] for each in ratios)]
            rows.append([name, str(count), str(len(shapes)), *(f"{each:.2f}" for each in means)])
    yield Table(["Family", "Threads", "Layers", "Input's", "Weights'", "Both", "Both, worst"], rows, "gradients")


def sampled(
    lists: list[str], folder: Path, batch: int, max_gflop: float, sample: int | None
) -> dict[str, list[ConvShape]]:
    """The distinct layers of each family."""
    unique = dict.fromkeys(replace(each, batch=batch) for name in lists for each in read_shapes(name, folder))
    small = [each for each in unique if each.flops <= max_gflop * 1e9]
    families = {name: [each for each in small if family_of(each) == name] for name in FAMILIES}
    return {name: random.Random(0).sample(own, min(sample or len(own), len(own))) for name, own in families.items()}


def checked_calls(shape: ConvShape, threads: int) -> list[Callable[[], Any]]:
    """Our call for each gradient, and then torch's, on the same channels-last images.

    We get row-major weights, and torch gets them channels-last, which it prefers.
    """
    if not pads_evenly(shape):
        # torch pads both ends alike, so both sides get a padded input.
        size = tuple(map(sum, zip(shape.size, shape.pads_begin, shape.pads_end)))
        shape = replace(shape, size=size, pads_begin=(0,) * shape.rank, pads_end=(0,) * shape.rank)
    torch.set_num_threads(threads)
    generator = torch.Generator().manual_seed(0)
    shapes = ((shape.batch, shape.out_channels, *shape.out_size), shape.input_shape, shape.weight_shape)
    dy, x, weight = (torch.randn((n, *size, c), generator=generator).movedim(-1, 1) for n, c, *size in shapes)
    arrays = (dy.numpy(), x.numpy(), weight.contiguous().numpy())
    window = (shape.strides, shape.pads_begin, shape.dilations, False, (0,) * shape.rank, shape.groups)
    backward = partial(torch.ops.aten.convolution_backward, dy, x, weight, None, *window)
    ours = [partial(tw.conv_grad, *arrays, only=name, threads=threads, **shape.keywords()) for name in GRADIENTS]
    theirs = [partial(backward, [name == "x", name == "weight", False]) for name in GRADIENTS]
    for number, name in enumerate(GRADIENTS):
        expected = theirs[number]()[number].numpy()
        if not np.abs(ours[number]()[number] - expected).max() <= TOLERANCE * np.abs(expected).max():
            raise SystemExit(f"The gradient of {name} differs from torch's by over {TOLERANCE:.0e} on {shape}.")
    return [*ours, *theirs]


if __name__ == "__main__":
    run(main)
