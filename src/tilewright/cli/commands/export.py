"""`tilewright export`: write a model as a C library, which needs no Python and no LLVM."""

from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.coverage import show_coverage, trials_for
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.image_options import DEFAULT_IMAGES, takes_images
from tilewright.cli.options import Exact, ModelPath, Precision, SamplePaths, Shapes
from tilewright.cli.terminal import show, warn
from tilewright.exporting import export as exporting
from tilewright.model import source_of

# Packing and repeats by direct sums are cut into tasks for this many threads, whatever this machine has. Ordinary runs
# get a form for each of several counts.
_THREADS = 4


@takes_images
def export(
    model_path: ModelPath,
    paths: SamplePaths = None,
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write to.")] = Path(),
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The start of the files' and the functions' names.")
    ] = "net",
    shapes: Shapes = None,
    images: ImageOptions = DEFAULT_IMAGES,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="NAME",
            help="An instruction set, such as avx2. Repeat it for several.  [default: all from avx2 or neon up]",
        ),
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(
            "--system",
            metavar="SYSTEM",
            help="linux, windows or macos, alone or followed by -x86-64 or -arm64.  [default: this machine's]",
        ),
    ] = None,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Write a C header, an object file and a weights file.

    A size in --shape may be a range, as in 1,3,32:1280,32:1280.
    """
    model = tw.load(model_path, threads=_THREADS, exact=exact, precision=precision)
    exported = exporting.export(
        source_of(model), folder, name, trials_for(model, paths or [], shapes or [], images), targets, system
    )
    show_coverage(folder / name, model, exported.coverage)
    for caveat in exported.caveats:
        warn(caveat)
    for path in exported.paths:
        show(f"{path}: {path.stat().st_size:,} bytes")
