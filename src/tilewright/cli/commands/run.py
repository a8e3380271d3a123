"""`tilewright run`: run a model on files, or on a folder of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tilewright as tw
from tilewright.cli.files.images import MEAN_AND_STD, Fit, ImageOptions, Normalization
from tilewright.cli.files.inputs import read_inputs
from tilewright.cli.files.labels import read_labels, show_classes, top_classes
from tilewright.cli.files.outputs import tensors_of, write_arrays
from tilewright.cli.folders.running import run_folder
from tilewright.cli.options import Exact, ModelPath, Precision, Threads, parse_floats, parse_sizes
from tilewright.cli.terminal import format_shape, show, show_table
from tilewright.errors import InvalidArgumentError, blame


def run(
    model_path: ModelPath,
    paths: Annotated[list[Path], typer.Argument(metavar="INPUT", help=".npy, .npz or image files, or one folder.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="Write the outputs: to a .npz file, or for a folder to a folder."
        ),
    ] = None,
    labels_path: Annotated[
        Path | None, typer.Option("--labels", metavar="FILE", help="Print the top classes, named by this file.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many classes to print.")] = 5,
    size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="Resize images.  [default: the model's size, or the image's]")
    ] = None,
    fit: Annotated[Fit, typer.Option(help="Reach the size by a central crop, or by stretching.")] = Fit.CROP,
    normalize: Annotated[
        Normalization, typer.Option(help="Pixel values: 0 to 1, ImageNet's mean and std, -1 to 1, or 0 to 255.")
    ] = Normalization.UNIT,
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="Subtract this from pixels of 0 to 1.")] = None,
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Then divide by this.")] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="Put blue first, after normalising.")] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run a folder on the Dask cluster at this address.")
    ] = None,
    threads: Threads = None,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Run a model on arrays or images.

    Files fill the model's inputs in order, and the arrays of a .npz file go by name. A model with one input runs
    once for each file. Each file in a folder gets a result in the folder OUT, and the same command resumes the job.
    """
    options = _image_options(size, fit, normalize, mean, std, bgr)
    if any(path.is_dir() for path in paths):
        if len(paths) > 1 or output is None or labels_path:
            raise InvalidArgumentError("A folder must be the only input. It needs -o OUT/, and takes no --labels.")
        model = tw.load(model_path, threads=threads, exact=exact, precision=precision)
        run_folder(model, paths[0], output, options, scheduler)
        return
    if scheduler is not None:
        raise InvalidArgumentError(f"--scheduler runs a folder, but {paths[0]} is not one.")
    labels = read_labels(labels_path) if labels_path else None
    if output and output.suffix.lower() != ".npz":
        raise InvalidArgumentError(
            f"--output is {str(output)!r}, but must name a .npz file, as {paths[0]} is not a folder."
        )
    model = tw.load(model_path, threads=threads, exact=exact, precision=precision)
    runs = [[path] for path in paths] if len(model.inputs) == 1 else [paths]
    if output and len(runs) > 1:
        raise InvalidArgumentError(f"--output holds one run, but the model has one input and got {len(runs)} files.")
    for files in runs:
        title = ", ".join(map(str, files))
        feeds = read_inputs(model.inputs, files, options)
        with blame(title):
            results = tensors_of(model.run(feeds))
        if output:
            write_arrays(output, results)
        if labels is not None:
            batch = top_classes(next(iter(results.values()), np.empty(0)), labels, top)
            for index, guesses in enumerate(batch):
                show(f"{title}[{index}]" if len(batch) > 1 else title)
                show_classes(guesses)
        elif not output:
            show(title)
            _summarize(results)


def _image_options(
    size: str | None, fit: Fit, normalization: Normalization, mean: str | None, std: str | None, bgr: bool
) -> ImageOptions:
    sides = None if size is None else parse_sizes("--size", size)
    if sides is not None and (len(sides) not in (1, 2) or 0 in sides):
        raise InvalidArgumentError(f"--size is {size!r}, but must be one positive side or two, as in 224 or 480x640.")
    preset_mean, preset_std = MEAN_AND_STD[normalization]
    options = ImageOptions(
        size=(sides[0], sides[-1]) if sides else None,
        fit=fit,
        mean=preset_mean if mean is None else parse_floats("--mean", mean),
        std=preset_std if std is None else parse_floats("--std", std),
        bgr=bgr,
    )
    if 0 in options.std:
        raise InvalidArgumentError(f"--std is {std!r}, but pixels cannot be divided by 0.")
    return options


def _summarize(results: Mapping[str, np.ndarray]) -> None:
    def statistics(array: np.ndarray) -> list[str]:
        if not array.size:
            return ["", "", ""]
        return [f"{float(value):.6g}" for value in (array.min(), array.mean(dtype=np.float64), array.max())]

    rows = [[name, str(array.dtype), format_shape(array.shape), *statistics(array)] for name, array in results.items()]
    show_table(["Output", "Type", "Shape", "Min", "Mean", "Max"], rows, text_columns=3)
