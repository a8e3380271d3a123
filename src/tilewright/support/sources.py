"""Identifies this build of Tilewright by its source files, for whatever is stored and is valid for one build only."""

import contextlib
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
    return _is_since_import(*[status.st_mtime for status in statuses], *[status.st_ctime for status in statuses])


def _is_since_import(*moments: float) -> bool:
    """Whether one of these times lies between the import and now. A later one comes from another machine's clock."""
    now = time.time()
    return any(IMPORT_TIME <= moment <= now for moment in moments)


@cache
def _source_files() -> list[str]:
    """The paths of the source files inside the package, spelled alike on every system."""
    return sorted(_sources_under(""))


def _sources_under(prefix: str) -> list[str]:
    """Only a package's name has no dot, so no entry's type is looked up. `os.walk` takes twice as long."""
    found = []
    with contextlib.suppress(OSError):
        for name in os.listdir(f"{_PACKAGE}/{prefix}"):
            if name.endswith(".py"):
                found.append(prefix + name)
            elif "." not in name and name != "__pycache__":
                found += _sources_under(f"{prefix}{name}/")
    return found
