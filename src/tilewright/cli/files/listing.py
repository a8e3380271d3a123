"""Lists the input files in a folder, at any depth."""

import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path


def files_in(folder: Path, failures: list[str], avoided: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files that are not hidden, in order. Links are followed, except back into a folder being listed.

    What cannot be listed is named in `failures`. The `avoided` folders are left out.
    """
    if (real := folder.resolve()) in avoided:
        return
    try:
        with os.scandir(folder) as scan:
            paths = sorted(Path(entry) for entry in scan if not _is_hidden(entry))
    except OSError as error:
        failures.append(f"{folder}: cannot list the folder: {error.strerror}")
        return
    for path in paths:
        if os.path.isdir(path):
            yield from files_in(path, failures, (*avoided, real))
        elif os.path.isfile(path):
            yield path
        else:
            failures.append(f"{path}: it is not a regular file, or is a link that leads nowhere.")


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    """Windows hides files by an attribute, and leaves such files among photos: Thumbs.db and desktop.ini."""
    if sys.platform == "win32" and entry.stat(follow_symlinks=False).st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN:
        return True
    return entry.name.startswith(".")
