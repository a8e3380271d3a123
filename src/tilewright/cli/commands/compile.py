"""`tilewright compile`: write a model with its kernels, plans and packed weights to one `.tw` file."""

from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.coverage import show_coverage, trials_for
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.image_options import DEFAULT_IMAGES, takes_images
from tilewright.cli.options import Exact, ModelPath, Precision, SamplePaths, Shapes, Threads
from tilewright.cli.terminal import show, warn
from tilewright.loading.saving import save
from tilewright.loading.twfile import is_program
from tilewright.model import source_of


@takes_images
def compile_model(
    model_path: ModelPath,
    paths: SamplePaths = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="The file to write.  [default: MODEL, ending in .tw]"),
    ] = None,
    shapes: Shapes = None,
    images: ImageOptions = DEFAULT_IMAGES,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="NAME",
            help="An instruction set, such as avx2. Repeat it for several.  [default: this CPU's]",
        ),
    ] = None,
    threads: Threads = None,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Write one .tw file, from which a process starts without compiling.

    A size in --shape may be a range, as in 1,3,32:1280,32:1280.
    """
    model = tw.load(model_path, threads=threads, exact=exact, precision=precision)
    output = output or model_path.with_suffix(".tw")
    show_coverage(
        output,
        model,
        save(source_of(model), output, trials_for(model, paths or [], shapes or [], images), targets or None),
    )
    show(f"{output}: {output.stat().st_size / 1e6:.1f} MB")
    if not is_program(output):
        warn(f"{output}: its compiled code will be used only under a name that ends in .tw.")
