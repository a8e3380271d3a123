"""`tilewright conv`: show which algorithm one convolution takes, and why."""

import math
from typing import Annotated

import numpy as np
import typer

import tilewright as tw
from tilewright.cli.options import Exact, Precision, Threads, parse_sizes
from tilewright.cli.terminal import format_shape, show
from tilewright.errors import InvalidArgumentError
from tilewright.layers.options import Padding, Sizes, one_of

# Far above any machine's memory, and below the size at which NumPy refuses a shape.
_MOST_ELEMENTS = 1 << 44


def conv(
    x: Annotated[str, typer.Option("--input", metavar="DIMS", help="Batch, channels and size: 1,64,56,56.")],
    weight: Annotated[str, typer.Option(metavar="DIMS", help="Out channels, channels of a group, kernel: 64,64,3,3.")],
    stride: Annotated[str, typer.Option(metavar="N[,N...]", help="For all axes, or for each.")] = "1",
    padding: Annotated[
        str, typer.Option(metavar="N[,N...]", help="Likewise; N may be BEGIN:END. Or same, same_lower, valid, full.")
    ] = "0",
    dilation: Annotated[str, typer.Option(metavar="N[,N...]", help="For all axes, or for each.")] = "1",
    groups: Annotated[int, typer.Option(metavar="N", help="Groups of channels.")] = 1,
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="float32 or float64.")] = "float32",
    measure: Annotated[bool, typer.Option("--measure", help="Time each algorithm that applies, too.")] = False,
    tune: Annotated[bool, typer.Option("--tune", help="Choose by timing, and remember the result.")] = False,
    threads: Threads = None,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """List each algorithm's cost for one convolution, or why it does not apply."""
    dtype = one_of("--dtype", ("float32", "float64"), dtype)
    image = _ones("--input", x, dtype)
    kernel = _ones("--weight", weight, dtype)
    layer = tw.Conv(
        kernel,
        stride=_sizes("--stride", stride),
        padding=_padding(padding, kernel.ndim - 2),
        dilation=_sizes("--dilation", dilation),
        groups=groups,
        exact=exact,
        precision="float32" if precision is None else precision,
        threads=threads,
        tune=tune,
    )
    explanation = layer.explain(image, measure=measure)
    show(f"input {dtype}{format_shape(image.shape)}, weight {format_shape(kernel.shape)}\n")
    show(explanation)


def _ones(option: str, text: str, dtype: str) -> np.ndarray:
    """An array of the shape in `text` that takes no memory."""
    shape = parse_sizes(option, text)
    if not 3 <= len(shape) <= 5 or min(shape) < 1:
        raise InvalidArgumentError(f"{option} is {text!r}, but must be 3 to 5 sizes of at least 1.")
    if math.prod(shape) > _MOST_ELEMENTS:
        raise InvalidArgumentError(f"{option} is {text!r}, which is larger than any memory.")
    return np.broadcast_to(np.ones((), dtype), shape)


def _sizes(option: str, text: str) -> Sizes:
    sizes = parse_sizes(option, text)
    return sizes[0] if len(sizes) == 1 else sizes


def _padding(text: str, rank: int) -> Padding:
    if text[:1].isalpha():
        return text
    axes = [_sizes("--padding", axis.replace(":", ",")) for axis in text.replace("x", ",").split(",")]
    return axes * rank if len(axes) == 1 else axes
