"""What a `.tw` file holds, in the `contents` of its container. A number below is that of a section.

| Key | Value |
|---|---|
| `release` | The version of Tilewright that wrote it |
| `options` | The keywords of `tw.load`, without `threads` |
| `graph` | The ONNX model, with its large tensors as external data |
| `blocks` | That data, as `[location, offset, number]` |
| `kernels` | Entries of the kernel cache, as `{name: number}`. A name is a hash of all that its entry depends on. |
| `compiled` | The `build`, `target` and `threads` that wrote it, and the `catalogue` that only that build reads |

The first four are all that a later release or another CPU needs.
"""

import contextlib
import io
import logging
import mmap
import os
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.storage import Storage
from tilewright.jit.cache import Supply
from tilewright.jit.traces import spelled
from tilewright.loading import container
from tilewright.loading.archive import ArchiveReader, ArchiveWriter
from tilewright.loading.container import Container
from tilewright.loading.options import Options
from tilewright.loading.source import Source
from tilewright.loading.stored_plans import StoredTemplates
from tilewright.runtime.pool import thread_pool
from tilewright.support.sources import source_digest
from tilewright.support.version import VERSION

_log = logging.getLogger(__name__)


def is_named_onnx(path: Path) -> bool:
    """Whoever takes a file for ONNX takes it for data, so such a file is never run as a program."""
    return any(name.rstrip(". ").lower().endswith(".onnx") for name in (path.name, os.path.realpath(path)))


def write(path: Path, source: Source, archive: ArchiveWriter, catalogue: int) -> None:
    options = source.options._asdict()
    del options["threads"]
    contents = {
        "release": VERSION,
        "options": options,
        "compiled": {
            "build": source_digest(),
            "target": spelled(source.settings.target),
            "threads": source.settings.threads,
            "catalogue": catalogue,
        },
        "kernels": archive.cache_entries,
        # The source comes last, so that all that a run does not read can be unmapped together.
        "graph": archive.add_bytes(source.graph),
        "blocks": [[*place, archive.add_bytes(block)] for place, block in source.whole_storage().blocks.items()],
    }
    container.write(path, contents, archive.sections)


def read(file: BinaryIO, path: Path | None, asked: Options) -> Source:
    """The model in a file, with the compiled part if that serves this build, this CPU and these options."""
    if path is not None and is_named_onnx(path):
        raise InvalidArgumentError(
            "it is named as an ONNX model, but is a .tw file, which holds machine code. If you trust it, rename it."
        )
    if path is None or isinstance(file, io.BytesIO):
        # These bytes may be those of a file named .onnx, or an upload. So none of their code is run.
        file.seek(0)
        return _source_in(Container(file.read()), asked)
    stored = _mapped(file)
    source = _source_in(stored, asked)
    source.file = os.path.abspath(path), stored.index_checksum
    _add_compiled_part(source, stored, path)
    return source


def read_again(origin: tuple[str, int], options: Options) -> Source | None:
    """The model that a pickle was made of, from its `Source.file`, if that is still there and still the same."""
    path, index_checksum = origin
    with contextlib.suppress(OSError, ValueError, Error):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                if (stored := _mapped(file)).index_checksum == index_checksum:
                    source = _source_in(stored, options)
                    source.file = origin
                    _add_compiled_part(source, stored, Path(path))
                    return source
    return None


def _mapped(file: BinaryIO) -> Container:
    return Container(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _add_compiled_part(source: Source, stored: Container, path: Path) -> None:
    contents, settings = stored.contents, source.settings
    source.kernels = Supply({name: bytes(stored.section(number)) for name, number in contents["kernels"].items()})
    if objection := _objection(stored, source):
        _log.info("%s is planned again from the model in it, because %s.", path, objection)
        return
    stored.unmap_from(contents["graph"])
    reader = ArchiveReader(stored, source.kernels, settings.target)
    store = StoredTemplates(reader, reader.object_at(contents["compiled"]["catalogue"]), settings.threads)
    source.settings = replace(settings, store=store)
    # The pool is made now, while its kernels are sure to be supplied.
    thread_pool(1)


def _source_in(stored: Container, asked: Options) -> Source:
    contents = stored.contents
    blocks = {(location, offset): stored.section(number) for location, offset, number in contents["blocks"]}
    return Source(bytes(stored.section(contents["graph"])), Storage(None, {**blocks}), asked.over(_recorded(stored)))


def _recorded(stored: Container) -> Options:
    options = stored.contents["options"]
    if unknown := sorted(options.keys() - Options._fields):
        raise UnsupportedError(
            f"it was written by Tilewright {stored.contents['release']} with the options {unknown}, which this release "
            "lacks. Upgrade Tilewright."
        )
    return Options.checked(None, **options)


def _objection(stored: Container, source: Source) -> str | None:
    """Why the compiled part cannot be used."""
    compiled = stored.contents["compiled"]
    if compiled["build"] is None or compiled["build"] != source_digest():
        return f"another build of Tilewright ({stored.contents['release']}) compiled it"
    if compiled["target"] != spelled(source.settings.target):
        return "it was compiled for another CPU"
    if source.options.identity() != _recorded(stored).identity():
        return "it was compiled with other options"
    if source.options.tune and compiled["threads"] != source.settings.threads:
        return f"it was tuned on {compiled['threads']} threads"
    return None
