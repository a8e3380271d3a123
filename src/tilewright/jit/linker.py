"""Links the objects that LLVM emits for a kernel and its subroutines into an `Image`. llvmlite has no such linker.

An object is ELF for every system, with position-independent code in the small code model. Each relocation in it
is the distance between two places, so it is worked out here once and holds at any address.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.jit.image import ALIGNMENT, STUB_BYTES, Image, pad

_ENTRY = "kernel"
_HEADER = struct.Struct("<18xH20xQ12xH")  # e_machine, e_shoff, e_shnum
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")  # st_name, st_shndx, st_value
_RELOCATION = struct.Struct("<QIIq")  # r_offset, the type and the symbol in r_info, r_addend
_WORD = struct.Struct("<I")
_SHT_SYMTAB = 2
_SHT_RELA = 4
_SHF_WRITE = 1
_SHF_ALLOC = 2


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    """The section with a symbol table's names."""
    info: int
    """The section that a table of relocations patches."""
    alignment: int

    def content(self, elf: bytes) -> bytes:
        return elf[self.offset : self.offset + self.size]


class _Symbol(NamedTuple):
    name: str
    offset: int | None
    """The symbol's place in the image, or None if another object or the system defines it."""


class _Object:
    """An object file whose sections have been added to the end of `code`."""

    def __init__(self, elf: bytes, code: bytearray) -> None:
        machine, table, count = _HEADER.unpack_from(elf)
        self.machine = _MACHINES[machine]
        self._elf = elf
        self._sections = [_Section(*_SECTION.unpack_from(elf, table + _SECTION.size * n)) for n in range(count)]
        self._starts: dict[int, int] = {}
        """The offset in the image of each section that a run needs, by its number."""
        for number, section in enumerate(self._sections):
            if section.flags & _SHF_ALLOC:
                if section.flags & _SHF_WRITE or section.alignment > ALIGNMENT:
                    raise UnsupportedError(f"A kernel's data must be constant, and aligned to at most {ALIGNMENT}.")
                self._starts[number] = pad(code, max(section.alignment, 1))
                code += section.content(elf)
        self.symbols = list(self._read_symbols())

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """The type of each, the offset in the image that it patches, its symbol and its addend."""
        for section in self._sections:
            if section.kind == _SHT_RELA and section.info in self._starts:
                for offset, kind, number, addend in _RELOCATION.iter_unpack(section.content(self._elf)):
                    yield kind, self._starts[section.info] + offset, self.symbols[number], addend

    def _read_symbols(self) -> Iterator[_Symbol]:
        table = next(section for section in self._sections if section.kind == _SHT_SYMTAB)
        names = self._sections[table.link].content(self._elf)
        for start, section, offset in _SYMBOL.iter_unpack(table.content(self._elf)):
            name = names[start : names.index(0, start)].decode()
            yield _Symbol(name, self._starts[section] + offset if section in self._starts else None)


def link(object_codes: Sequence[bytes]) -> Image:
    code = bytearray()
    objects = [_Object(elf, code) for elf in object_codes]
    machine = objects[0].machine
    defined = {name: offset for each in objects for name, offset in each.symbols if offset is not None}
    imports = []

    def offset_of(symbol: _Symbol) -> int:
        if symbol.offset is not None:
            return symbol.offset
        if symbol.name not in defined:
            imports.append(symbol.name)
            defined[symbol.name] = pad(code, STUB_BYTES)
            code.extend(machine.stub.ljust(STUB_BYTES, b"\0"))
        return defined[symbol.name]

    for each in objects:
        for kind, place, symbol, addend in each.relocations():
            if kind not in machine.relocations:
                raise UnsupportedError(f"A kernel cannot be linked: it has an ELF relocation of type {kind}.")
            (word,) = _WORD.unpack_from(code, place)
            _WORD.pack_into(code, place, machine.relocations[kind](word, place, offset_of(symbol) + addend))
    return Image(bytes(code), defined[_ENTRY], tuple(imports))


# Each relocation takes the 32-bit word at the offset `place`, and makes it refer to the offset `target`.


def _signed(distance: int, bits: int) -> int:
    """`distance` in two's complement."""
    if not -(1 << bits - 1) <= distance < 1 << bits - 1:
        raise UnsupportedError("A kernel cannot be linked: it is too large for its code to reach its constants.")
    return distance % (1 << bits)


def _distance(word: int, place: int, target: int) -> int:
    return _signed(target - place, 32)


def _arm_branch(word: int, place: int, target: int) -> int:
    return word | _signed((target - place) // 4, 26)


def _arm_page(word: int, place: int, target: int) -> int:
    """ADRP counts the pages of memory, which would tie an image to a page's start. ADR counts bytes, so it does not."""
    distance = _signed(target - target % 4096 - place, 21)
    return _ARM_ADR | (distance & 3) << 29 | (distance >> 2) << 5 | word & _ARM_DESTINATION


def _arm_within_page(unit: int, word: int, place: int, target: int) -> int:
    """An ADD, or a load or store of `unit` bytes, adds the rest to what `_arm_page` gave."""
    return word | target % 4096 // unit << 10


def _arm_stub_address(word: int, place: int, target: int) -> int:
    """On Windows, LLVM loads a function's address from a table. That load becomes an ADD which gives its stub."""
    return _arm_within_page(1, _ARM_ADD | word & _ARM_DESTINATION_AND_BASE, place, target)


class _Machine(NamedTuple):
    stub: bytes
    relocations: dict[int, Callable[[int, int, int], int]]


_ARM_ADR = 0x10000000
_ARM_ADD = 0x91000000
_ARM_DESTINATION = 0x1F
_ARM_DESTINATION_AND_BASE = 0x3FF
_EM_X86_64 = 62
_EM_AARCH64 = 183
_MACHINES = {
    _EM_X86_64: _Machine(
        stub=bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
        relocations={
            2: _distance,  # R_X86_64_PC32
            4: _distance,  # R_X86_64_PLT32
        },
    ),
    _EM_AARCH64: _Machine(
        stub=struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, . + 8; br x16
        relocations={
            261: _distance,  # R_AARCH64_PREL32
            275: _arm_page,  # R_AARCH64_ADR_PREL_PG_HI21
            277: partial(_arm_within_page, 1),  # R_AARCH64_ADD_ABS_LO12_NC
            278: partial(_arm_within_page, 1),  # R_AARCH64_LDST8_ABS_LO12_NC
            282: _arm_branch,  # R_AARCH64_JUMP26
            283: _arm_branch,  # R_AARCH64_CALL26
            284: partial(_arm_within_page, 2),  # R_AARCH64_LDST16_ABS_LO12_NC
            285: partial(_arm_within_page, 4),  # R_AARCH64_LDST32_ABS_LO12_NC
            286: partial(_arm_within_page, 8),  # R_AARCH64_LDST64_ABS_LO12_NC
            299: partial(_arm_within_page, 16),  # R_AARCH64_LDST128_ABS_LO12_NC
            311: _arm_page,  # R_AARCH64_ADR_GOT_PAGE
            312: _arm_stub_address,  # R_AARCH64_LD64_GOT_LO12_NC
        },
    ),
}
