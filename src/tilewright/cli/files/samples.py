"""Divides the files and folders on a command line into samples. A sample is the inputs of one run."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import Feeds, completed_inputs, read_inputs
from tilewright.cli.files.listing import files_in
from tilewright.cli.terminal import warn
from tilewright.errors import Error, InvalidArgumentError, blame
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.model import Model, source_of

Result = TypeVar("Result")


class Sample(NamedTuple):
    title: str
    feeds: Feeds


class Samples:
    """Reads one sample at a time. One that fails is named and left out, unless it is the only one."""

    def __init__(self, ports: Sequence[TensorInfo], paths: Sequence[Path], images: ImageOptions) -> None:
        _refuse_stray_numbers(paths)
        self._ports = ports
        self._images = images
        self.failures: list[str] = []
        self._files = _named_samples(ports, [path for path in paths if not path.is_dir()])
        unlisted = list[str]()
        for folder in filter(Path.is_dir, paths):
            self._files += [[path] for path in files_in(folder, unlisted)]
        for failure in unlisted:
            self._leave_out(failure)
        if not self._files:
            raise InvalidArgumentError(f"The folder {paths[0]} holds no files.")

    def __len__(self) -> int:
        return len(self._files)

    def thin_out(self, most: int) -> None:
        """Keep at most so many samples, evenly spread."""
        if len(self) > most:
            self._files = [self._files[number * len(self) // most] for number in range(most)]

    def map(
        self, work: Callable[[Feeds], Result], advance: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[str, Result]]:
        """The title of each sample, and what `work` makes of it. `advance` is called for those that fail, too."""
        is_any_done = False
        for files in self._files:
            title = ", ".join(map(str, files))
            try:
                feeds = read_inputs(self._ports, files, self._images)
                with blame(title):
                    result = work(feeds)
            except Error as error:
                if len(self) == 1:
                    raise
                self._leave_out(str(error))
            else:
                is_any_done = True
                yield title, result
            advance()
        if not is_any_done:
            raise InvalidArgumentError(f"None of the {len(self)} samples could be used.")

    def __iter__(self) -> Iterator[Sample]:
        return (Sample(title, feeds) for title, feeds in self.map(lambda feeds: feeds))

    def _leave_out(self, failure: str) -> None:
        self.failures.append(failure)
        warn(f"Failed: {failure}")


def _refuse_stray_numbers(paths: Sequence[Path]) -> None:
    """After `--size 480 640`, the 640 arrives as a file, and the other samples would run at the wrong size."""
    for path in paths:
        if re.fullmatch(r"[\d.,]*\d,?", str(path)) and not path.exists():
            raise InvalidArgumentError(
                f"There is no file '{path}'. Join an option's numbers with commas and no spaces, as in 480,640."
            )


def _named_samples(ports: Sequence[TensorInfo], paths: Sequence[Path]) -> list[list[Path]]:
    """The files of each sample. A file that no longer fits starts the next sample."""
    samples: list[list[Path]] = []
    given = 0
    named = set[str]()
    for path in paths:
        names = _names_in(ports, path)
        count = len(names) or 1
        if not samples or given + count > len(ports) or not named.isdisjoint(names):
            samples.append([])
            given = 0
            named = set()
        samples[-1].append(path)
        given += count
        named |= names
    return samples


def _names_in(ports: Sequence[TensorInfo], path: Path) -> set[str]:
    """The inputs that a file gives by name. One that cannot be read counts as a whole sample, and fails alone."""
    if len(ports) == 1 or path.suffix.lower() != ".npz":
        return set()
    with suppress(Error):
        return set(read_inputs(ports, [path], ImageOptions()))
    return {port.name for port in ports}


def first_sample(
    ports: Sequence[TensorInfo], paths: Sequence[Path], shapes: Sequence[str], images: ImageOptions
) -> Feeds:
    """Every input for a timing: from the first sample that can be read, and otherwise made up."""
    if not paths:
        return completed_inputs(ports, {}, shapes)
    samples = Samples(ports, paths, images)
    title, feeds = next(iter(samples))
    if len(samples) > 1:
        warn(f"Of the {len(samples)} samples, {title} is used.")
    return completed_inputs(ports, feeds, shapes)


def ports_of(model: Model, shapes: Sequence[str] = ()) -> list[TensorInfo]:
    """The model's inputs. Unless `shapes` are given, those of a `.tw` file of one shape have that shape."""
    compiled = source_of(model).compiled_shapes
    if shapes or len(compiled) != 1:
        return model.inputs
    return [
        replace(port, shape=tuple(size if isinstance(size, int) else None for size in compiled[0][port.name]))
        for port in model.inputs
    ]
