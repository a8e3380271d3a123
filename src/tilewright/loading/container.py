"""The bytes of a `.tw` file: a header, an index and numbered sections, all under checksums.

| Bytes | Content, with numbers in little-endian order |
|---|---|
| 0 to 8 | `MAGIC` |
| 8 to 12 | The format |
| 12 to 16 | The CRC-32 of the index |
| 16 to 24 | The size of the index |
| 24 to 32 | The size of the file |
| 32 to 36 | The CRC-32 of the bytes so far |

Every later format keeps this header. The index follows it, and is the JSON object `{"contents": ..., "sections":
[[offset, size, checksum], ...]}`. Offsets count from the first page after the index. Every other byte is zero.
A section's checksum is its 64-bit XXH3 hash.
"""

import contextlib
import json
import mmap
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.loading import format_1
from tilewright.sizes.rounding import round_up
from tilewright.support.forking import imported

# As in PNG, a transfer that takes the file for text spoils these bytes first.
MAGIC = b"\x89TWR\r\n\x1a\n"
FORMAT = 2
PAGE = 4096
_FIELDS = struct.Struct("<8sIIQQ")
_HEADER_CRC = struct.Struct("<I")
_HEADER_BYTES = _FIELDS.size + _HEADER_CRC.size
# Sections smaller than a page are aligned for the widest vector.
_SMALL_ALIGNMENT = 64


def is_container(start: bytes) -> bool:
    """Whether a file with these first bytes is a `.tw` file, or what is left of one."""
    return bool(start) and MAGIC.startswith(start[: len(MAGIC)])


def write(file: BinaryIO, contents: dict[str, Any], sections: Sequence[bytes | memoryview]) -> None:
    """Write a container. `contents` is any JSON. A section of a page or more starts on a page."""
    places = []
    end = 0
    for section in sections:
        offset = round_up(end, PAGE if len(section) >= PAGE else _SMALL_ALIGNMENT)
        places.append((offset, len(section), checksum(section)))
        end = offset + len(section)
    index = json.dumps({"contents": contents, "sections": places}).encode()
    start = round_up(_HEADER_BYTES + len(index), PAGE)
    fields = _FIELDS.pack(MAGIC, FORMAT, zlib.crc32(index), len(index), start + end)
    file.write((fields + _HEADER_CRC.pack(zlib.crc32(fields)) + index).ljust(start, b"\0"))
    written = 0
    for section, (offset, size, _) in zip(sections, places):
        file.write(bytes(offset - written))
        file.write(section)
        written = offset + size


class Container:
    """A file, mapped or in memory, of which every byte has been checked."""

    def __init__(self, data: mmap.mmap | memoryview | bytes) -> None:
        self._data = data
        self._view = memoryview(data)
        self.format, index_bytes = _format_and_index(self._view)
        checksum_of = _CHECKSUM_BY_FORMAT[self.format]
        self.index_checksum = zlib.crc32(index_bytes)
        end = _HEADER_BYTES + len(index_bytes)
        start = round_up(end, PAGE)
        self._places: list[tuple[int, int]] = []
        with reading_index():
            index = json.loads(index_bytes)
            self.contents: dict[str, Any] = index["contents"]
            for distance, size, expected in index["sections"]:
                offset = start + distance
                if not end <= offset <= offset + size <= len(self._view):
                    raise _damaged("its sections overlap, or lie outside it")
                padding = self._view[end:offset].tobytes()
                if padding != bytes(len(padding)) or checksum_of(self._view[offset : offset + size]) != expected:
                    raise _damaged(f"bytes {end:,} to {offset + size:,} fail their checksum")
                self._places.append((offset, size))
                end = offset + size

    def section(self, number: int) -> memoryview:
        """A read-only view of a section, which keeps the file's bytes alive."""
        offset, size = self._places[number]
        return self._view[offset : offset + size]

    def unmap_from(self, number: int) -> None:
        """Take this section and the later ones out of the process's resident memory. They can still be read."""
        start = round_up(self._places[number][0], mmap.PAGESIZE)
        if isinstance(self._data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and start < len(self._data):
            with contextlib.suppress(OSError):
                self._data.madvise(mmap.MADV_DONTNEED, start)


@contextlib.contextmanager
def reading_index() -> Iterator[None]:
    """Refuse an index that has the wrong structure. Its checksum does not show that Tilewright wrote it."""
    try:
        yield
    except Error:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise _damaged("its index is malformed") from None


def checksum(data: bytes | memoryview) -> int:
    """XXH3 runs at the speed of memory. A CRC of all the weights would take a third of a start."""
    # Only .tw files need xxhash, so other starts do not import it.
    return int(imported("xxhash").xxh3_64_intdigest(data))


_CHECKSUM_BY_FORMAT = {1: format_1.checksum, FORMAT: checksum}


def _format_and_index(data: memoryview) -> tuple[int, bytes]:
    if len(data) < _HEADER_BYTES:
        raise _damaged(f"it is truncated to {len(data)} bytes")
    fields = data[: _FIELDS.size]
    if (zlib.crc32(fields),) != _HEADER_CRC.unpack_from(data, _FIELDS.size):
        raise _damaged("its header fails its checksum")
    _, version, index_crc, index_size, size = _FIELDS.unpack(fields)
    if version not in _CHECKSUM_BY_FORMAT:
        raise UnsupportedError(
            f"it is a .tw file of format {version}, but this release reads up to {FORMAT}. Upgrade Tilewright."
        )
    if len(data) < size:
        raise _damaged(f"it is truncated to {len(data):,} of its {size:,} bytes")
    if len(data) > size:
        raise _damaged(f"it has {len(data):,} bytes, but was written with {size:,}")
    index = data[_HEADER_BYTES : _HEADER_BYTES + index_size].tobytes()
    if zlib.crc32(index) != index_crc:
        raise _damaged("its index fails its checksum")
    return version, index


def _damaged(fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"this .tw file is damaged: {fault}. Copy it again, or compile the model again.")
