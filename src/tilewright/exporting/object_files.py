"""Wraps a `Section` as a relocatable object in each system's format: ELF, COFF or Mach-O.

Each has the one section, a symbol for each export, and a relocation for each jump to a function of the system.
"""

import struct
from collections.abc import Callable, Iterable, Mapping

from tilewright.exporting.code import Section
from tilewright.jit.image import ALIGNMENT, pad

Exports = Mapping[str, int]
"""The offset of each function that the object defines, by its name."""


class _Strings:
    """A table of names that each end in a zero."""

    def __init__(self, start: bytes) -> None:
        self.content = bytearray(start)

    def add(self, name: str) -> int:
        offset = len(self.content)
        self.content += name.encode() + b"\0"
        return offset


def _symbol_numbers(section: Section, exports: Exports, first: int = 0) -> dict[str, int]:
    """The exports, and then the imports."""
    names = [*sorted(exports), *sorted({name for _, name in section.imports})]
    return {name: number for number, name in enumerate(names, first)}


def _appended(file: bytearray, parts: Iterable[bytes | bytearray]) -> list[int]:
    """Append each part at an aligned offset, and give those offsets."""
    offsets = []
    for part in parts:
        offsets.append(pad(file, ALIGNMENT))
        file += part
    return offsets


def elf(section: Section, exports: Exports) -> bytes:
    header = struct.Struct("<4s5B7xHHIQQQIHHHHHH")
    section_header = struct.Struct("<IIQQQQIIQQ")
    symbol = struct.Struct("<IBBHQQ")
    relocation = struct.Struct("<QIIq")
    global_function = 0x12
    # The jumps are R_X86_64_PLT32 and R_AARCH64_JUMP26.
    machine, jump, addend = (62, 4, -4) if section.is_x86 else (183, 282, 0)
    numbers = _symbol_numbers(section, exports, first=1)
    strings = _Strings(b"\0")
    symbols = bytes(symbol.size) + b"".join(
        symbol.pack(strings.add(name), global_function, 0, name in exports, exports.get(name, 0), 0) for name in numbers
    )
    relocations = b"".join(relocation.pack(offset, jump, numbers[name], addend) for offset, name in section.imports)
    # Sections 1 to 5: the content, sh_name, sh_type, sh_flags, sh_link, sh_info, sh_addralign and sh_entsize.
    rows: list[tuple[bytes | bytearray, int, int, int, int, int, int, int]] = [
        (section.content, strings.add(".text"), 1, 0x06, 0, 0, ALIGNMENT, 0),
        (symbols, strings.add(".symtab"), 2, 0, 3, 1, 8, symbol.size),
        (strings.content, strings.add(".strtab"), 3, 0, 0, 0, 1, 0),
        (relocations, strings.add(".rela.text"), 4, 0x40, 2, 1, 8, relocation.size),
        # Without this empty section, a linker would make the program's stack executable.
        (b"", strings.add(".note.GNU-stack"), 1, 0, 0, 0, 1, 0),
    ]
    file = bytearray(header.size)
    table = bytes(section_header.size)
    for content, name, kind, flags, *rest in rows:
        (offset,) = _appended(file, [content])
        table += section_header.pack(name, kind, flags, 0, offset, len(content), *rest)
    (table_offset,) = _appended(file, [table])
    identity = (b"\x7fELF", 2, 1, 1, 0, 0)  # 64 bits, little-endian, version 1, System V
    sizes = (header.size, 0, 0, section_header.size, len(rows) + 1)
    header.pack_into(file, 0, *identity, 1, machine, 1, 0, 0, table_offset, 0, *sizes, 3)
    return bytes(file)


def coff(section: Section, exports: Exports) -> bytes:
    header = struct.Struct("<HHIIIHH")
    section_header = struct.Struct("<8sIIIIIIHHI")
    symbol = struct.Struct("<4xIIhHBB")
    relocation = struct.Struct("<IIH")
    external_function = (0x20, 2, 0)
    flags = 0x60700020  # Code, aligned to 64 bytes, that is read and executed
    # The jumps are IMAGE_REL_AMD64_REL32 and IMAGE_REL_ARM64_BRANCH26.
    machine, jump = (0x8664, 4) if section.is_x86 else (0xAA64, 3)
    numbers = _symbol_numbers(section, exports)
    strings = _Strings(bytes(4))
    symbols = b"".join(
        symbol.pack(strings.add(name), exports.get(name, 0), name in exports, *external_function) for name in numbers
    )
    struct.pack_into("<I", strings.content, 0, len(strings.content))
    relocations = b"".join(relocation.pack(offset, numbers[name], jump) for offset, name in section.imports)
    file = bytearray(header.size + section_header.size)
    code_at, relocations_at, symbols_at = _appended(file, [section.content, relocations, symbols + strings.content])
    header.pack_into(file, 0, machine, 1, 0, symbols_at, len(numbers), 0, 0)
    places = (len(section.content), code_at, relocations_at, 0, len(section.imports), 0)
    section_header.pack_into(file, header.size, b".text", 0, 0, *places, flags)
    return bytes(file)


def mach_o(section: Section, exports: Exports) -> bytes:
    header = struct.Struct("<7I4x")
    segment = struct.Struct("<II16xQQQQIIII")
    section_header = struct.Struct("<16s16sQQIIIII12x")
    build_version = struct.Struct("<6I")
    symbol_table = struct.Struct("<6I")
    symbol_ranges = struct.Struct("<8I48x")
    symbol = struct.Struct("<IBBHQ")
    defined = 0x0F
    undefined = 0x01
    macos_11 = (1, 11 << 16)
    instructions = 0x80000400
    # X86_64_RELOC_BRANCH and ARM64_RELOC_BRANCH26 are both 2: here external, of 4 bytes, and relative.
    jump = 0x2D << 24
    cpu = (0x01000007, 3) if section.is_x86 else (0x0100000C, 0)
    numbers = _symbol_numbers(section, exports)
    strings = _Strings(b"\0")
    symbols = b""
    for name in numbers:
        kind = defined if name in exports else undefined
        symbols += symbol.pack(strings.add(f"_{name}"), kind, name in exports, 0, exports.get(name, 0))
    relocations = b"".join(struct.pack("<II", offset, jump | numbers[name]) for offset, name in section.imports)
    command_bytes = sum(each.size for each in (segment, section_header, build_version, symbol_table, symbol_ranges))
    file = bytearray(header.size + command_bytes)
    pad(strings.content, 8)
    code_at, relocations_at, symbols_at, strings_at = _appended(
        file, [section.content, relocations, symbols, strings.content]
    )
    size = len(section.content)
    places = (size, code_at, ALIGNMENT.bit_length() - 1, relocations_at, len(section.imports))
    commands = [
        header.pack(0xFEEDFACF, *cpu, 1, 4, command_bytes, 0),
        segment.pack(0x19, segment.size + section_header.size, 0, size, code_at, size, 7, 7, 1, 0),
        section_header.pack(b"__text", b"__TEXT", 0, *places, instructions),
        build_version.pack(0x32, build_version.size, *macos_11, 0, 0),
        symbol_table.pack(0x02, symbol_table.size, symbols_at, len(numbers), strings_at, len(strings.content)),
        symbol_ranges.pack(0x0B, symbol_ranges.size, 0, 0, 0, len(exports), len(exports), len(numbers) - len(exports)),
    ]
    file[: header.size + command_bytes] = b"".join(commands)
    return bytes(file)


WRITERS: dict[str, Callable[[Section, Exports], bytes]] = {"linux": elf, "windows": coff, "macos": mach_o}
