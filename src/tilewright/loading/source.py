"""A model as it was given: its ONNX graph, its weights and its options. They depend on no CPU and no release."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.files import Message, parse_model
from tilewright.frontends.onnx.storage import Storage, external_tensors
from tilewright.frontends.onnx.tensors import decode
from tilewright.loading.options import Options
from tilewright.runtime.compiling import compiling_in_parallel
from tilewright.runtime.pool import queue_pool_kernels
from tilewright.support import forking
from tilewright.support.hashing import sha256
from tilewright.support.internals import onnx_messages

if TYPE_CHECKING:
    from tilewright.loading.compiled_part import CompiledPart, ShapesByName
    from tilewright.loading.translation import Translation


class Source:
    """A model as it was given. `graph` is the ONNX model's bytes without its large tensors, which are in `storage`."""

    def __init__(self, graph: bytes, storage: Storage, options: Options) -> None:
        self.graph = graph
        self.storage = storage
        self.options = options
        self.settings = options.settings()
        self.file: tuple[str, int] | None = None
        """The path of the `.tw` file whose code it runs, and the checksum of that file's index."""
        self.jit = True
        """Whether it may be planned and compiled."""
        self.cache_entry: Path | None = None
        """Where the cache keeps its compiled form."""
        self.compiled: CompiledPart | None = None
        """What it runs of that `.tw` file or that entry."""
        self.compiled_shapes: list[ShapesByName] = []
        """The samples that its `.tw` file was compiled for."""
        self._has_warned = False
        self._translation: Translation | None = None
        self._locks: dict[int, threading.RLock] = {}
        """By process, since a forked child must not wait for a thread that it has not inherited."""

    @classmethod
    def of(cls, message: Message, storage: Storage, options: Options) -> Source:
        storage.take_weights(message)
        return cls(message.SerializeToString(), storage, options)

    def edited(self, message: Message) -> Source:
        """The source of a changed copy of `self.message()`."""
        self.plan_again("the session's options change the model")
        return Source.of(message, self.storage, self.options)

    def plan_again(self, reason: str) -> None:
        """Allow a `.tw` file to be planned from the model inside it, with one warning, or else refuse."""
        if not self.jit:
            raise UnsupportedError(
                f"This .tw file cannot serve with jit=False, because {reason}. `tilewright info` shows what it holds."
            )
        if self.file is not None and not self._has_warned:
            self._has_warned = True
            message = f"{self.file[0]} is planned again from the ONNX model inside it, because {reason}."
            warnings.warn(f"{message} Compile it again to start at once.", stacklevel=1)

    @property
    def is_translated(self) -> bool:
        return self._translation is not None

    def translation(self) -> Translation:
        """The model as a program. The first call imports the compiler, which a `.tw` file may never need."""
        if self._translation is None:
            if not self.jit:
                raise UnsupportedError("This needs the compiler, but the model was loaded with jit=False.")
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                self._translation = self._translation or self._translate()
        return self._translation

    def _translate(self) -> Translation:
        # Every run needs the pool. A cold start compiles it on another core, while this one is busy here.
        with compiling_in_parallel(self.settings.threads):
            queue_pool_kernels()
            module = forking.imported("tilewright.loading.translation")
            # A translation counts what it reads in the storage, so each has its own.
            storage = Storage(self.storage.path, self.storage.blocks)
            translation: Translation = module.Translation(parse_model(self.graph), storage, self.options, self.settings)
        return translation

    def message(self) -> Message:
        """The graph as protobuf's message, with the outputs that the options name."""
        message = parse_model(self.graph)
        if self.options.outputs is not None:
            graph = message.graph
            declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
            outputs = [declared.get(name) or onnx_messages().ValueInfoProto(name=name) for name in self.options.outputs]
            copies = [type(value).FromString(value.SerializeToString()) for value in outputs]
            del graph.output[:]
            graph.output.extend(copies)
        return message

    def whole_storage(self) -> Storage:
        """A copy of `storage` that also has the external data which the chosen outputs do not need."""
        storage = Storage(self.storage.path, dict(self.storage.blocks))
        for tensor in external_tensors(parse_model(self.graph)):
            # A tensor that cannot be read is refused by whatever needs it.
            with contextlib.suppress(InvalidArgumentError, UnsupportedError):
                decode(tensor, storage)
        return storage

    def release(self) -> None:
        if self._translation is not None:
            self._translation.release()

    def digest(self, prefix: str = "") -> str:
        """The SHA-256 of `prefix`, the graph and the weights. Folder jobs store it, so it must not change."""
        digest = sha256(prefix.encode() + self.graph)
        for _, block in sorted(self.storage.blocks.items()):
            digest.update(block)
        return digest.hexdigest()
