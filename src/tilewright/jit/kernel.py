"""From a kernel function to loaded code: find it in the cache, or else trace it and compile it."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING

from tilewright.jit import cache, engine, traces
from tilewright.jit.builder import Builder
from tilewright.jit.image import Image
from tilewright.jit.instruction_sets import InstructionSet
from tilewright.jit.target import Target
from tilewright.jit.traces import Signature
from tilewright.support import dump, internals, progress, sources
from tilewright.support.forking import imported
from tilewright.support.hashing import sha256

if TYPE_CHECKING:
    from tilewright.jit.parallel import CompileQueue

_log = logging.getLogger("tilewright")
# Raise this when `codegen` or `linker` makes another image of the same IR.
_CODE_VERSION = 1


class Compilation:
    """A traced kernel, which has either its IR's `text` or its image. It holds no executable memory."""

    def __init__(
        self, name: str, instructions: InstructionSet, signature: Signature, image: Image | None, text: str = ""
    ) -> None:
        self.name = name
        self.instructions = instructions
        self.signature = signature
        self.text = text
        self.trace_entry: str | None = None
        """The name under which the cache holds its signature."""
        self._image = image
        self._kernel: Callable[[], Kernel | None] = lambda: None

    def kernel(self) -> Kernel:
        """The same object for as long as anybody holds it, so that models share loaded code."""
        if (kernel := self._kernel()) is None:
            kernel = Kernel(self)
            self._kernel = weakref.ref(kernel)
        return kernel

    @property
    def image(self) -> Image:
        if self._image is None and (batch := _batch.get()) and batch.queue:
            batch.queue.complete(self)
        return self._image or self.compile()

    def compile(self, from_helper: Image | None = None) -> Image:
        """Make its image, unless a helper has, and store that in the cache."""
        with engine.lock:
            if self._image is None:
                started = time.perf_counter()
                with self.compiling():
                    image = from_helper or imported("tilewright.jit.codegen").image(self.text, self.instructions)
                if cache.write(self.signature.code_entry, image.encoded()):
                    self.store_trace()
                self._image = image
                self.text = ""
                how = "in a helper process" if from_helper else f"in {1e3 * (time.perf_counter() - started):.0f} ms"
                _log.debug("Compiled the kernel %s %s: the cache lacked it.", self.name, how)
            return self._image

    def store_trace(self) -> None:
        """Call this once the cache holds its image, to which the trace leads."""
        if self.trace_entry and not sources.is_edited():
            cache.write(self.trace_entry, self.signature.encoded())

    def compiling(self) -> AbstractContextManager[None]:
        return progress.activity(f"compiling {self.name}")


class Kernel:
    """A kernel as plans hold it. It is loaded when `code` is first read, and unmapped when its last holder is gone."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.name = compilation.name
        self.signature = compilation.signature
        self.parameters = compilation.signature.parameters
        self._code: engine.Code | None = None

    @classmethod
    def from_image(cls, name: str, instructions: InstructionSet, signature: Signature, image: Image) -> Kernel:
        return cls(Compilation(name, instructions, signature, image))

    @property
    def image(self) -> Image:
        return self.compilation.image

    @property
    def code(self) -> engine.Code:
        if self._code is None:
            load_together([self])
        assert self._code is not None
        return self._code


def load_together(kernels: Iterable[Kernel]) -> None:
    """Load those of `kernels` that are not loaded yet into one mapping, which lasts as long as any of them."""
    images = {kernel: kernel.image for kernel in kernels if kernel._code is None}
    for kernel, code in zip(images, engine.load(list(images.values()))):
        # Another thread may have loaded it meanwhile, and be using that address.
        with engine.lock:
            kernel._code = kernel._code or code


def trace(target: Target, function: Callable[..., None], *options: Hashable) -> Builder:
    k = Builder(target)
    function(k, *options)
    return k


def compile_kernel(target: Target, function: Callable[..., None], *options: Hashable) -> Kernel:
    """The native form of `function(k, *options)`. Options shape the code; sizes belong in run-time arguments.

    The target may be one that this machine cannot run.
    """
    return compilation_of(target, function, *options).kernel()


@lru_cache(maxsize=2048)
def compilation_of(target: Target, function: Callable[..., None], *options: Hashable) -> Compilation:
    entry = traces.entry_name(target, function, options)
    # A dump needs the IR.
    compilation = _remembered(entry, target, function) if entry and not dump.is_on() else None
    is_remembered = compilation is not None
    compilation = compilation or _traced(target, function, options)
    compilation.trace_entry = entry
    if not is_remembered and not compilation.text:
        compilation.store_trace()
    if compilation.text and (batch := _batch.get()):
        batch.add(compilation)
    elif compilation.text:
        compilation.compile()
    return compilation


def _remembered(entry: str, target: Target, function: Callable[..., None]) -> Compilation | None:
    if (content := cache.read(entry)) is None:
        return None
    signature = Signature.decoded(content)
    image = _cached_image(signature)
    return None if image is None else Compilation(function.__name__, target.instructions, signature, image)


def _traced(target: Target, function: Callable[..., None], options: tuple[Hashable, ...]) -> Compilation:
    k = trace(target, function, *options)
    name = function.__name__
    text = k.module()
    instructions = target.instructions
    key = f"{_CODE_VERSION} {internals.llvmlite_release()} {instructions.triple} {instructions.cpu}\n{text}"
    signature = Signature(sha256(key.encode()).hexdigest()[:40], tuple(k.parameters))
    if dump.is_on():
        assembly = imported("tilewright.jit.codegen").assembly
        dump.write(f"{name}-{signature.digest[:8]}.s", lambda: f"# {options}\n{assembly(text, instructions)}")
    image = _cached_image(signature)
    return Compilation(name, instructions, signature, image, "" if image else text)


def _cached_image(signature: Signature) -> Image | None:
    content = cache.read(signature.code_entry)
    return None if content is None else Image.decoded(content)


class _Batch:
    """The kernels of one plan. A start from a warm cache never makes the queue, or imports its modules."""

    def __init__(self, count_helpers: Callable[[], int]) -> None:
        self._count_helpers = count_helpers
        self.queue: CompileQueue | None = None

    def add(self, compilation: Compilation) -> None:
        self.queue = self.queue or imported("tilewright.jit.parallel").CompileQueue(self._count_helpers())
        self.queue.add(compilation)


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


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
