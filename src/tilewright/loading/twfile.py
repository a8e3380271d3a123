"""What a `.tw` file holds, in the `contents` of its container. A number below is that of a section.

| Key | Value |
|---|---|
| `release` | The version of Tilewright that wrote it |
| `options` | The keywords of `tw.load`, without `threads` and `jit` |
| `graph` | The ONNX model, with its large tensors as external data |
| `blocks` | That data, as `[location, offset, number]` |
| `compiled` | The schedule, templates, kernels and weights, as `compiled_part.py` defines them |

The first four are all that is read of format 1, and all that is needed to plan the model again.
"""

import contextlib
import io
import logging
from pathlib import Path
from typing import Any, BinaryIO

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.onnx.storage import Storage
from tilewright.jit import Target
from tilewright.jit.target import host_targets
from tilewright.loading import container
from tilewright.loading.archive import ArchiveWriter
from tilewright.loading.compiled_part import CompiledPart, layout
from tilewright.loading.container import Container
from tilewright.loading.options import Options
from tilewright.loading.snapshots import snapshot
from tilewright.loading.source import Source
from tilewright.support.version import VERSION

_log = logging.getLogger(__name__)


def is_program(path: Path) -> bool:
    """Whether the caller has named a program. Any other name, also one of a link to a `.tw` file, promises data."""
    return path.name.endswith(".tw")


def write(file: BinaryIO, source: Source, archive: ArchiveWriter, compiled: dict[str, Any]) -> None:
    """Write a model, whose compiled part is in `archive` already."""
    options = source.options._asdict()
    del options["threads"]
    contents = {
        "release": VERSION,
        "options": options,
        "compiled": compiled,
        # The source comes last, so that all that a run does not read can be unmapped together.
        "graph": archive.add_bytes(source.graph),
        "blocks": [[*place, archive.add_bytes(block)] for place, block in source.whole_storage().blocks.items()],
    }
    container.write(file, contents, archive.sections)


def read(file: BinaryIO, path: Path | None, asked: Options, jit: bool) -> Source:
    """The model in a file. The compiled part is used only if `path` names a program, and is not that of a pipe."""
    if path is not None and is_program(path) and not isinstance(file, io.BytesIO):
        return _program_source(snapshot(file), path, asked, jit)
    if not jit:
        raise UnsupportedError("jit=False needs its code, which runs only from a file whose name ends in .tw.")
    _log.info("Only the ONNX model in this compiled file is used. Its code runs only from a file named *.tw.")
    file.seek(0)
    return source_in(Container(file.read()), asked)


def read_again(origin: tuple[str, int], options: Options, jit: bool) -> Source | None:
    """The model that a pickle was made of, from its `Source.file`, if that is still there and still the same."""
    name, index_checksum = origin
    path = Path(name)
    stored = None
    with contextlib.suppress(OSError, ValueError, Error):
        if is_program(path) and path.is_file():
            with path.open("rb") as file:
                stored = snapshot(file)
    if stored is not None and stored.index_checksum == index_checksum:
        return _program_source(stored, path, options, jit)
    if not jit:
        raise UnsupportedError(f"{path}: a model with jit=False was pickled from this file, which is gone or changed.")
    return None


def source_in(stored: Container, asked: Options) -> Source:
    """The ONNX model in a file, with the file's options as the defaults."""
    contents = stored.contents
    with container.reading_index():
        blocks = {(location, offset): stored.section(number) for location, offset, number in contents["blocks"]}
        graph = bytes(stored.section(contents["graph"]))
        recorded = recorded_options(stored)
    return Source(graph, Storage(None, {**blocks}), asked.with_defaults_from(recorded))


def recorded_options(stored: Container) -> Options:
    options = stored.contents["options"]
    if unknown := sorted(options.keys() - Options._fields):
        raise UnsupportedError(
            f"it was written by Tilewright {stored.contents['release']} with the options {unknown}, which this release "
            "lacks. Upgrade Tilewright."
        )
    return Options.checked(None, **options)


def add_compiled_part(source: Source, stored: Container) -> None:
    """Let a source run on its file's code, or else say why it is planned again."""
    with container.reading_index():
        objection = _objection(stored, source)
        if layout_objection(stored) is None:
            source.compiled_shapes = stored.contents["compiled"]["shapes"]
        if objection is None:
            description, target = _runnable_targets(stored, source.settings.target)[0]
            stored.unmap_from(stored.contents["graph"])
            source.compiled = CompiledPart(stored, description, target, source.settings.threads)
    if objection is not None:
        source.plan_again(objection)


def layout_objection(stored: Container) -> str | None:
    """Why this release cannot read the file's compiled part, or None if it can."""
    if stored.format == container.FORMAT and stored.contents["compiled"].get("layout") == layout():
        return None
    return f"Tilewright {stored.contents['release']} compiled it in a layout that this build does not read"


def _program_source(stored: Container, path: Path, asked: Options, jit: bool) -> Source:
    source = source_in(stored, asked)
    source.file = str(path.absolute()), stored.index_checksum
    source.jit = jit
    add_compiled_part(source, stored)
    return source


def _runnable_targets(stored: Container, best: Target) -> list[tuple[dict[str, Any], Target]]:
    """Each of the file's targets that this CPU runs, with the CPU's own record of it. They start at `best`."""
    names = [target.name for target in host_targets()]
    return [
        (description, target)
        for target in host_targets()[names.index(best.name) :]
        for description in stored.contents["compiled"]["targets"]
        if (description["name"], description["triple"]) == (target.name, target.instructions.triple)
        and target.instructions.features.issuperset(description["features"])
    ]


def _objection(stored: Container, source: Source) -> str | None:
    """Why the file's compiled part is not used, or None if it is."""
    if objection := layout_objection(stored):
        return objection
    recorded = recorded_options(stored).deciding_results()
    if changed := [name for name, value in source.options.deciding_results().items() if value != recorded[name]]:
        return "it was compiled with " + ", ".join(f"{name}={recorded[name]!r}" for name in changed)
    best = source.settings.target
    runnable = _runnable_targets(stored, best)
    # Narrower vectors would make every run far slower, so they are taken only where nothing may be compiled.
    if not runnable or source.jit and _level(runnable[0][1]) != _level(best):
        held = ", ".join(f"{each['name']} on {each['triple']}" for each in stored.contents["compiled"]["targets"])
        return f"it lacks the target {best.name} on {best.instructions.triple}, and holds only {held}"
    if source.jit and best.checked and not runnable[0][0]["checked"]:
        return "it lacks the checks that TILEWRIGHT_CHECK asks for"
    return None


def _level(target: Target) -> str:
    """A target's name without its extension for integer products."""
    return target.name.partition("-")[0]
