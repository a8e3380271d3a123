"""The record in a folder of results that says which job they belong to."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilewright.cli.files.images import ImageOptions, Shape
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.loading.source import Source
from tilewright.support.atomic import open_atomically

NAME = ".tilewright-job.json"
VERSION = 2

Record = dict[str, Any]
CompiledShapes = list[Shape | None] | None
"""The inputs' shapes, if a `.tw` file fixes sizes that its model leaves open. Images are resized to them."""


def write(out: Path, folder: Path, source: Source, options: ImageOptions, shapes: CompiledShapes) -> None:
    with open_atomically(out / NAME) as file:
        file.write(_record_text(folder, source, options, shapes).encode())


def check(out: Path, folder: Path, source: Source, options: ImageOptions, shapes: CompiledShapes) -> None:
    """Raise unless the record in `out` is of the job that the other arguments describe."""
    stored = _read(out / NAME, source)
    wanted = json.loads(_record_text(folder, source, options, shapes))
    if changes := [key for key, value in wanted.items() if stored.get(key) != value]:
        raise InvalidArgumentError(
            f"{out} holds the results of a job that differs in its {' and '.join(changes)}. "
            "Name another folder, or delete this one."
        )


def _record_text(folder: Path, source: Source, options: ImageOptions, shapes: CompiledShapes) -> str:
    record = {
        "version": VERSION,
        "input folder": str(folder),
        "model": source.digest(),
        "model options": source.options.deciding_results(),
        "image options": asdict(options),
        "compiled shapes": shapes,
    }
    return json.dumps(record, indent=2)


def _read(path: Path, source: Source) -> Record:
    try:
        record = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InvalidArgumentError(f"{path} is damaged. Name another folder for the results.") from None
    if "version" not in record:
        return _from_version_1(record, source)
    if record["version"] != VERSION:
        raise UnsupportedError(
            f"{path} has version {record['version']!r}, but this release reads up to {VERSION}. Upgrade Tilewright."
        )
    return record


def _from_version_1(record: Record, source: Source) -> Record:
    """Version 1 has one hash for the model and its options, so all that can be known is whether `source` has both."""
    options = source.options.deciding_results()
    hashed_text = "Options(threads=None, exact={exact}, tune={tune}, outputs={outputs})".format_map(options)
    if options["precision"] == "fast":
        hashed_text += " fast"
    is_same = record.get("model") == source.digest(hashed_text)
    return record | {"version": VERSION, "model": source.digest() if is_same else None, "model options": options}
