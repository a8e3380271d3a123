"""From a kernel function to loaded code: find it in the cache, or else trace it and compile it."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING

from tilewright.jit import cache, engine, traces
from tilewright.jit.builder import Builder
from tilewright.jit.instruction_sets import InstructionSet
from tilewright.jit.target import Target
from tilewright.jit.traces import Signature
from tilewright.support import dump, progress, sources
from tilewright.support.forking import imported

if TYPE_CHECKING:
    from tilewright.jit.parallel import CompileQueue

_log = logging.getLogger("tilewright")


class Kernel:
    """A traced kernel. It has either its IR's `text` or its object code, and is loaded when `code` is first read."""

    def __init__(
        self, name: str, instructions: InstructionSet, signature: Signature, object_code: bytes | None, text: str = ""
    ) -> None:
        self.name = name
        self.instructions = instructions
        self.signature = signature
        self.parameters = signature.parameters
        self.text = text
        self.trace_entry: str | None = None
        """The name under which the cache holds its signature."""
        self._object_code = object_code
        self._code: engine.Code | None = None

    @property
    def object_code(self) -> bytes:
        if self._object_code is None and (batch := _batch.get()) and batch.queue:
            batch.queue.complete(self)
        return self._object_code or self.compile()

    @property
    def code(self) -> engine.Code:
        if (used := _used.get()) is not None:
            used.add(self)
        if self._code is None:
            object_code = self.object_code
            with _using_llvm():
                self._code = self._code or engine.Code(object_code, self.instructions)
        return self._code

    def compile(self, from_helper: bytes | None = None) -> bytes:
        """Make its object code, unless a helper has, and store that in the cache."""
        with _using_llvm():
            if self._object_code is None:
                started = time.perf_counter()
                with self.compiling():
                    object_code = from_helper or engine.object_code(self.text, self.instructions)
                if cache.write(self.signature.code_entry, object_code):
                    self.store_trace()
                self._object_code = object_code
                self.text = ""
                how = "in a helper process" if from_helper else f"in {1e3 * (time.perf_counter() - started):.0f} ms"
                _log.debug("Compiled the kernel %s %s: the cache lacked it.", self.name, how)
            return self._object_code

    def store_trace(self) -> None:
        """Call this once the cache holds its object code, to which the trace leads."""
        if self.trace_entry and not sources.is_edited():
            cache.write(self.trace_entry, self.signature.encoded())

    def compiling(self) -> AbstractContextManager[None]:
        return progress.activity(f"compiling {self.name}")

    def cache_entries(self) -> dict[str, bytes]:
        """What a cache must hold for `compile_kernel` to find this kernel."""
        entries = {self.signature.code_entry: self.object_code}
        if self.trace_entry:
            entries[self.trace_entry] = self.signature.encoded()
        return entries


def trace(target: Target, function: Callable[..., None], *options: Hashable) -> Builder:
    k = Builder(target)
    function(k, *options)
    return k


# Plans hold the kernels that they use, so eviction never frees code that can still run.
@lru_cache(maxsize=2048)
def compile_kernel(target: Target, function: Callable[..., None], *options: Hashable) -> Kernel:
    """The native form of `function(k, *options)`. Options shape the code; sizes belong in run-time arguments."""
    entry = traces.entry_name(target, function, options)
    # A dump needs the IR.
    kernel = _remembered(entry, target, function) if entry and not dump.is_on() else None
    is_remembered = kernel is not None
    kernel = kernel or _traced(target, function, options)
    kernel.trace_entry = entry
    if not is_remembered and not kernel.text:
        kernel.store_trace()
    if (batch := _batch.get()) is None:
        _ = kernel.code
    elif kernel.text:
        batch.add(kernel)
    return kernel


def _remembered(entry: str, target: Target, function: Callable[..., None]) -> Kernel | None:
    if (content := cache.read(entry)) is None:
        return None
    signature = Signature.decoded(content)
    object_code = cache.read(signature.code_entry)
    return None if object_code is None else Kernel(function.__name__, target.instructions, signature, object_code)


def _traced(target: Target, function: Callable[..., None], options: tuple[Hashable, ...]) -> Kernel:
    k = trace(target, function, *options)
    name = function.__name__
    text = k.module()
    instructions = target.instructions
    digest = hashlib.sha256(f"{engine.VERSION} {instructions.triple} {instructions.cpu}\n{text}".encode()).hexdigest()[
        :40
    ]
    signature = Signature(digest, tuple(k.parameters))
    if dump.is_on():
        with _using_llvm():
            dump.write(f"{name}-{digest[:8]}.s", lambda: f"# {options}\n{engine.assembly(text, instructions)}")
    object_code = cache.read(signature.code_entry)
    return Kernel(name, instructions, signature, object_code, "" if object_code else text)


@contextmanager
def _using_llvm() -> Iterator[None]:
    with engine.lock:
        try:
            yield
        finally:
            engine.unlock_llvm()


class _Batch:
    """The kernels of one plan. A start from a warm cache never makes the queue, or imports its modules."""

    def __init__(self, count_helpers: Callable[[], int]) -> None:
        self._count_helpers = count_helpers
        self.queue: CompileQueue | None = None

    def add(self, kernel: Kernel) -> None:
        self.queue = self.queue or imported("tilewright.jit.parallel").CompileQueue(self._count_helpers())
        self.queue.add(kernel)


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)
_used: ContextVar[set[Kernel] | None] = ContextVar("used", default=None)


@contextmanager
def compiling_together(count_helpers: Callable[[], int]) -> Iterator[None]:
    """Inside, `compile_kernel` only queues a kernel, and helper processes work on the queue. None outlives the block.

    `count_helpers()` gives the most that may be started.
    """
    if _batch.get() is not None:
        yield
        return
    token = _batch.set(batch := _Batch(count_helpers))
    try:
        yield
        if batch.queue:
            batch.queue.complete_all()
    finally:
        _batch.reset(token)
        if batch.queue:
            batch.queue.close()


@contextmanager
def recording_kernels() -> Iterator[set[Kernel]]:
    """Gives a set that collects each kernel whose code this thread asks for."""
    used: set[Kernel] = set()
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)
