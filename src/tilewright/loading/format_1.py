"""The checksum of the sections of a `.tw` file of format 1. Its header and index are those of format 2."""

import zlib

import numpy as np

_COLUMNS = 2053


def checksum(data: bytes | memoryview) -> int:
    """With the data in rows of `_COLUMNS` 64-bit words, the CRC-32 of the columns' sums and of the bytes left over."""
    rows = len(data) // (8 * _COLUMNS)
    if not rows:
        return zlib.crc32(data)
    sums = np.frombuffer(data, "<u8", rows * _COLUMNS).reshape(rows, _COLUMNS).sum(axis=0)
    return zlib.crc32(data[8 * rows * _COLUMNS :], zlib.crc32(sums.astype("<u8").tobytes()))
