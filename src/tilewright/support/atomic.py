"""Replaces a file in one step."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import InvalidArgumentError


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole. As with `open`, links and permissions stay."""
    try:
        # A pipe or a device cannot be replaced without destroying it.
        is_special = path.exists() and not path.is_file()
        with path.open("wb") if is_special else _replacing(Path(os.path.realpath(path))) as file:
            yield file
    except OSError as error:
        raise InvalidArgumentError(f"{path}: cannot write the file: {error.strerror or error}") from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.parent / f".{os.urandom(8).hex()}.partial"
    # Not tempfile: its files are private, and a result should get the permissions of any other new file.
    file = partial.open("xb")
    try:
        with file:
            # There may be no old file, and some file systems have no permissions.
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        # Windows cannot delete a read-only file, which this one is if the old one was.
        with contextlib.suppress(OSError):
            partial.chmod(0o600)
        partial.unlink(missing_ok=True)
