"""`tilewright check`: tell whether models load, before an application is switched."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.terminal import show
from tilewright.compiler.host_steps import host_nodes
from tilewright.errors import InvalidArgumentError
from tilewright.loading.options import Options
from tilewright.loading.reading import read_source
from tilewright.op import onnx_types
from tilewright.support import progress

_SUFFIXES = (".onnx", ".ort", ".tw")


def check(
    paths: Annotated[
        list[Path], typer.Argument(metavar="MODEL_OR_FOLDER", help="Model files, or folders to search for them.")
    ],
) -> None:
    """Tell whether each model loads, what is missing, and what would run in NumPy. No file's code is run."""
    files = list(dict.fromkeys(file for path in paths for file in _model_files(path)))
    loaded = sum(map(_report, files))
    show(f"{loaded} of {len(files)} {'model loads' if len(files) == 1 else 'models load'}.")
    if loaded < len(files):
        raise typer.Exit(1)


def _model_files(path: Path) -> list[Path]:
    """The file itself, or the models in a folder. Finding none is an error, so that a wrong path fails in CI."""
    if not path.is_dir():
        return [path]
    files = sorted(_search(path))
    if not files:
        raise InvalidArgumentError(f"{path}: it holds no {' or '.join(_SUFFIXES)} file. Name other files one by one.")
    return files


def _search(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        yield from (Path(parent, name) for name in names if name.lower().endswith(_SUFFIXES))


def _report(file: Path) -> bool:
    """Print the verdict on one file, and tell whether it loads."""
    try:
        with progress.activity("loading the model"):
            program = read_source(file, Options.checked(threads=None), runs_code=False).translation().program
    except tw.Error as error:
        verdict = "refused" if isinstance(error, tw.UnsupportedError) else "cannot be loaded"
        show(f"{file}: {verdict}: {error}")
        return False
    times = Counter(name for node in host_nodes(program) for name in onnx_types(node.ops[:1]))
    listing = ", ".join(f"{kind} ({count} times)" if count > 1 else kind for kind, count in sorted(times.items()))
    show(f"{file}: loads. " + (f"These ops would run in NumPy: {listing}." if times else "No op would run in NumPy."))
    return True
