"""Writing a model's outputs to a file."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tilewright.atomic import open_atomically


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a .npz file. `numpy.savez` takes the names as keywords, so it cannot store an output named `file`."""
    import zipfile

    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
