"""The object's one section, which holds all code and constants. It is never written to, and runs at any address."""

import struct
from collections.abc import Mapping

from tilewright.jit.image import ALIGNMENT, STUB_BYTES, Image, pad

SECTION_ADDRESS = "tw_section"
"""The name of a function that gives the address of the section's start."""

_X86_JUMP = b"\xe9"
_X86_LOAD_ADDRESS = b"\x48\x8d\x05"  # lea rax, [rip + distance]
_X86_RETURN = b"\xc3"
_ARM_JUMP = 0x14000000
_ARM_LOAD_ADDRESS = 0x10000000  # adr x0, distance
_ARM_RETURN = 0xD65F03C0
# On Windows a frame of 4 KiB calls this to touch its rax bytes page by page. MinGW has no function of that name.
_X86_STACK_PROBE = Image(
    bytes.fromhex(
        "4989e2 4989e3 4929c3"  # mov r10, rsp; mov r11, rsp; sub r11, rax
        "4981ea00100000 4d39da 4d0f42d3"  # again: sub r10, 4096; cmp r10, r11; cmovb r10, r11
        "418402 4d39da 77ea c3"  # test [r10], al; cmp r10, r11; ja again; ret
    ),
    entry=0,
)


class Section:
    """Images and data, end to end. Each stub of an image becomes a jump, within the section or to the system."""

    def __init__(self, is_x86: bool) -> None:
        self.is_x86 = is_x86
        self.content = bytearray()
        self.imports: list[tuple[int, str]] = []
        """Each jump that the user's linker completes: the offset of its distance, and the function's name."""
        self._kernels: dict[Image, int] = {}

    def add_data(self, data: bytes) -> int:
        offset = pad(self.content, 8)
        self.content += data
        return offset

    def add_image(self, image: Image, own_functions: Mapping[str, int] | None = None) -> int:
        """The offset of its entry. It may call `own_functions`, whose offsets are given by name."""
        own_functions = dict(own_functions or {})
        if self.is_x86 and "__chkstk" in image.imports:
            own_functions["__chkstk"] = self.add_kernel(_X86_STACK_PROBE)
        start = pad(self.content, ALIGNMENT)
        self.content += image.code
        for name, stub in image.stubs().items():
            code = self._stub(start + stub, name, own_functions)
            self.content[start + stub : start + stub + STUB_BYTES] = code.ljust(STUB_BYTES, b"\0")
        return start + image.entry

    def add_kernel(self, image: Image) -> int:
        """As `add_image`, but only once for all the templates and targets that have this code."""
        if image not in self._kernels:
            self._kernels[image] = self.add_image(image)
        return self._kernels[image]

    def _stub(self, place: int, name: str, own_functions: Mapping[str, int]) -> bytes:
        if name == SECTION_ADDRESS:
            return self._giving_start(place)
        if name not in own_functions:
            self.imports.append((place + len(_X86_JUMP) * self.is_x86, name))
            return _X86_JUMP if self.is_x86 else struct.pack("<I", _ARM_JUMP)
        distance = own_functions[name] - place
        if self.is_x86:
            return _X86_JUMP + struct.pack("<i", distance - len(_X86_JUMP) - 4)
        return struct.pack("<I", _ARM_JUMP | distance // 4 % (1 << 26))

    def _giving_start(self, place: int) -> bytes:
        if self.is_x86:
            return _X86_LOAD_ADDRESS + struct.pack("<i", -place - len(_X86_LOAD_ADDRESS) - 4) + _X86_RETURN
        assert place <= 1 << 20, "ADR reaches 1 MiB, so the host must come before the kernels"
        return struct.pack("<II", _ARM_LOAD_ADDRESS | -place // 4 % (1 << 19) << 5, _ARM_RETURN)
