"""LLVM: from the text of a module to machine code in this process."""

import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm

from tilewright.errors import UnsupportedError
from tilewright.jit.target import Target

VERSION = ".".join(map(str, llvm.llvm_version_info))

# A fork waits for a compile in progress: the child would otherwise inherit LLVM's own lock, held for ever.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Code:
    """Loaded machine code. It is freed with this object."""

    def __init__(self, object_code: bytes, target: Target, functions: Iterable[str]) -> None:
        for name in functions:
            llvm.add_symbol(name, c_function(name))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("kernel")

    def keep_for_ever(self) -> None:
        """Never free the code, not even at exit, when other threads may still be in it."""
        self._engine.detach()


@cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def c_function(name: str) -> int:
    """The address of a function of the C library. LLVM would turn an unknown one into a call to address 0."""
    try:
        return ctypes.cast(getattr(c_library(), name), ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"This system's C library has no function {name!r}.") from None


def object_code(text: str, target: Target) -> bytes:
    with lock, llvm.create_context() as context, _machine(target) as machine:
        with _optimised(text, context, machine) as module:
            return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with lock, llvm.create_context() as context, _machine(target) as machine:
        with _optimised(text, context, machine) as module:
            return str(machine.emit_assembly(module))


def called_functions(listing: str) -> set[str]:
    """The symbols outside the kernel that an assembly listing refers to."""
    return set(re.findall(r"(?:movabsq\s+\$|callq[ \t]+|\tbl\t|abs_g0_nc:)([A-Za-z_]\w*)", listing))


def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(cpu=target.cpu, opt=2, jit=True)


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _optimised(text: str, context: llvm.ContextRef, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled. They only need their variables in registers and their loops tidied.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    with llvm.create_pass_builder(machine, options) as builder:
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        # The manager's own close() frees nothing, which leaks 90 kB a compile.
        llvm.newpassmanagers.NewPassManager._dispose(passes)
        passes.detach()
    return module
