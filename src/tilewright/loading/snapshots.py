"""Gives a file's bytes as they are now, whatever is done to the file later.

A map of the file itself would not do: overwriting the file changes the map, and truncating it kills the process. So a
large file is copied to the user's temporary folder, and every process that loads the same file maps that one copy.
Each holds a shared lock on the copy, and a copy that nobody has locked is deleted.
"""

import contextlib
import hashlib
import logging
import mmap
import os
import shutil
import sys
import weakref
from pathlib import Path
from typing import BinaryIO

from tilewright.runtime.memory import allocate_lasting
from tilewright.support import forking

if sys.platform != "win32":
    import fcntl

# A smaller file is lost in the 50 MB that each process takes anyway.
LEAST_SHARED_BYTES = 4 << 20
# The chunk stays in L2 between its read and its write.
_CHUNK_BYTES = 256 << 10
_log = logging.getLogger(__name__)


def snapshot(file: BinaryIO) -> mmap.mmap | memoryview:
    """The content of a regular file, read-only and aligned for any vector."""
    status = os.fstat(file.fileno())
    if status.st_size >= LEAST_SHARED_BYTES and sys.platform != "win32":
        try:
            return _shared_copy(file, status)
        except OSError as error:
            _log.info("%s is read into this process's own memory, because it cannot be shared: %s", file.name, error)
    memory = allocate_lasting(status.st_size).data
    file.seek(0)
    return memory[: file.readinto(memory)].toreadonly()  # type: ignore[attr-defined]


def _shared_copy(file: BinaryIO, status: os.stat_result) -> mmap.mmap:
    folder = _private_folder()
    # A process that was killed has left its copy behind.
    _delete_unlocked(folder)
    path = folder / _name_of_version(file, status)
    with contextlib.ExitStack() as release:
        release.callback(_delete_unlocked, folder)
        # A child that was forked during the copying would keep the exclusive lock if this process died.
        with forking.lock:
            lock: BinaryIO
            try:
                lock = release.enter_context(path.open("xb"))
            except FileExistsError:
                lock = release.enter_context(path.open("rb"))
            else:
                fcntl.flock(lock, fcntl.LOCK_EX)
                file.seek(0)
                shutil.copyfileobj(file, lock, _CHUNK_BYTES)
                lock.flush()
            # This waits for any other process that is still writing the copy.
            fcntl.flock(lock, fcntl.LOCK_SH)
        # The map gets a descriptor of its own, or else it would keep the lock until after the deletion.
        with path.open("rb") as copy:
            if os.fstat(copy.fileno()).st_size != status.st_size:
                raise OSError("its copy was not finished")
            mapped = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
        weakref.finalize(mapped, release.pop_all().close)
    return mapped


def _private_folder() -> Path:
    """The copies hold machine code, so nobody else may be able to write there."""
    folder = Path(forking.imported("tempfile").gettempdir(), f"tilewright-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if folder.is_symlink() or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise OSError(f"{folder} is not this user's alone")
    return folder


def _name_of_version(file: BinaryIO, status: os.stat_result) -> str:
    """A file's times may be coarse, so its first page counts too: that of a `.tw` file has a checksum of the rest."""
    file.seek(0)
    facts = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(repr(facts).encode() + file.read(mmap.PAGESIZE)).hexdigest() + ".copy"


def _delete_unlocked(folder: Path) -> None:
    """Deleting a copy never harms a process that has it mapped."""
    for path in folder.glob("*.copy"):
        with contextlib.suppress(OSError), path.open("rb") as copy:
            fcntl.flock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
