"""The disk cache of compiled kernels. Any fault in it costs a compile, and nothing more.

A file holds `MAGIC`, then a SHA-256 over its name and its content, then that content. A `.kernel` file is an
`Image`, named by the hash of its IR, target and LLVM version. A `.trace` file leads there from the kernel's function.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.support.forking import imported
from tilewright.support.hashing import sha256

MAGIC = b"tilewright kernel 1\n"
# A kernel is 2 to 30 kB, so this holds thousands: every kernel of dozens of models.
CAPACITY_BYTES = 128 << 20
# Each trace takes one block of the disk, and each build of Tilewright has its own.
MOST_TRACES = 8192


def cache_folder() -> Path:
    """The cache's folder. A user with no home, as in a container under an arbitrary user id, gets `OSError`."""
    chosen = os.environ.get("TILEWRIGHT_CACHE")
    try:
        return Path(chosen or imported("platformdirs").user_cache_dir("tilewright")).expanduser()
    except (RuntimeError, KeyError):
        raise OSError("this user has no home folder") from None


def read(name: str) -> bytes | None:
    """The content stored under `name`, if it is whole and nobody else could have written it."""
    try:
        with open(cache_folder() / name, "rb", opener=open_at_once) as file:
            status = os.fstat(file.fileno())
            if status.st_size > CAPACITY_BYTES or not is_trusted(status):
                return None
            data = file.read()
    except OSError:
        return None
    content = data[len(MAGIC) + sha256().digest_size :]
    return content if data == _seal(name, content) else None


def write(name: str, content: bytes) -> bool:
    """Store an entry, and say whether that worked."""
    with contextlib.suppress(OSError):
        _store(name, content)
        # Listing the folder costs as much as a small compile, so one write in sixteen does it.
        if name.startswith("0") and name.endswith(".trace"):
            trim_traces()
        elif name.startswith("0"):
            trim()
        return True
    return False


def write_fault() -> str | None:
    """Why a large kernel could not be stored now, or None if it could."""
    name = f"trial{os.getpid()}.kernel"
    try:
        _store(name, bytes(64 << 10))
        (cache_folder() / name).unlink(missing_ok=True)
    except OSError as error:
        return error.strerror or str(error)
    return None


def kernels() -> dict[Path, os.stat_result]:
    """The stored kernels, newest first."""
    return newest_first("*.kernel")


def newest_first(pattern: str) -> dict[Path, os.stat_result]:
    found = {}
    with contextlib.suppress(OSError):
        for path in cache_folder().glob(pattern):
            # Another process may rename or delete it at any moment.
            with contextlib.suppress(OSError):
                found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda item: -item[1].st_mtime))


def trim_traces() -> None:
    """If there are too many traces, delete the older half, so that their ages need seldom be read."""
    if sum(name.endswith(".trace") for name in os.listdir(cache_folder())) > MOST_TRACES:
        for path in list(newest_first("*.trace"))[MOST_TRACES // 2 :]:
            with contextlib.suppress(OSError):
                path.unlink()


def trim() -> None:
    """Delete the oldest kernels until the rest fit the capacity."""
    trim_to(CAPACITY_BYTES, kernels())


def trim_to(capacity: int, files: dict[Path, os.stat_result]) -> None:
    """Delete the last of `files` until the rest fit `capacity` bytes."""
    total = 0
    for path, status in files.items():
        total += status.st_size
        if total > capacity:
            with contextlib.suppress(OSError):
                path.unlink()


def _store(name: str, content: bytes) -> None:
    with replacing(cache_folder() / name) as file:
        file.write(_seal(name, content))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file of this user's alone, which takes the place of `path`, in the cache, once it is whole."""
    for folder in (cache_folder(), path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # With the same suffix, what a killed process leaves behind is trimmed like the rest.
    # Not tempfile: on Windows it tries billions of names in a folder that the user may not write.
    partial = path.with_stem(os.urandom(8).hex())
    try:
        with open(partial, "xb", opener=_open_privately) as file:
            yield file
        # Windows refuses this while another process reads the old file, which then stays.
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def open_at_once(path: str, flags: int) -> int:
    """Open without blocking, because a named pipe would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _seal(name: str, content: bytes) -> bytes:
    return MAGIC + sha256(name.encode() + content).digest() + content


def is_trusted(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        return True
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022
