"""Checks that a model can be exported, compiles it, and writes the three files."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tilewright.compiler.loops import NoIterations
from tilewright.compiler.scheduling import Scheduled
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.exporting.header import ELEMENT_TYPES, HEADER_START, Interface
from tilewright.exporting.library import Library
from tilewright.exporting.object_files import WRITERS
from tilewright.exporting.records import refuse_host_steps
from tilewright.exporting.words import TENSOR_RANK, WEIGHTS_MAGIC
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.jit import Target, host
from tilewright.jit.instruction_sets import SYSTEMS
from tilewright.jit.target import BASELINE, TARGETS
from tilewright.loading.compiled_part import TargetTemplates
from tilewright.loading.saving import compile_targets, named_targets
from tilewright.loading.shapes import Coverage, Trial
from tilewright.loading.source import Source
from tilewright.runtime.schedule import Schedule
from tilewright.support import progress
from tilewright.support.atomic import open_atomically

# LLVM's name for each architecture, by the user's.
_ARCHITECTURES = {"x86-64": "x86_64", "arm64": "aarch64"}
# The C library has an `_open` and a `_close` with these prefixes, which a model's would displace.
_SYSTEM_PREFIXES = ("sem", "shm", "mq", "iconv", "posix")


class Platform(NamedTuple):
    """One of `SYSTEMS`, and an architecture by LLVM's name."""

    system: str
    architecture: str

    @classmethod
    def named(cls, name: str | None) -> "Platform":
        """The platform with a name such as "windows-arm64". What the name leaves out is this machine's."""
        system, _, architecture = (name or host.system()).partition("-")
        if system not in SYSTEMS or architecture and architecture not in _ARCHITECTURES:
            raise InvalidArgumentError(
                f"The system is {name!r}, but must be one of {', '.join(SYSTEMS)}, alone or followed by "
                f"{' or '.join(f'-{each}' for each in _ARCHITECTURES)}."
            )
        return cls(system, _ARCHITECTURES.get(architecture) or host.architecture())

    def __str__(self) -> str:
        return next(f"{self.system}-{name}" for name, own in _ARCHITECTURES.items() if own == self.architecture)


class Exported(NamedTuple):
    paths: list[Path]
    """The header, the object and the weights."""
    coverage: Coverage
    caveats: list[str]


