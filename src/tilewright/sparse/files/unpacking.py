"""Bounds what a compressed file may unpack to."""

import gzip
import io
from typing import Any, BinaryIO

from tilewright.errors import InvalidArgumentError

# Indices shrink 3 to 10 times. Deflate can reach 1,000, so a megabyte could ask for a gigabyte.
_ALWAYS_BYTES, _MOST_RATIO = 64 << 20, 200


def check_unpacked(size: int, packed_size: int) -> None:
    if size > _ALWAYS_BYTES + _MOST_RATIO * packed_size:
        raise InvalidArgumentError(
            f"{packed_size:,} of its bytes unpack to {size:,}, but the most is {_ALWAYS_BYTES >> 20} MiB and "
            f"{_MOST_RATIO} times their size. If you trust the file, store it without compression."
        )


class Gunzipped(io.RawIOBase):
    """The content of a gzip file. It is counted as it is read, because the size in the file's trailer may lie."""

    def __init__(self, file: BinaryIO, packed_size: int) -> None:
        self._content, self._packed_size, self._size = gzip.GzipFile(fileobj=file), packed_size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._content.readinto(buffer)
        self._size += count
        check_unpacked(self._size, self._packed_size)
        return count
