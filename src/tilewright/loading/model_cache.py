"""Keeps the compiled form of ONNX files in the cache, so that a second start needs no compiler.

An entry is a `.tw` file with the templates that earlier processes have used. It is named by the ONNX file's content
and by all else that those templates depend on, so it gives the bits that planning would. Any fault costs only time.
"""

import _thread
import contextlib
import logging
import mmap
import os
import threading
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tilewright.errors import Error
from tilewright.jit import cache
from tilewright.jit.traces import spelled
from tilewright.loading import compiled_part, snapshots, twfile
from tilewright.loading.archive import ArchiveWriter, NotStoredError
from tilewright.loading.compiled_part import Entry, TargetTemplates
from tilewright.loading.container import Container
from tilewright.loading.options import Options
from tilewright.loading.source import Source
from tilewright.runtime.walker.words import Mode
from tilewright.support import dump
from tilewright.support.forking import imported
from tilewright.support.sources import is_edited, source_stamp
from tilewright.support.version import VERSION

CAPACITY_BYTES = 4 << 30
# A smaller file is seldom a trained model. Programs that generate many such files would only churn the cache.
LEAST_FILE_BYTES = 256 << 10
# An entry is two to six times as large as its ONNX file, and no entry may push out most of the others.
_MOST_FILE_BYTES = CAPACITY_BYTES // 8
_MOST_TEMPLATES = 4096
_INTERRUPT_DELAY_SECONDS = 0.05
_log = logging.getLogger(__name__)


def entry_for(file: BinaryIO, options: Options) -> Path | None:
    """Where the compiled form of a regular ONNX file belongs, or None if it is not kept."""
    is_off = os.environ.get("TILEWRIGHT_MODEL_CACHE") == "0" or options.tune or dump.is_on()
    status = os.fstat(file.fileno())
    # A file without a name, such as a decrypted model in memory, is one that its owner keeps off the disk.
    if is_off or status.st_nlink == 0 or not LEAST_FILE_BYTES <= status.st_size <= _MOST_FILE_BYTES:
        return None
    if (build := source_stamp()) is None:
        return None
    settings = options.settings()
    facts = VERSION, build, np.__version__, spelled(settings.target), settings.threads, options.deciding_results()
    file.seek(0)
    # A faster hash would let a crafted file take another model's entry.
    digest = imported("hashlib").file_digest(file, "sha256")
    digest.update(repr(facts).encode())
    with contextlib.suppress(OSError):
        return cache.cache_folder() / f"models/{digest.hexdigest()[:40]}.model"
    return None


def read(entry: Path, options: Options) -> Source | None:
    """The model in an entry, if that is whole and nobody else could have written it."""
    with contextlib.suppress(OSError, ValueError, Error):
        with open(entry, "rb", opener=cache.open_at_once) as file:
            status = os.fstat(file.fileno())
            if not cache.is_trusted(status):
                return None
            # A map holds a file descriptor, and a process may have hundreds of small models.
            if status.st_size < snapshots.LEAST_SHARED_BYTES:
                stored = snapshots.private_copy(file)
            else:
                # An entry is only ever replaced by renaming, so it can be mapped where it is.
                stored = Container(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if stored.contents["compiled"]["entry"] != entry.name:
            return None
        source = twfile.source_in(stored, options)
        source.options = options
        twfile.add_compiled_part(source, stored)
        with contextlib.suppress(OSError):
            os.utime(entry)
        return source
    return None


def update(entry: Path, source: Source, origin: Path, process: int) -> None:
    """Add the templates that a model has made to its entry. Only the `process` that loaded it does so.

    If the ONNX file `origin` has been deleted meanwhile, no copy of its weights is left behind.
    """
    if process != os.getpid() or not source.is_translated or not os.path.isfile(origin):
        return
    try:
        _update(entry, source)
    except (OSError, MemoryError, Error, NotStoredError) as error:
        _log.info("The compiled model is not kept in the cache: %s", error)
    except KeyboardInterrupt:
        # Python ignores what a finalizer raises, so Ctrl-C is sent again once this has returned.
        again = threading.Timer(_INTERRUPT_DELAY_SECONDS, _thread.interrupt_main)
        again.daemon = True
        # No thread starts while the process exits.
        with contextlib.suppress(RuntimeError):
            again.start()


def entries() -> dict[Path, os.stat_result]:
    """The stored models, with the most recently used first."""
    return cache.newest_first("models/*.model")


def _update(entry: Path, source: Source) -> None:
    translation = source.translation()
    runner = translation.runner
    made = [
        Entry(unit, linked.size_class, [linked.template])
        for unit in range(len(runner.schedule.units))
        for linked in runner.templates.templates(unit)
        if linked.size_class is not None and not linked.mode & Mode.REPORTS
    ]
    # The name of an entry does not cover external data.
    if not made or any(location for location, _ in source.whole_storage().blocks) or is_edited():
        return
    known = list(source.compiled.entries()) if source.compiled else []
    merged = {(each.unit, each.size_class, each.guards): each for each in (*known, *made)}
    if len(merged) == len(known):
        return
    archive = ArchiveWriter()
    templates = TargetTemplates(source.settings.target, list(merged.values())[-_MOST_TEMPLATES:])
    compiled = compiled_part.write(archive, translation, [templates], [])
    # At a size that the entry lacks, a seeded op would be made anew, and repeat its draws.
    if "SeededRandom" in archive.host_kinds:
        return
    with cache.replacing(entry) as file:
        twfile.write(file, source, archive, compiled | {"entry": entry.name})
    cache.trim_to(CAPACITY_BYTES, entries())
