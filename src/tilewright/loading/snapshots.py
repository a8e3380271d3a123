"""Opens a `.tw` file as it is now, whatever is done to the file later.

A map of the file itself would not do: overwriting the file changes the map, and truncating it kills the process. So a
large file is copied to the user's temporary folder, and every process that loads the same file maps that one copy.
A process holds an exclusive lock on a copy while it writes it, and a shared lock while it has it mapped.
"""

import contextlib
import logging
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import Error
from tilewright.loading.container import Container, checksum
from tilewright.runtime.memory import allocate_lasting
from tilewright.support import forking

if sys.platform != "win32":
    import fcntl

# Sharing a smaller file saves little beside the 50 MB that each process takes anyway.
LEAST_SHARED_BYTES = 4 << 20
# Copies that no process uses are kept for the next start, up to this size in all.
MOST_IDLE_BYTES = 1 << 30
# Linux can keep a write of this size in one huge page, which is quicker to fill and to map.
_CHUNK_BYTES = 2 << 20
_log = logging.getLogger(__name__)


def snapshot(file: BinaryIO) -> Container:
    """The content of a regular file, with its sections aligned for any vector."""
    status = os.fstat(file.fileno())
    if status.st_size >= LEAST_SHARED_BYTES and sys.platform != "win32":
        try:
            return _shared_copy(file, _private_folder() / _name_of_version(file, status))
        # The copy may be unfinished or damaged. If the fault is the file's, it shows again below.
        except (OSError, ValueError, Error) as error:
            _log.info("%s is read into this process's own memory, because its copy failed: %s", file.name, error)
    return private_copy(file)


def private_copy(file: BinaryIO) -> Container:
    """The content of a regular file, in this process's own memory."""
    memory = allocate_lasting(os.fstat(file.fileno()).st_size).data
    file.seek(0)
    return Container(memory[: file.readinto(memory)].toreadonly())  # type: ignore[attr-defined]


def _shared_copy(file: BinaryIO, path: Path) -> Container:
    try:
        if not path.exists() and not _rename_equal_copy(file, path):
            with contextlib.suppress(FileExistsError):
                _write_copy(file, path)
        with path.open("rb") as copy:
            # This waits for a process that is still writing the copy. The lock lasts as long as the map.
            fcntl.flock(copy, fcntl.LOCK_SH)
            return Container(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _rename_equal_copy(file: BinaryIO, path: Path) -> bool:
    """Give `path` to the copy that the same bytes got under another name or time, and say whether there is one."""
    for other in path.parent.glob(f"{path.name.partition('-')[0]}-*.copy"):
        with contextlib.suppress(OSError), other.open("rb") as copy:
            fcntl.flock(copy, fcntl.LOCK_SH)
            if all(chunk == copy.read(_CHUNK_BYTES) for chunk in _chunks(file)):
                other.rename(path)
                return True
    return False


def _write_copy(file: BinaryIO, path: Path) -> None:
    # A child that was forked meanwhile would keep the exclusive lock for good.
    with forking.lock, path.open("xb") as copy:
        fcntl.flock(copy, fcntl.LOCK_EX)
        _trim(path.parent)
        copy.writelines(_chunks(file))


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def _private_folder() -> Path:
    """The folder of the copies. They hold machine code, so no other user may be able to write there."""
    # Not tempfile: it is slow to import, and falls back to the working folder.
    folder = Path(os.environ.get("TMPDIR") or "/tmp", f"tilewright-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if folder.is_symlink() or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise OSError(f"{folder} is not this user's alone")
    return folder


def _name_of_version(file: BinaryIO, status: os.stat_result) -> str:
    """A name for the file's present content: a hash of its first page, with its checksums, and one of its times."""
    file.seek(0)
    start = f"{status.st_size} ".encode() + file.read(mmap.PAGESIZE)
    version = repr((status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)).encode()
    return "-".join(f"{checksum(part):016x}" for part in (start, version)) + ".copy"


def _trim(folder: Path) -> None:
    """Delete the oldest copies that no process has locked, until the rest of those fit `MOST_IDLE_BYTES`."""
    idle = {}
    for path in folder.glob("*.copy"):
        with contextlib.suppress(OSError), path.open("rb") as copy:
            fcntl.flock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB)
            idle[path] = os.fstat(copy.fileno())
    total = 0
    for path, status in sorted(idle.items(), key=lambda item: -item[1].st_mtime_ns):
        total += status.st_size
        if total > MOST_IDLE_BYTES:
            path.unlink(missing_ok=True)
