"""LLVM: from the text of a module to object code, for any target. A process imports this only to compile."""

import atexit
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.jit import host
from tilewright.jit.effort import Effort
from tilewright.jit.instruction_sets import InstructionSet
from tilewright.support import forking, internals
from tilewright.support.signals import signals_deferred

VERSION = ".".join(map(str, llvm.llvm_version_info))

# Intel's JCC erratum: these CPUs decode a loop anew in every turn if one of its jumps touches a 32-byte boundary, which
# made some scalar loops half as fast. LLVM can pad such jumps, but only by an option for the whole process.
_SLOW_ON_CROSSING_JUMPS = ("skylake", "skylake-avx512")

_call_lock = internals.llvm_call_lock(llvm)
forking.hold_during_forks(_call_lock)
_is_resident = True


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


def object_code(text: str, instructions: InstructionSet) -> bytes:
    return bytes(_emitted(text, instructions, llvm.TargetMachine.emit_object))


def assembly(text: str, instructions: InstructionSet) -> str:
    return str(_emitted(text, instructions, llvm.TargetMachine.emit_assembly))


def take_resident_ranges() -> list[tuple[int, int]]:
    """The addresses of LLVM's code, if it has run since the last call."""
    global _is_resident
    ranges = internals.unwritten_llvm_mappings() if _is_resident else []
    _is_resident = False
    return ranges


@cache
def _machine(instructions: InstructionSet, is_quick: bool = False) -> llvm.TargetMachine:
    _initialise()
    # The system decides how functions are called. Its own object format would only need another linker.
    triple = instructions.triple if "linux" in instructions.triple else f"{instructions.triple}-elf"
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(instructions.cpu, opt=0 if is_quick else 2, reloc="pic", codemodel="small")


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if host.intel_model() in _SLOW_ON_CROSSING_JUMPS:
        llvm.set_option("tilewright", "--x86-branches-within-32B-boundaries")


def _emitted(text: str, instructions: InstructionSet, emit: Callable[[llvm.TargetMachine, llvm.ModuleRef], Any]) -> Any:
    global _is_resident
    # llvmlite frees an object and then marks it as freed. Ctrl-C between the two would have it freed again.
    with forking.lock, signals_deferred():
        try:
            effort = Effort.of(text)
            machine = _machine(instructions, is_quick=effort is Effort.LEAST)
            with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
                _is_resident = True
                _optimise(module, machine, is_light=effort is not Effort.FULL)
                return emit(machine, module)
        finally:
            # Ctrl-C in a destructor can leave llvmlite's lock held, which would hang every other thread.
            internals.release_wholly(_call_lock)


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine, is_light: bool) -> None:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled. They only need their variables in registers and their loops tidied.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    with llvm.create_pass_builder(machine, options) as builder:
        # The pipeline for modules simplifies each function twice over. That took 1.7 times as long, for the same code.
        passes = _light_passes() if is_light else builder.getFunctionPassManager()
        try:
            (function,) = (each for each in module.functions if not each.is_declaration)
            passes.run(function, builder)
            internals.free_pass_manager(llvm, passes)
        finally:
            passes.detach()


def _light_passes() -> llvm.FunctionPassManager:
    """Passes that put variables in registers and fold the plainest waste, but leave loops as they are."""
    passes = llvm.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes
