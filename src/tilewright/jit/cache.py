"""The disk cache of compiled kernels. Any fault in it costs a compile, and nothing more.

A file is named by the hash of its kernel's IR, target and LLVM version. It holds `MAGIC`, then a SHA-256 over its
name and its object code, then that code.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAGIC = b"tilewright kernel 1\n"
# A kernel is 2 to 30 kB, so this holds thousands: every kernel of dozens of models.
CAPACITY_BYTES = 128 << 20


def cache_folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tilewright")


def read(name: str) -> bytes | None:
    """The content stored under `name`, if it is whole and nobody else could have written it."""
    try:
        with open(cache_folder() / name, "rb") as file:
            stat = os.fstat(file.fileno())
            if stat.st_size > CAPACITY_BYTES or not _is_trusted(stat):
                return None
            data = file.read()
    except OSError:
        return None
    content = data[len(MAGIC) + hashlib.sha256().digest_size :]
    return content if data == _seal(name, content) else None


def write(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=folder, suffix=".kernel")
        try:
            with open(handle, "wb") as file:
                file.write(_seal(name, content))
            os.replace(partial, folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)
        # Listing the folder costs as much as a small compile, so one write in sixteen does it.
        if name.startswith("0"):
            trim(folder)


def trim(folder: Path) -> None:
    """Delete the oldest kernels until the rest fit the capacity."""
    files = sorted(((path.stat(), path) for path in folder.glob("*.kernel")), key=lambda file: -file[0].st_mtime)
    total = 0
    for stat, path in files:
        total += stat.st_size
        if total > CAPACITY_BYTES:
            path.unlink(missing_ok=True)


def _seal(name: str, content: bytes) -> bytes:
    return MAGIC + hashlib.sha256(name.encode() + content).digest() + content


def _is_trusted(stat: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        return True
    return stat.st_uid in (0, os.geteuid()) and not stat.st_mode & 0o022
