"""An x86 CPU describes itself through the instruction CPUID, in the same way on every system."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

from tilewright.jit import engine
from tilewright.jit.image import Image

# Each function takes an array of four registers, which it reads and overwrites. They are written out as bytes because
# nothing can be compiled before they have run.
_ARRAY_TO_R8 = "4989f8"  # mov r8, rdi
_ARRAY_TO_R8_ON_WINDOWS = "4989c8"  # mov r8, rcx
_READ = "4989d9 418b00 418b4808"  # mov r9, rbx; mov eax, [r8]; mov ecx, [r8 + 8]
_WRITE = "418900 41895804 41894808 4189500c 4c89cb c3"  # Store eax, ebx, ecx and edx; mov rbx, r9; ret
CPUID = "0fa2"
XGETBV = "0f01d0"

OSXSAVE = 1 << 27
# The bits of XCR0 that say which registers the system saves when it switches threads.
YMM_STATE = 0x06
ZMM_STATE = 0xE6
EXTENDED = 0x80000000
# Of each feature: CPUID's leaf and subleaf, the register and the bit, and the state that its instructions need.
FEATURES = {
    "fma": (1, 0, "ecx", 12, YMM_STATE),
    "movbe": (1, 0, "ecx", 22, 0),
    "f16c": (1, 0, "ecx", 29, YMM_STATE),
    "bmi": (7, 0, "ebx", 3, 0),
    "avx2": (7, 0, "ebx", 5, YMM_STATE),
    "bmi2": (7, 0, "ebx", 8, 0),
    "avx512f": (7, 0, "ebx", 16, ZMM_STATE),
    "avx512dq": (7, 0, "ebx", 17, ZMM_STATE),
    "avx512cd": (7, 0, "ebx", 28, ZMM_STATE),
    "avx512bw": (7, 0, "ebx", 30, ZMM_STATE),
    "avx512vl": (7, 0, "ebx", 31, ZMM_STATE),
    "avx512vnni": (7, 0, "ecx", 11, ZMM_STATE),
    "avxvnni": (7, 1, "eax", 4, YMM_STATE),
    "lzcnt": (EXTENDED + 1, 0, "ecx", 5, 0),
}
_INTEL = int.from_bytes(b"Genu", "little")
_AMD = int.from_bytes(b"Auth", "little")
# The models of Intel's family 6 that some choice depends on. Cascade Lake and Cooper Lake have Skylake's number.
_INTEL_MODELS = {
    "skylake": (0x4E, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6),
    "skylake-avx512": (0x55,),
    "icelake-server": (0x6A, 0x6C),
    "sapphirerapids": (0x8F,),
    "emeraldrapids": (0xCF,),
    "graniterapids": (0xAD,),
}


class Registers(NamedTuple):
    eax: int = 0
    ebx: int = 0
    ecx: int = 0
    edx: int = 0


def features() -> set[str]:
    """The extensions that kernels can use, by LLVM's names."""
    state = execute(XGETBV, 0, 0).eax if _cpuid(1).ecx & OSXSAVE else 0
    # macOS saves the registers of AVX-512 only once a thread has used them.
    if sys.platform == "darwin" and state & YMM_STATE == YMM_STATE:
        state |= ZMM_STATE
    return {
        name
        for name, (leaf, subleaf, register, bit, needed) in FEATURES.items()
        if getattr(_cpuid(leaf, subleaf), register) >> bit & 1 and state & needed == needed
    }


def intel_model() -> str | None:
    signature = _cpuid(1).eax
    family = signature >> 8 & 0xF
    model = signature >> 12 & 0xF0 | signature >> 4 & 0xF
    if _cpuid(0).ebx != _INTEL or family != 6:
        return None
    return next((name for name, models in _INTEL_MODELS.items() if model in models), None)


def is_amd() -> bool:
    return _cpuid(0).ebx == _AMD


def cpu_name() -> str:
    words = [word for part in (2, 3, 4) for word in _cpuid(EXTENDED + part)]
    return b"".join(word.to_bytes(4, "little") for word in words).decode("ascii", "replace").strip("\0 ")


def _cpuid(leaf: int, subleaf: int = 0) -> Registers:
    """Zeros for a leaf that this CPU lacks, where the instruction may give those of another."""
    last_leaf = execute(CPUID, leaf & EXTENDED, 0).eax
    return execute(CPUID, leaf, subleaf) if leaf <= last_leaf else Registers()


@cache
def execute(instruction: str, eax: int, ecx: int) -> Registers:
    registers = (ctypes.c_uint32 * 4)(eax, 0, ecx, 0)
    code = _loaded(instruction)
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(code.address)(registers)
    return Registers(*registers)


def image_of(instruction: str, is_windows: bool) -> Image:
    """A function that executes `CPUID` or `XGETBV` on an array of four registers."""
    start = _ARRAY_TO_R8_ON_WINDOWS if is_windows else _ARRAY_TO_R8
    return Image(bytes.fromhex(start + _READ + instruction + _WRITE), entry=0)


@cache
def _loaded(instruction: str) -> engine.Code:
    return engine.load([image_of(instruction, sys.platform == "win32")])[0]
