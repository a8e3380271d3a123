"""Identifies this build of Tilewright by its source files, for whatever is stored and is valid for one build only."""

import hashlib
import os
import time
from functools import cache

from tilewright.support.lazy import IMPORT_TIME

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


@cache
def source_digest() -> str | None:
    """A hash of every source file. It is None in a frozen program, and if the files are not those that were loaded."""
    digest = hashlib.sha256()
    try:
        for name in _source_files():
            with open(os.path.join(_PACKAGE, name), "rb") as file:
                content = file.read()
            digest.update(f"{name} {len(content)}\n".encode() + content)
    except OSError:
        return None
    return digest.hexdigest() if "support/sources.py" in _source_files() and not is_edited() else None


def is_edited() -> bool:
    """Whether a source file has changed since the package was imported, so that the loaded code may differ from it."""
    try:
        times = [os.stat(os.path.join(_PACKAGE, name)).st_mtime for name in _source_files()]
    except OSError:
        return True
    now = time.time()
    return any(IMPORT_TIME <= modified <= now for modified in times)


@cache
def _source_files() -> list[str]:
    """Their paths inside the package, spelled alike on every system."""
    found = []
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        prefix = folder[len(_PACKAGE) :].replace(os.sep, "/")
        found += [f"{prefix}/{name}".lstrip("/") for name in names if name.endswith(".py")]
    return sorted(found)
