"""The arguments that several commands take, and the parsing of lists of numbers."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from tilewright.errors import InvalidArgumentError

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX or .tw file.")]
ModelOrGraphPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX or .tw file, or a .json graph in oneDNN's format.")
]
SamplePaths = Annotated[
    list[Path] | None,
    typer.Argument(metavar="INPUT", help=".npy, .npz or image files, or folders. Inputs that get none are filled."),
]
SampleSet = Annotated[
    list[Path], typer.Argument(metavar="SAMPLE", help=".npy, .npz or image files, or folders of them.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="[NAME=]DIMS", help="An input's shape, such as 1,3,224,224. Repeat for each input."
    ),
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Threads to use.  [default: every usable core]")]
Exact = Annotated[
    bool, typer.Option("--exact", help="Rule out Winograd, FFT, skipping zero weights and flushing in products.")
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="float32|fast", help="fast lets layers multiply 16-bit integers.  [default: float32]"),
]


def parse_sizes(option: str, text: str) -> tuple[int, ...]:
    """Read `1,3,224,224` or `1x3x224x224`. An empty text is the shape of a scalar."""
    words = re.split("[,x]", text.strip("[]() ")) if text else []
    if not all(word.strip().isdecimal() for word in words):
        raise InvalidArgumentError(f"{option} is {text!r}, but must be whole numbers joined by ',' or 'x'.")
    return tuple(int(word) for word in words)


def parse_floats(option: str, text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(float(word) for word in text.split(","))
        if all(math.isfinite(number) for number in numbers):
            return numbers
    except ValueError:
        pass
    raise InvalidArgumentError(f"{option} is {text!r}, but must be finite numbers joined by ','.")
