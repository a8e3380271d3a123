"""Modules of LLVM IR, which are the unit of compiling. Kernels that have a subroutine in common share its module."""

import mmap
import sys
from collections import OrderedDict
from contextlib import AbstractContextManager
from types import ModuleType

from tilewright.errors import OutOfMemoryError
from tilewright.jit.instruction_sets import InstructionSet
from tilewright.support import forking, internals, progress
from tilewright.support.hashing import sha256

# Raise this when `codegen` or `linker` makes other code of the same IR.
_CODE_VERSION = 2
# Each takes some kilobytes. A network has about a dozen.
_MOST_SUBROUTINES = 256
# A compile takes under 20 MB. If LLVM is refused any of it, it aborts the process.
_COMPILE_BYTES = 48 << 20
# LLVM's library maps 179 MB.
_LIBRARY_BYTES = 224 << 20
_CODEGEN = "tilewright.jit.codegen"


def code_generator() -> ModuleType:
    """The module that drives LLVM, once the address space has room to load it and to compile a kernel."""
    _require_address_space(_COMPILE_BYTES, "Compiling a kernel")
    if _CODEGEN not in sys.modules:
        _require_address_space(_LIBRARY_BYTES + _COMPILE_BYTES, "Loading LLVM")
    return forking.imported(_CODEGEN)


def _require_address_space(size: int, purpose: str) -> None:
    try:
        mmap.mmap(-1, size).close()
    except OSError:
        raise OutOfMemoryError(f"{purpose} needs {size >> 20} MiB, which the system refused.") from None


class Module:
    """A module has its `text` until it is compiled, and then its `object_code`. `name` is that of a kernel."""

    def __init__(self, name: str, text: str, instructions: InstructionSet) -> None:
        self.name = name
        self.text = text
        self.instructions = instructions
        self.object_code = b""
        key = f"{_CODE_VERSION} {internals.llvmlite_release()} {instructions.triple} {instructions.cpu}\n{text}"
        self.digest = sha256(key.encode()).hexdigest()[:40]

    def compile(self, from_helper: bytes | None = None) -> bytes:
        """Give its object code. It is made here, unless that has been done or a helper has done it."""
        with forking.lock, self.compiling():
            if not self.object_code:
                self.object_code = from_helper or code_generator().object_code(self.text, self.instructions)
                self.text = ""
            return self.object_code

    def compiling(self) -> AbstractContextManager[None]:
        return progress.activity(f"compiling {self.name}")


_subroutines = OrderedDict[str, Module]()


def shared(module: Module) -> Module:
    """An earlier module with the same code, or else `module`, which is remembered."""
    with forking.lock:
        module = _subroutines.setdefault(module.digest, module)
        if len(_subroutines) > _MOST_SUBROUTINES:
            _subroutines.popitem(last=False)
        return module
