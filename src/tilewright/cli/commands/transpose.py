"""`tilewright transpose`: permute the axes of a sparse tensor in a file."""

from pathlib import Path
from typing import Annotated

import typer

from tilewright import sparse
from tilewright.cli.options import Threads
from tilewright.cli.terminal import format_shape, show
from tilewright.errors import InvalidArgumentError, blame
from tilewright.sparse.files import format_of


def transpose(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A .mtx, .tns or .npz file. Text may be .gz or .bz2.")],
    destination: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write, in any of those formats.")],
    perm: Annotated[
        str | None,
        typer.Option(metavar="AXES", help="The input's axes in their new order, such as 2,0,1.  [default: reversed]"),
    ] = None,
    threads: Threads = None,
) -> None:
    """Permute the axes of a sparse tensor, and write it sorted."""
    # A large file takes a while to read, so what can be refused without it comes first.
    axes = None if perm is None else _parse_axes(perm)
    format_of(destination)
    x = sparse.read(source)
    with blame(source):
        result = sparse.transpose(x, axes, threads=threads)
    sparse.write(destination, result)
    show(f"{destination}: {format_shape(result.shape)} {result.dtype}, entries: {result.nnz}")


def _parse_axes(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]() ").split(",")]
    except ValueError:
        raise InvalidArgumentError(f"--perm is {text!r}, but must be axes joined by ',', such as 2,0,1.") from None
