"""Lists the symbols that a kernel's object code needs from outside, which llvmlite has no call for.

Kernels are 64-bit little-endian objects: Mach-O on macOS, and ELF on Linux and on Windows too.
"""

import struct
from collections.abc import Iterator

from tilewright.errors import UnsupportedError

_ELF_MAGIC = b"\x7fELF\x02\x01"
_ELF_HEADER = struct.Struct("<40xQ12xH")  # e_shoff, e_shnum
_ELF_SECTION = struct.Struct("<4xI16xQQI20x")  # sh_type, sh_offset, sh_size, sh_link
_ELF_SYMBOL = struct.Struct("<I2xH16x")  # st_name, st_shndx
_SHT_SYMTAB = 2
_SHN_UNDEF = 0

_MACHO_MAGIC = b"\xcf\xfa\xed\xfe"
_MACHO_HEADER = struct.Struct("<16xI12x")  # ncmds
_MACHO_COMMAND = struct.Struct("<II")  # cmd, cmdsize
_MACHO_TABLE = struct.Struct("<8xIII")  # symoff, nsyms, stroff
_MACHO_SYMBOL = struct.Struct("<IB11x")  # n_strx, n_type
_LC_SYMTAB = 2
_N_TYPE = 0x0E
_N_UNDF = 0


def undefined_symbols(object_code: bytes) -> set[str]:
    """Their names as C spells them. They include the calls that LLVM's back end added, which are not in the IR."""
    try:
        if object_code.startswith(_ELF_MAGIC):
            return set(_elf_names(object_code))
        if object_code.startswith(_MACHO_MAGIC):
            return {name.removeprefix("_") for name in _macho_names(object_code)}
    except (struct.error, IndexError, ValueError):
        raise UnsupportedError("A kernel's object code has a damaged symbol table.") from None
    raise UnsupportedError("A kernel's object code is neither 64-bit ELF nor Mach-O, so it cannot be loaded.")


def _elf_names(data: bytes) -> Iterator[str]:
    start, count = _ELF_HEADER.unpack_from(data)
    sections = _records(data, _ELF_SECTION, start, count)
    for kind, offset, size, strings_section in sections:
        if kind == _SHT_SYMTAB:
            _, strings, _, _ = sections[strings_section]
            for name, section in _records(data, _ELF_SYMBOL, offset, size // _ELF_SYMBOL.size):
                if section == _SHN_UNDEF and name:
                    yield _string(data, strings + name)


def _macho_names(data: bytes) -> Iterator[str]:
    (commands,) = _MACHO_HEADER.unpack_from(data)
    position = _MACHO_HEADER.size
    for _ in range(commands):
        kind, size = _MACHO_COMMAND.unpack_from(data, position)
        if size < _MACHO_COMMAND.size:
            raise ValueError("a load command has no size")
        if kind == _LC_SYMTAB:
            offset, count, strings = _MACHO_TABLE.unpack_from(data, position)
            for name, flags in _records(data, _MACHO_SYMBOL, offset, count):
                if flags & _N_TYPE == _N_UNDF:
                    yield _string(data, strings + name)
        position += size


def _records(data: bytes, layout: struct.Struct, start: int, count: int) -> list[tuple[int, ...]]:
    return [layout.unpack_from(data, start + number * layout.size) for number in range(count)]


def _string(data: bytes, start: int) -> str:
    return data[start : data.index(b"\0", start)].decode()
