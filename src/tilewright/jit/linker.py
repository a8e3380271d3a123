"""Links the object that LLVM emits for a kernel into an `Image`. llvmlite has no linker but its in-process loader.

An object is ELF for every system, with position-independent code in the small code model. Each relocation in it
is the distance between two places, so it is worked out here once and holds at any address.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.jit.image import ALIGNMENT, STUB_BYTES, Image, pad

_ENTRY = "kernel"
_HEADER = struct.Struct("<18xH20xQ12xH")  # e_machine, e_shoff, e_shnum
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")  # st_name, st_shndx, st_value
_RELOCATION = struct.Struct("<QIIq")  # r_offset, the type and the symbol in r_info, r_addend
_SHT_SYMTAB = 2
_SHT_RELA = 4
_SHF_WRITE = 1
_SHF_ALLOC = 2
_SHN_UNDEF = 0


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
    section: int
    offset: int


def link(elf: bytes) -> Image:
    machine_number, table, count = _HEADER.unpack_from(elf)
    machine = _MACHINES[machine_number]
    sections = [_Section(*_SECTION.unpack_from(elf, table + _SECTION.size * number)) for number in range(count)]
    symbols = _symbols(elf, sections)
    code, starts = _laid_out(elf, sections)
    stubs: dict[str, int] = {}

    def offset_of(symbol: _Symbol) -> int:
        if symbol.section != _SHN_UNDEF:
            return starts[symbol.section] + symbol.offset
        if symbol.name not in stubs:
            stubs[symbol.name] = pad(code, STUB_BYTES)
            code.extend(machine.stub.ljust(STUB_BYTES, b"\0"))
        return stubs[symbol.name]

    for section in sections:
        if section.kind == _SHT_RELA and section.info in starts:
            for offset, kind, number, addend in _RELOCATION.iter_unpack(section.content(elf)):
                if kind not in machine.relocations:
                    raise UnsupportedError(f"A kernel cannot be linked: it has an ELF relocation of type {kind}.")
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", code, place)
                patched = machine.relocations[kind](word, place, offset_of(symbols[number]) + addend)
                struct.pack_into("<I", code, place, patched)
    entry = offset_of(next(symbol for symbol in symbols if symbol.name == _ENTRY))
    return Image(bytes(code), entry, tuple(stubs))


def _symbols(elf: bytes, sections: list[_Section]) -> list[_Symbol]:
    table = next(section for section in sections if section.kind == _SHT_SYMTAB)
    names = sections[table.link].content(elf)
    return [
        _Symbol(names[name : names.index(0, name)].decode(), section, offset)
        for name, section, offset in _SYMBOL.iter_unpack(table.content(elf))
    ]


def _laid_out(elf: bytes, sections: list[_Section]) -> tuple[bytearray, dict[int, int]]:
    """The sections that a run needs, end to end, and the offset of each by its number."""
    code = bytearray()
    starts = {}
    for number, section in enumerate(sections):
        if section.flags & _SHF_ALLOC:
            if section.flags & _SHF_WRITE or section.alignment > ALIGNMENT:
                raise UnsupportedError(f"A kernel's data must be constant, and aligned to at most {ALIGNMENT} bytes.")
            starts[number] = pad(code, max(section.alignment, 1))
            code += section.content(elf)
    return code, starts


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
