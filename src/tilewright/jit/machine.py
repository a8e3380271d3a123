"""The few instructions that differ between CPU families, for the thread pool."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.jit.builder import Builder
from tilewright.jit.value import INT32, INT64, Value

_X86_FLUSH_BITS = 0x8040  # MXCSR: flush-to-zero and denormals-are-zero.
_ARM_FLUSH_BITS = 1 << 24  # FPCR.FZ
_ARM_FULL_SYSTEM = 15  # The operand SY of a barrier.


def pause(k: Builder) -> None:
    """Tell the core that this is a spin loop."""
    if k.target.instructions.is_x86:
        k.call_void("llvm.x86.sse2.pause", [])
    elif k.target.instructions.is_arm:
        # YIELD does nothing on a core without SMT. ISB drains the pipeline, which takes about as long as PAUSE.
        k.call_void("llvm.aarch64.isb", [f"i32 {_ARM_FULL_SYSTEM}"])


@contextmanager
def subnormals(k: Builder, flush: Value) -> Iterator[None]:
    """Flush subnormal numbers to zero inside, or keep them, and restore the thread's mode afterwards.

    LLVM moves arithmetic across a change of mode, so the arithmetic inside must be in other functions.
    """
    if k.target.instructions.is_x86:
        word = k.local(INT32, 1)
        k.call_void("llvm.x86.sse.stmxcsr", [f"ptr {word.pointer}"])
        saved = word.load(0)
        word.store(0, value=k.select(flush, saved | _X86_FLUSH_BITS, saved & ~_X86_FLUSH_BITS))
        k.call_void("llvm.x86.sse.ldmxcsr", [f"ptr {word.pointer}"])
        yield
        word.store(0, value=saved)
        k.call_void("llvm.x86.sse.ldmxcsr", [f"ptr {word.pointer}"])
    elif k.target.instructions.is_arm:
        saved = k.call("llvm.aarch64.get.fpcr", [], INT64)
        k.call_void("llvm.aarch64.set.fpcr", [k.select(flush, saved | _ARM_FLUSH_BITS, saved & ~_ARM_FLUSH_BITS)])
        yield
        k.call_void("llvm.aarch64.set.fpcr", [saved])
    else:
        yield
