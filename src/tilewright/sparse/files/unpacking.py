"""Opens compressed files, and bounds what they may unpack to."""

import gzip
import io
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.errors import InvalidArgumentError, UnsupportedError

# Indices shrink 3 to 10 times. Deflate can reach 1,000, so a megabyte could ask for a gigabyte.
_ALWAYS_BYTES = 64 << 20
_MOST_RATIO = 200


def check_unpacked(size: int, packed_size: int) -> None:
    if size > _ALWAYS_BYTES + _MOST_RATIO * packed_size:
        raise InvalidArgumentError(
            f"{packed_size:,} of its bytes unpack to {size:,}, but the most is {_ALWAYS_BYTES >> 20} MiB and "
            f"{_MOST_RATIO} times their size. If you trust the file, store it without compression."
        )


class Compression(NamedTuple):
    signature: bytes
    """What a compressed file starts with."""
    open: Callable[[Any, str], Any]
    """Takes a file and "rb" or "wb", and gives the stream of its uncompressed content."""


def _open_gzip(file: Any, mode: str) -> Any:
    # With no name and no time in its header, a tensor always gives the same bytes.
    return gzip.GzipFile("", mode, 6, file, mtime=0)


def _open_bzip2(file: Any, mode: str) -> Any:
    try:
        import bz2
    except ImportError:
        raise UnsupportedError("this Python was built without the module bz2.") from None
    return bz2.open(file, mode)


COMPRESSIONS = {".gz": Compression(b"\x1f\x8b", _open_gzip), ".bz2": Compression(b"BZh", _open_bzip2)}


def unpacked(file: io.BufferedReader) -> io.BufferedReader:
    """The file's content. Browsers unpack files and keep their names, so the first bytes tell if it is compressed."""
    for compression in COMPRESSIONS.values():
        if file.peek(len(compression.signature)).startswith(compression.signature):
            return io.BufferedReader(_Bounded(compression.open(file, "rb"), os.fstat(file.fileno()).st_size))
    return file


class _Bounded(io.RawIOBase):
    """Unpacked content. It is counted as it is read, because a size that the file states may lie."""

    def __init__(self, content: io.BufferedIOBase, packed_size: int) -> None:
        self._content = content
        self._packed_size = packed_size
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._content.readinto(buffer)
        self._size += count
        check_unpacked(self._size, self._packed_size)
        return count

    def close(self) -> None:
        self._content.close()
        super().close()
