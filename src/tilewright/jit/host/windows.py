"""Windows describes its CPUs in the records of GetLogicalProcessorInformationEx.

Logical CPUs come in groups of up to 64, and a set of them is a group's number and a mask.
"""

import ctypes
import os
import struct
from collections.abc import Iterator
from functools import cache

from tilewright.jit.host.caches import Cache

RELATION_CORE = 0
RELATION_CACHE = 2
_HEADER = struct.Struct("<II")  # Relationship, Size
_CORE = struct.Struct("<32xQH")  # The first GroupMask: Mask, Group
_CACHE = struct.Struct("<8xBxHII20xQH")  # Level, LineSize, CacheSize, Type, and the first GroupMask
_UNIFIED_CACHE = 0
_DATA_CACHE = 2
PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43
_THIS_PROCESS = ctypes.c_void_p(-1)


def physical_cores() -> int | None:
    mask = affinity()
    return len(_cores()) if mask is None else _count_cores(mask)


def data_caches() -> Iterator[Cache]:
    for level, line_bytes, size, kind, mask, group in _unpack(_CACHE, records(RELATION_CACHE)):
        if kind in (_UNIFIED_CACHE, _DATA_CACHE) and group == 0 and mask & 1:
            yield Cache(level, size, line_bytes, _count_cores(mask))


def arm_features() -> set[str]:
    return {"dotprod"} if _kernel32().IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) else set()


def arm_name() -> str:
    return os.environ.get("PROCESSOR_IDENTIFIER", "")


def affinity() -> int | None:
    """The mask that this process is confined to, as by `start /affinity`, or None if it may run anywhere."""
    own = ctypes.c_size_t(0)
    whole = ctypes.c_size_t(0)
    _kernel32().GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(own), ctypes.byref(whole))
    return None if own.value == whole.value else own.value


def records(relation: int) -> bytes:
    """The system's records, or none if it refuses. The first call only asks for their size."""
    query = _kernel32().GetLogicalProcessorInformationEx
    size = ctypes.c_uint32(0)
    query(relation, None, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    return buffer.raw[: size.value] if query(relation, buffer, ctypes.byref(size)) else b""


def _count_cores(mask: int) -> int:
    """The physical cores that these logical CPUs of the first group lie on."""
    return sum(1 for core_mask, group in _cores() if group == 0 and core_mask & mask)


@cache
def _cores() -> list[tuple[int, ...]]:
    return list(_unpack(_CORE, records(RELATION_CORE)))


def _unpack(layout: struct.Struct, data: bytes) -> Iterator[tuple[int, ...]]:
    position = 0
    while position < len(data):
        yield layout.unpack_from(data, position)
        _, size = _HEADER.unpack_from(data, position)
        position += size


@cache
def _kernel32() -> ctypes.CDLL:
    return ctypes.CDLL("kernel32")
