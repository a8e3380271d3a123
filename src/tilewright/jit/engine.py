"""LLVM: from the text of a module to machine code in this process."""

import atexit
import ctypes
import errno
import mmap
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import OutOfMemoryError, UnsupportedError
from tilewright.jit.instruction_sets import InstructionSet
from tilewright.jit.signals import signals_deferred
from tilewright.jit.symbols import undefined_symbols
from tilewright.jit.target import cpu_name
from tilewright.support import forking, internals

VERSION = ".".join(map(str, llvm.llvm_version_info))

# A compile takes under 20 MB. If LLVM is refused any of it, it aborts the process.
_COMPILE_BYTES = 48 << 20
# Intel's JCC erratum: these CPUs decode a loop anew in every turn if one of its jumps touches a 32-byte boundary, which
# made some scalar loops half as fast. LLVM can pad such jumps, but only by an option for the whole process.
_SLOW_ON_CROSSING_JUMPS = ("skylake", "skylake-avx512", "cascadelake", "cooperlake")

lock = forking.lock
"""Held for a whole compile, and while algorithms are timed."""
# Any thread may hold this lock, also when it drops a kernel.
_call_lock = internals.llvm_call_lock(llvm)
forking.hold_during_forks(_call_lock)
forking.hold_during_forks(lock)


class _ExitGate:
    """Keeps daemon threads out of LLVM while the process's exit destroys LLVM's static objects.

    It shuts when `atexit` drops it, which is after the last handler. Any handler may still wait for a compile.
    """

    _is_exiting = False

    def arm(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            _call_lock.acquire()


atexit.register(_ExitGate().arm)


class Code:
    """Loaded machine code. It is freed with this object."""

    is_any_new = False
    """Whether any code has been loaded since LLVM was last unmapped."""

    def __init__(self, object_code: bytes, instructions: InstructionSet) -> None:
        # LLVM reports neither a symbol that it cannot find nor pages that it cannot make executable. Both would crash.
        addresses = {name: _system_function(name) for name in undefined_symbols(object_code)}
        with signals_deferred():
            _check_executable_memory()
            for name, address in addresses.items():
                llvm.add_symbol(name, address)
            # An engine is made with a module. Left in it, even an empty one would be compiled: 80% of a load's time.
            empty = llvm.parse_assembly("")
            self._engine = llvm.create_mcjit_compiler(empty, _machine(instructions))
            self._engine.remove_module(empty)
            empty.close()
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("kernel")
        Code.is_any_new = True
        if not self.address:
            raise UnsupportedError(f"A kernel for {instructions.triple} could not be loaded into this process.")

    def keep_for_ever(self) -> None:
        """Never free the code, not even at exit, when other threads may still be in it."""
        self._engine.detach()


@cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _system_function(name: str) -> int:
    """The address of a function of the C library, or of Windows' stack probe, which a frame of 4 KiB or more calls."""
    library = ctypes.CDLL("ntdll") if sys.platform == "win32" and name == "__chkstk" else c_library()
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"A kernel calls {name!r}, but this system's C library has no such function.") from None


def _check_executable_memory() -> None:
    try:
        llvm.check_jit_execution()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise OutOfMemoryError("Loading a kernel needs memory, which the system refused.") from None
        raise UnsupportedError(
            "This process may not make memory executable, so it cannot run compiled kernels. Lift that rule for it: "
            "it may be systemd's MemoryDenyWriteExecute, PR_SET_MDWE, SELinux's deny_execmem or a hardened runtime."
        ) from None


def object_code(text: str, instructions: InstructionSet) -> bytes:
    return bytes(_emitted(text, instructions, llvm.TargetMachine.emit_object))


def assembly(text: str, instructions: InstructionSet) -> str:
    return str(_emitted(text, instructions, llvm.TargetMachine.emit_assembly))


def unlock_llvm() -> None:
    """Call this after using LLVM. Ctrl-C can leave llvmlite's lock held, which would hang every other thread."""
    internals.release_wholly(_call_lock)


def unmap_compiler() -> None:
    """Take LLVM's own code out of resident memory. It is 70 MB, more than a small model takes.

    The pages stay in the system's file cache, which may now drop them. The next compile maps them again.
    """
    if sys.platform == "linux" and Code.is_any_new:
        Code.is_any_new = False
        for start, stop in internals.unwritten_llvm_mappings():
            c_library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def _machine(instructions: InstructionSet) -> llvm.TargetMachine:
    _initialise()
    return llvm.Target.from_triple(instructions.triple).create_target_machine(cpu=instructions.cpu, opt=2, jit=True)


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if cpu_name() in _SLOW_ON_CROSSING_JUMPS:
        llvm.set_option("tilewright", "--x86-branches-within-32B-boundaries")


def _check_address_space() -> None:
    try:
        mmap.mmap(-1, _COMPILE_BYTES).close()
    except OSError:
        raise OutOfMemoryError(
            f"Compiling a kernel needs {_COMPILE_BYTES >> 20} MiB, which the system refused."
        ) from None


def _emitted(text: str, instructions: InstructionSet, emit: Callable[[llvm.TargetMachine, llvm.ModuleRef], Any]) -> Any:
    _check_address_space()
    # llvmlite frees an object and then marks it as freed. Ctrl-C between the two would have it freed again.
    with (
        lock,
        signals_deferred(),
        _machine(instructions) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        _optimise(module, machine)
        return emit(machine, module)


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled. They only need their variables in registers and their loops tidied.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    with llvm.create_pass_builder(machine, options) as builder:
        passes = builder.getModulePassManager()
        try:
            passes.run(module, builder)
            internals.free_pass_manager(llvm, passes)
        finally:
            passes.detach()
