"""Writing a model's outputs to a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.support.atomic import open_atomically

# A zip file gives a member's name 16 bits for its length.
_LONGEST_NAME = 65_535


def tensors_of(results: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A run's results, with the items of a sequence as `name[0]`, `name[1]`, ..., and without empty optionals."""
    tensors: dict[str, np.ndarray] = {}
    for name, result in results.items():
        if isinstance(result, list):
            tensors |= {f"{name}[{number}]": item for number, item in enumerate(result)}
        elif result is not None:
            tensors[name] = result
    return tensors


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], comment: bytes = b"") -> None:
    """Write a .npz file. `numpy.savez` takes the names as keywords, so it cannot store an output named `file`."""
    import zipfile

    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(_member_name(name), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _member_name(name: str) -> str:
    """An output's name in the zip file. "..", backslashes and control characters are escaped as in a URL."""
    letters = (x if x.isprintable() and x not in "%\\" else quote(x, errors="surrogatepass") for x in str(name))
    member = "".join(letters).replace("..", "%2E%2E") + ".npy"
    if len(member.encode()) > _LONGEST_NAME:
        raise UnsupportedError(f"The name of the output {name[:40]!r}... is too long for a .npz file.")
    return member
