"""From a kernel function to loaded code: find it in the cache, or else trace it and compile it."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING

from tilewright.jit import cache, engine, traces
from tilewright.jit.image import Image
from tilewright.jit.modules import Module, shared
from tilewright.jit.signature import Signature
from tilewright.jit.target import Target
from tilewright.support import dump, sources
from tilewright.support.forking import imported

if TYPE_CHECKING:
    from tilewright.jit.builder import Builder
    from tilewright.jit.parallel import CompileQueue

_log = logging.getLogger("tilewright")


class Compilation:
    """A traced kernel, which has either its `modules` or its image. It holds no executable memory."""

    def __init__(self, name: str, signature: Signature, image: Image | None, modules: Sequence[Module] = ()) -> None:
        self.name = name
        self.signature = signature
        self.modules = modules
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
        return self._image or self.compile()

    def compile(self) -> Image:
        """Compile what no helper has, link its image, and store that in the cache."""
        started = time.perf_counter()
        if (batch := _batch.get()) and batch.queue:
            for module in self.modules:
                batch.queue.complete(module)
        with engine.lock:
            if self._image is None:
                image = imported("tilewright.jit.linker").link([module.compile() for module in self.modules])
                if cache.write(self.signature.code_entry, image.encoded()):
                    self.store_trace()
                self._image = image
                self.modules = ()
                waited = 1e3 * (time.perf_counter() - started)
                _log.debug("Compiled the kernel %s, with a wait of %.0f ms: the cache lacked it.", self.name, waited)
            return self._image

    def store_trace(self) -> None:
        """Call this once the cache holds its image, to which the trace leads."""
        if self.trace_entry is None:
            return
        if batch := _batch.get():
            batch.traces[self.trace_entry] = self.signature
        else:
            _store_traces({self.trace_entry: self.signature})


def _store_traces(signatures: Mapping[str, Signature]) -> None:
    """Store signatures under the names of their entries. The look for edits takes milliseconds, so they share one."""
    if signatures and not sources.is_edited():
        for entry, signature in signatures.items():
            cache.write(entry, signature.encoded())


class Kernel:
    """A kernel as plans hold it. It is loaded when `code` is first read, and unmapped when its last holder is gone."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.name = compilation.name
        self.signature = compilation.signature
        self.parameters = compilation.signature.parameters
        self._code: engine.Code | None = None

    @classmethod
    def from_image(cls, name: str, signature: Signature, image: Image) -> Kernel:
        return cls(Compilation(name, signature, image))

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
    k: Builder = imported("tilewright.jit.builder").Builder(target)
    function(k, *options)
    return k


def assembly(k: Builder) -> str:
    """The listing of a traced kernel and its subroutines."""
    codegen = imported("tilewright.jit.codegen")
    return "\n".join(codegen.assembly(text, k.target.instructions) for text in (k.module(), *k.subroutines))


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
    if not is_remembered and not compilation.modules:
        compilation.store_trace()
    if compilation.modules and (batch := _batch.get()):
        batch.add(compilation)
    elif compilation.modules:
        compilation.compile()
    return compilation


def _remembered(entry: str, target: Target, function: Callable[..., None]) -> Compilation | None:
    if (content := cache.read(entry)) is None:
        return None
    signature = Signature.decoded(content)
    image = _cached_image(signature)
    return None if image is None else Compilation(function.__name__, signature, image)


def _traced(target: Target, function: Callable[..., None], options: tuple[Hashable, ...]) -> Compilation:
    k = trace(target, function, *options)
    name = function.__name__
    main = Module(name, k.module(), target.instructions)
    # It names its subroutines by their hashes, so its digest covers them.
    signature = Signature(main.digest, tuple(k.parameters))
    if dump.is_on():
        dump.write(f"{name}-{main.digest[:8]}.s", lambda: f"# {options}\n{assembly(k)}")
    if image := _cached_image(signature):
        return Compilation(name, signature, image)
    subroutines = [shared(Module(name, text, target.instructions)) for text in k.subroutines]
    return Compilation(name, signature, None, [main, *subroutines])


def _cached_image(signature: Signature) -> Image | None:
    content = cache.read(signature.code_entry)
    return None if content is None else Image.decoded(content)


class _Batch:
    """The kernels of one plan. A start from a warm cache never makes the queue, or imports its modules."""

    def __init__(self, count_helpers: Callable[[], int]) -> None:
        self._count_helpers = count_helpers
        self.queue: CompileQueue | None = None
        self.compilations: list[Compilation] = []
        self.traces: dict[str, Signature] = {}
        """What is stored when the batch ends, by the name of its entry."""

    def add(self, compilation: Compilation) -> None:
        self.queue = self.queue or imported("tilewright.jit.parallel").CompileQueue(self._count_helpers())
        self.compilations.append(compilation)
        for module in compilation.modules:
            self.queue.add(module)


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


@contextmanager
def compiling_together(count_helpers: Callable[[], int]) -> Iterator[None]:
    """Inside, `compile_kernel` only queues a kernel, and helper processes work on the queue.

    `count_helpers()` gives the most that may be started.
    """
    if _batch.get() is not None:
        yield
        return
    token = _batch.set(batch := _Batch(count_helpers))
    try:
        yield
        for compilation in batch.compilations:
            compilation.compile()
    finally:
        _batch.reset(token)
        if batch.queue:
            batch.queue.close()
        _store_traces(batch.traces)
