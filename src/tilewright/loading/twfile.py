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
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.onnx.storage import Storage
from tilewright.jit.cache import Supply
from tilewright.jit.traces import spelled
from tilewright.loading import container
from tilewright.loading.archive import ArchiveReader, ArchiveWriter
from tilewright.loading.container import Container
from tilewright.loading.options import Options
from tilewright.loading.snapshots import snapshot
from tilewright.loading.source import Source
from tilewright.loading.stored_plans import StoredTemplates
from tilewright.runtime.pool import thread_pool
from tilewright.support.sources import source_digest
from tilewright.support.version import VERSION

_log = logging.getLogger(__name__)


def is_program(path: Path) -> bool:
    """Whether the caller has named a program. Any other name, also one of a link to a `.tw` file, promises data."""
    return path.name.endswith(".tw")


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
    """The model in a file. The compiled part is used only if `path` names a program, and is not that of a pipe."""
    if path is None or not is_program(path) or isinstance(file, io.BytesIO):
        _log.info("Only the ONNX model in this compiled file is used. Its code runs only from a file named *.tw.")
        file.seek(0)
        return _source_in(Container(file.read()), asked)
    return _compiled_source(snapshot(file), path, asked)


def read_again(origin: tuple[str, int], options: Options) -> Source | None:
    """The model that a pickle was made of, from its `Source.file`, if that is still there and still the same."""
    name, index_checksum = origin
    path = Path(name)
    with contextlib.suppress(OSError, ValueError, Error):
        if is_program(path) and path.is_file():
            with path.open("rb") as file:
                stored = snapshot(file)
            if stored.index_checksum == index_checksum:
                return _compiled_source(stored, path, options)
    return None


def _compiled_source(stored: Container, path: Path, asked: Options) -> Source:
    source = _source_in(stored, asked)
    source.file = str(path.absolute()), stored.index_checksum
    _add_compiled_part(source, stored, path)
    return source


def _add_compiled_part(source: Source, stored: Container, path: Path) -> None:
    contents = stored.contents
    settings = source.settings
    source.kernels = Supply({name: bytes(stored.section(number)) for name, number in contents["kernels"].items()})
    if objection := _objection(stored, source):
        _log.info("%s is planned again from the model in it, because %s.", path, objection)
        return
    stored.unmap_from(contents["graph"])
    reader = ArchiveReader(stored, source.kernels, settings.target)
    source.stored = StoredTemplates(reader, reader.object_at(contents["compiled"]["catalogue"]), settings.threads)
    # The pool is made now, while its kernels are sure to be supplied.
    thread_pool(1)


def _source_in(stored: Container, asked: Options) -> Source:
    contents = stored.contents
    with container.reading_index():
        blocks = {(location, offset): stored.section(number) for location, offset, number in contents["blocks"]}
        graph = bytes(stored.section(contents["graph"]))
        recorded = _recorded(stored)
    return Source(graph, Storage(None, {**blocks}), asked.with_defaults_from(recorded))


def _recorded(stored: Container) -> Options:
    options = stored.contents["options"]
    if unknown := sorted(options.keys() - Options._fields):
        raise UnsupportedError(
            f"it was written by Tilewright {stored.contents['release']} with the options {unknown}, which this release "
            "lacks. Upgrade Tilewright."
        )
    return Options.checked(None, **options)


def _objection(stored: Container, source: Source) -> str | None:
    """Why the file's compiled part cannot be used, or None if it can."""
    compiled = stored.contents["compiled"]
    if compiled["build"] is None or compiled["build"] != source_digest():
        return f"another build of Tilewright ({stored.contents['release']}) compiled it"
    if compiled["target"] != spelled(source.settings.target):
        return "it was compiled for another CPU"
    if source.options.deciding_results() != _recorded(stored).deciding_results():
        return "it was compiled with other options"
    if source.options.tune and compiled["threads"] != source.settings.threads:
        return f"it was tuned on {compiled['threads']} threads"
    return None