def export(
    source: Source,
    folder: Path,
    name: str,
    trials: Sequence[Trial],
    targets: Sequence[str] | None = None,
    system: str | None = None,
) -> Exported:
    """Write a library for the targets with these names, or else for all those of its architecture but the baseline."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InvalidArgumentError(
            f"The name is {name!r}, but starts the C functions' names: use a letter, and then letters, digits and _."
        )
    if name in _SYSTEM_PREFIXES:
        raise InvalidArgumentError(f"The name is {name!r}, which starts functions of the C library. Choose another.")
    header_path = folder / f"{name}.h"
    weights_path = folder / f"{name}.weights"
    _check_replaceable(header_path, HEADER_START.encode())
    _check_replaceable(weights_path, WEIGHTS_MAGIC)
    platform = Platform.named(system)
    chosen = _targets_for(platform, targets, source)
    translation = source.translation()
    for info in (*translation.inputs, *translation.outputs):
        _check_port(info)
    for trial in trials:
        for info, x in zip(translation.inputs, trial):
            _check_port(TensorInfo(info.name, (None,) * len(x.shape), x.dtype))
    schedule = translation.runner.schedule
    caveats = _check_host_steps(translation.runner.units.scheduled)
    compiled, coverage = compile_targets(source, chosen, trials)
    _check_result_ranks(schedule, compiled[0], translation.outputs)

    with progress.activity(f"writing {name}"):
        target_names = [target.name for target in chosen]
        ports = translation.inputs, translation.outputs
        interface = Interface(name, str(platform), target_names, *ports, coverage.accepted, coverage.caveats + caveats)
        library = Library(schedule, compiled, coverage.accepted, interface.messages())
        exports = {f"{name}_{function}": offset for function, offset in library.functions.items()}
        object_suffix = "obj" if platform.system == "windows" else "o"
        files: dict[Path, list[bytes | bytearray]] = {
            header_path: [interface.header().encode()],
            folder / f"{name}.{object_suffix}": [WRITERS[platform.system](library.section, exports)],
            weights_path: [library.weights.header(), library.weights.content],
        }
        _write_together(folder, files)
    return Exported(list(files), coverage, caveats)


def _targets_for(platform: Platform, names: Sequence[str] | None, source: Source) -> list[Target]:
    own = [target.name for target in TARGETS if target.instructions.triple.startswith(platform.architecture)]
    own = [name for name in own if name != BASELINE.name]
    targets = named_targets(names or own, source.settings)
    if strays := [target.name for target in targets if target.name not in (*own, BASELINE.name)]:
        raise InvalidArgumentError(
            f"The target {strays[0]} is not for {platform}, whose targets are {', '.join(own)} and {BASELINE.name}."
        )
    return [
        replace(each, instructions=each.instructions.on(platform.architecture, platform.system)) for each in targets
    ]


def _check_replaceable(path: Path, start: bytes) -> None:
    """Only an earlier export may be replaced. Another file of that name may be the model's own external data."""
    if not os.path.isfile(path):
        return
    try:
        with path.open("rb") as file:
            found = file.read(len(start))
    except OSError as error:
        raise InvalidArgumentError(f"{path}: cannot read the file: {error.strerror or error}") from None
    if not start.startswith(found):
        raise InvalidArgumentError(f"{path} exists, and no export wrote it. Give another --output or --name.")


def _check_result_ranks(schedule: Schedule, templates: TargetTemplates, outputs: Sequence[TensorInfo]) -> None:
    """A model need not state its outputs' shapes, but its templates know their ranks."""
    names = {register: info.name for register, info in zip(schedule.results, outputs)}
    for entry in templates.entries:
        for register, place in zip(schedule.units[entry.unit].outputs, entry.forms[0].outputs):
            if register in names:
                _check_port(TensorInfo(names[register], (None,) * place.rank, None))


def _check_port(info: TensorInfo) -> None:
    if info.is_sequence or info.is_optional:
        fault = "is a sequence or an optional, but a C library takes and gives only tensors"
    elif info.dtype is not None and info.dtype.name not in ELEMENT_TYPES:
        fault = f"is {info.dtype}, which C lacks. Have the model take and give float32"
    elif len(info.shape or ()) > TENSOR_RANK:
        fault = f"has over {TENSOR_RANK} axes, which is the most that a tw_tensor has"
    else:
        return
    raise UnsupportedError(f"The model cannot be exported: {info.name!r} {fault}.")


def _check_host_steps(scheduled: Scheduled) -> list[str]:
    """Refuse them, but for those that only shape the scan outputs of a loop with no iteration. Each gets a caveat."""
    refused = []
    caveats = []
    for host_step, dynamic in zip(scheduled.schedule.host_steps, scheduled.dynamic_steps):
        if isinstance(dynamic.node.operator, NoIterations):
            caveats.append(
                f"{host_step.step.title} does not state its scan outputs' shapes, so a run in which it has no "
                "iteration gives TW_NO_PLAN."
            )
        else:
            refused.append(host_step.step)
    refuse_host_steps(refused)
    return caveats


def _write_together(folder: Path, files: dict[Path, list[bytes | bytearray]]) -> None:
    """No file takes an old one's place until all are written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"{folder}: cannot make the folder: {error.strerror or error}") from None
    with ExitStack() as stack:
        for path, parts in files.items():
            file = stack.enter_context(open_atomically(path))
            file.writelines(parts)
            # A full disk may show only here, and must show before the first file is renamed.
            file.flush()
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fsync(file.fileno())
