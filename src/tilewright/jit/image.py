"""A kernel's machine code as plain bytes, which run wherever they are put."""

import struct
from typing import NamedTuple

ALIGNMENT = 64
"""An image starts at a multiple of this. Its vector constants and its hot loops rely on that."""
STUB_BYTES = 16
"""A stub is 8 bytes of code that jump to the address in the next 8."""
_HEADER = struct.Struct("<II")  # The entry, and the bytes that the names of the imports take.


class Image(NamedTuple):
    """Instructions, constants and jump tables. They refer to each other by distance, and are never written to."""

    code: bytes
    entry: int
    """The offset of the kernel's function."""
    imports: tuple[str, ...] = ()
    """The system's functions that it calls, as C spells them. `code` ends with a stub for each, in this order."""

    def stubs(self) -> dict[str, int]:
        """The offset of each import's stub. Nothing else in the code leads outside it."""
        first = len(self.code) - STUB_BYTES * len(self.imports)
        return {name: first + STUB_BYTES * number for number, name in enumerate(self.imports)}

    def encoded(self) -> bytes:
        names = " ".join(self.imports).encode()
        return _HEADER.pack(self.entry, len(names)) + names + self.code

    @classmethod
    def decoded(cls, content: bytes | memoryview) -> "Image":
        """The inverse of `encoded`. Whoever stores an image must have checked that it is whole."""
        entry, name_bytes = _HEADER.unpack_from(content)
        start = _HEADER.size + name_bytes
        return cls(bytes(content[start:]), entry, tuple(str(content[_HEADER.size : start], "ascii").split()))


def pad(code: bytearray, alignment: int) -> int:
    """Lengthen `code` to a multiple of `alignment`, and give its new length."""
    code += bytes(-len(code) % alignment)
    return len(code)
