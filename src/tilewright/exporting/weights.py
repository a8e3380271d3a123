"""The weights file: every constant that a kernel reads, once, before any target has packed it."""

import ctypes
import struct

import numpy as np
import xxhash

from tilewright.exporting.host.opening import checksum_words
from tilewright.exporting.words import WEIGHTS_MAGIC
from tilewright.jit import compile_kernel
from tilewright.jit.image import ALIGNMENT, pad
from tilewright.jit.target import host_targets
from tilewright.loading.archive import spanned_bytes
from tilewright.support.internals import address_of


class Weights:
    def __init__(self) -> None:
        self.content = bytearray()
        self._starts_by_hash: dict[int, int] = {}
        self._offsets: dict[int, tuple[np.ndarray, int]] = {}
        """Each array that has been added, and its offset, by its `id`."""

    def offset_of(self, x: np.ndarray) -> int:
        """Where an array's first element lies."""
        if id(x) not in self._offsets:
            data, offset = spanned_bytes(x)
            start = self._starts_by_hash.setdefault(xxhash.xxh3_128_intdigest(data), len(self.content))
            if start == len(self.content):
                self.content += data
                pad(self.content, ALIGNMENT)
            self._offsets[id(x)] = x, start + offset
        return self._offsets[id(x)][1]

    def checksum(self) -> int:
        """The same kernel checks the file when a program opens it."""
        code = compile_kernel(host_targets()[-1], checksum_words).code
        arguments = (ctypes.c_int64 * 2)(address_of(np.frombuffer(self.content, np.uint8)), len(self.content) // 8)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)(arguments)
        return int(arguments[0])

    def header(self) -> bytes:
        return WEIGHTS_MAGIC + struct.pack("<q", self.checksum())
