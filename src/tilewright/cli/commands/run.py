"""`tilewright run`: run a model on files, or on a folder of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tilewright as tw
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.labels import read_labels, show_classes, top_classes
from tilewright.cli.files.outputs import tensors_of, write_arrays
from tilewright.cli.files.samples import Samples, ports_of
from tilewright.cli.folders.running import run_folder
from tilewright.cli.image_options import DEFAULT_IMAGES, takes_images
from tilewright.cli.options import Exact, ModelPath, Precision, Threads
from tilewright.cli.terminal import format_shape, show, show_table
from tilewright.errors import InvalidArgumentError


@takes_images
def run(
    model_path: ModelPath,
    paths: Annotated[list[Path], typer.Argument(metavar="INPUT", help=".npy, .npz or image files, or folders.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="Write the outputs: to a .npz file, or for a folder to a folder."
        ),
    ] = None,
    labels_path: Annotated[
        Path | None, typer.Option("--labels", metavar="FILE", help="Print the top classes, named by this file.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many classes --labels prints.  [default: 5]")
    ] = None,
    images: ImageOptions = DEFAULT_IMAGES,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run a folder on the Dask cluster at this address.")
    ] = None,
    threads: Threads = None,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Run a model on arrays or images.

    Files fill the model's inputs in order, and the arrays of a .npz file go by name. Further files, and each file in a
    folder, are further runs. With -o, a folder's results go to the folder OUT, and the same command resumes the job.
    """
    if top and not labels_path:
        raise InvalidArgumentError("--top needs --labels FILE, which names the classes.")
    if output and any(path.is_dir() for path in paths):
        if len(paths) > 1 or labels_path:
            raise InvalidArgumentError("With -o OUT/, a folder must be the only input, and takes no --labels.")
        model = tw.load(model_path, threads=threads, exact=exact, precision=precision)
        run_folder(model, paths[0], output, images, scheduler)
        return
    if scheduler is not None:
        raise InvalidArgumentError("--scheduler runs a folder, and needs -o OUT/.")
    labels = read_labels(labels_path) if labels_path else None
    if output and output.suffix.lower() != ".npz":
        raise InvalidArgumentError(
            f"--output is {str(output)!r}, but must name a .npz file, as {paths[0]} is not a folder."
        )
    model = tw.load(model_path, threads=threads, exact=exact, precision=precision)
    samples = Samples(ports_of(model), paths, images)
    if output and len(samples) > 1:
        raise InvalidArgumentError(f"--output holds one run, but the {len(paths)} files make {len(samples)}.")
    for title, results in samples.map(lambda feeds: tensors_of(model.run(feeds))):
        if output:
            write_arrays(output, results)
        if labels is not None:
            batch = top_classes(next(iter(results.values()), np.empty(0)), labels, top or 5)
            for index, guesses in enumerate(batch):
                show(f"{title}[{index}]" if len(batch) > 1 else title)
                show_classes(guesses)
        elif not output:
            show(title)
            _summarize(results)
    if samples.failures:
        raise typer.Exit(1)


def _summarize(results: Mapping[str, np.ndarray]) -> None:
    def statistics(array: np.ndarray) -> list[str]:
        if not array.size:
            return ["", "", ""]
        return [f"{float(value):.6g}" for value in (array.min(), array.mean(dtype=np.float64), array.max())]

    rows = [[name, str(array.dtype), format_shape(array.shape), *statistics(array)] for name, array in results.items()]
    show_table(["Output", "Type", "Shape", "Min", "Mean", "Max"], rows, text_columns=3)
