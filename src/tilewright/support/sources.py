"""Identifies this build of Tilewright by its source files, for whatever is stored and is valid for one build only."""

import os
import time
from functools import cache

from tilewright.support.hashing import sha256
from tilewright.support.lazy import IMPORT_TIME

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


@cache
def source_digest() -> str | None:
    """A hash of every source file. It is None in a frozen program, and if the files are not those that were loaded."""
    if "support/sources.py" not in _source_files():
        return None
    digest = sha256()
    try:
        for name in _source_files():
            with open(f"{_PACKAGE}/{name}", "rb", buffering=0) as file:
                content = file.read()
                if _is_since_import(os.fstat(file.fileno()).st_mtime):
                    return None
            digest.update(f"{name} {len(content)}\n".encode() + content)
    except OSError:
        return None
    return digest.hexdigest()


@cache
def source_stamp() -> str | None:
    """Like `source_digest`, from the files' sizes and times alone, as Python tells its bytecode. That is quicker."""
    statuses = _statuses()
    if not statuses or _any_is_since_import(statuses):
        return None
    return repr([(name, status.st_size, status.st_mtime_ns) for name, status in zip(_source_files(), statuses)])


def is_edited() -> bool:
    """Whether a source file has changed since the package was imported, so that the loaded code may differ from it."""
    statuses = _statuses()
    return statuses is None or _any_is_since_import(statuses)


def _statuses() -> list[os.stat_result] | None:
    try:
        return [os.stat(f"{_PACKAGE}/{name}") for name in _source_files()]
    except OSError:
        return None


def _any_is_since_import(statuses: list[os.stat_result]) -> bool:
    # An installer may give a new file an old mtime, as conda and rsync do. It cannot set the ctime.
    return any(_is_since_import(status.st_mtime) or _is_since_import(status.st_ctime) for status in statuses)


def _is_since_import(moment: float) -> bool:
    """Whether a file's time lies between the import and now. A later one comes from another machine's clock."""
    return IMPORT_TIME <= moment <= time.time()


@cache
def _source_files() -> list[str]:
    """The paths of the source files inside the package, spelled alike on every system."""
    found = []
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        prefix = folder[len(_PACKAGE) :].replace(os.sep, "/")
        found += [f"{prefix}/{name}".lstrip("/") for name in names if name.endswith(".py")]
    return sorted(found)
