"""A folder of inputs and a folder of results: which files are still to do, and doing one."""

import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import read_inputs
from tilewright.cli.files.listing import files_in
from tilewright.cli.files.outputs import tensors_of, write_arrays
from tilewright.cli.folders import record
from tilewright.errors import Error, InvalidArgumentError, blame
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.model import Model, source_of

_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")


class Listing(NamedTuple):
    """The files of a job by their state. Names are relative to the input folder."""

    to_do: list[str]
    done: int
    failures: list[str]


@dataclass(frozen=True)
class Job:
    """A run over all the files of a folder. Both paths are absolute, so that they mean the same on a worker."""

    folder: Path
    out: Path
    ports: list[TensorInfo]
    options: ImageOptions

    def result(self, name: str) -> Path:
        """The path of an input's result. It keeps the input's suffix, so `a.png` and `a.jpg` get a result each."""
        return self.out / f"{name}.npz"

    def begin(self, model: Model) -> None:
        """Claim `out` for this job. Results of another job would be taken for this one's, or be overwritten."""
        if self.folder == self.out:
            raise InvalidArgumentError(f"--output is the input folder {self.out}, but must be another one.")
        if self.folder.is_relative_to(self.out) and (twin := self.folder / self.folder.relative_to(self.out)).is_dir():
            raise InvalidArgumentError(f"In {self.out}, the results of {twin} would land among the inputs.")
        shapes = None if self.ports == model.inputs else [port.shape for port in self.ports]
        if (self.out / record.NAME).exists():
            record.check(self.out, self.folder, source_of(model), self.options, shapes)
        elif other := next(self.out.rglob("*.npz"), None):
            raise InvalidArgumentError(f"{self.out} holds {other.name}, which is not this job's. Name another folder.")
        elif self.out.exists() and not self.out.is_dir():
            raise InvalidArgumentError(f"--output is the file {self.out}, but the results of a folder need a folder.")
        else:
            self.out.mkdir(parents=True, exist_ok=True)
            record.write(self.out, self.folder, source_of(model), self.options, shapes)

    def listing(self) -> Listing:
        to_do = []
        done = 0
        failures = list[str]()
        taken = dict[str, str]()
        ignores_case = (self.out / record.NAME.upper()).exists()
        for path in files_in(self.folder, failures, (self.out,)):
            name = str(path.relative_to(self.folder))
            if ignores_case and (twin := taken.setdefault(unicodedata.normalize("NFC", name).casefold(), name)) != name:
                failures.append(f"{path}: its result would have the name of {twin}'s, as {self.out} ignores case.")
            elif self._is_done(name):
                done += 1
            else:
                to_do.append(name)
        return Listing(to_do, done, failures)

    def process(self, model: Model, name: str) -> str | None:
        """Run one file, and write its result. Returns the reason if that fails."""
        path = self.folder / name
        result = self.result(name)
        if not (self.out / record.NAME).exists():
            raise InvalidArgumentError(f"{self.out} is gone, or is not on a file system that every worker shares.")
        try:
            # The result of an earlier version of the file must not outlive a failure on this one.
            result.unlink(missing_ok=True)
            # The stamp is taken first: a file that changes while it is read or run is then done again.
            stamp = _stamp(path)
            feeds = read_inputs(self.ports, [path], self.options)
            with blame(path):
                outputs = tensors_of(model.run(feeds))
                result.parent.mkdir(parents=True, exist_ok=True)
                write_arrays(result, outputs, stamp)
        except Error as error:
            return str(error)
        # A damaged image raises whatever its decoder happens to.
        except Exception as error:
            return f"{path}: {type(error).__name__}: {error}"
        return None

    def remove_partial_results(self) -> None:
        """Delete the unfinished files that processes left when they were killed while writing."""
        for path in self.out.rglob(".*.partial"):
            if _PARTIAL.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def _is_done(self, name: str) -> bool:
        with suppress(OSError):
            stamp = _stamp(self.folder / name)
            result = self.result(name)
            if result.is_file():
                with result.open("rb") as file:
                    # A zip file ends with its comment.
                    file.seek(-len(stamp), os.SEEK_END)
                    return file.read() == stamp
        return False


def _stamp(path: Path) -> bytes:
    """Text that tells one version of an input from another.

    Comparing an input's age with its result's would not do: clocks differ, and an older file may take the name.
    A file that is moved into place keeps its modification time, but not its change time.
    """
    status = path.stat()
    return f"input: {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
