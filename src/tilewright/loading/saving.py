"""Compiles a model for some sizes and targets, and writes it to a `.tw` file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Program
from tilewright.compiler.runner import Runner, Units
from tilewright.errors import InvalidArgumentError
from tilewright.jit import Target, host
from tilewright.jit.target import TARGETS, host_targets
from tilewright.loading import compiled_part, twfile
from tilewright.loading.archive import ArchiveWriter
from tilewright.loading.compiled_part import Entry, TargetTemplates
from tilewright.loading.shapes import Coverage, Trial, cover_trials
from tilewright.loading.source import Source
from tilewright.runtime.machine import Machine
from tilewright.runtime.requests import RunLog
from tilewright.runtime.settings import Packings, Settings
from tilewright.runtime.template import Template
from tilewright.runtime.walker.words import Mode
from tilewright.sizes.classes import Into, SizeClass
from tilewright.support import progress
from tilewright.support.atomic import open_atomically

# A template cuts its work into tasks for a number of threads. The file has one for each of these, and for the model's.
_THREAD_COUNTS = (1, 2, 4, 16, 64)


def save(source: Source, path: Path, trials: Sequence[Trial], targets: Iterable[str] | None = None) -> Coverage:
    """Write a file for the targets with these names, or else for the model's own."""
    if _is_named_onnx(path):
        raise InvalidArgumentError(f"{path}: a .tw file holds machine code, so it may not be named .onnx.")
    chosen = [source.settings.target] if targets is None else named_targets(targets, source.settings)
    translation = source.translation()
    compiled, coverage = compile_targets(source, chosen, trials)
    names = [info.name for info in translation.inputs]
    shapes = [
        {name: [size if isinstance(size, int) else str(size) for size in x.shape] for name, x in zip(names, trial)}
        for trial in coverage.accepted
    ]
    with progress.activity(f"writing {path.name}"):
        archive = ArchiveWriter()
        description = compiled_part.write(archive, translation, compiled, shapes)
        with open_atomically(path) as file:
            twfile.write(file, source, archive, description)
    return coverage


def compile_targets(
    source: Source, targets: Sequence[Target], trials: Sequence[Trial]
) -> tuple[list[TargetTemplates], Coverage]:
    """Each target's templates for the trials, with the calls that pack their weights."""
    translation = source.translation()
    compiled = []
    coverages = []
    # The best target that runs here gets packed weights. The others share the weights that those are packed from.
    packed_target = next(filter(_runs_here, targets), None)
    for target in targets:
        packings = Packings(_runs_here(target), {})
        recorder = _Recorder(translation.program, replace(source.settings, target=target, packings=packings))
        runner = Runner(recorder) if packings.can_run else _ForeignRunner(recorder, translation.runner)
        coverages.append(cover_trials(runner, trials))
        compiled.append(TargetTemplates(target, recorder.entries(), packings, target is packed_target))
    return compiled, coverages[0]._replace(doubts={doubt for coverage in coverages for doubt in coverage.doubts})


def _is_named_onnx(path: Path) -> bool:
    """Whether the name or its link's target ends in .onnx. Saving there might overwrite the model itself."""
    return any(name.rstrip(". ").lower().endswith(".onnx") for name in (path.name, os.path.realpath(path)))


def named_targets(names: Iterable[str], settings: Settings) -> list[Target]:
    """The targets for this operating system, best first. Those that run here get this CPU's cache sizes and rates."""
    known = [target.name for target in TARGETS]
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if not wanted or any(name not in known for name in wanted):
        raise InvalidArgumentError(f"The targets are {names!r}, but must be a list of some of {', '.join(known)}.")
    own = {target.name: target for target in host_targets()}
    if settings.tune and (foreign := [name for name in wanted if name not in own]):
        raise InvalidArgumentError(f"tune=True times the algorithms, but this CPU cannot run {foreign[0]}.")
    targets = [own.get(target.name) or _for_this_system(target) for target in TARGETS if target.name in wanted]
    return [replace(target, checked=settings.target.checked) for target in targets]


def _for_this_system(target: Target) -> Target:
    architecture = target.instructions.triple.partition("-")[0]
    return replace(target, instructions=target.instructions.on(architecture, host.system()))


def _runs_here(target: Target) -> bool:
    return any(target.instructions == own.instructions for own in host_targets())


class _Lowering(NamedTuple):
    """A template that a unit has asked for."""

    unit: int
    size_class: SizeClass
    values: Sequence[int]
    template: Template


class _Recorder(Units):
    """Notes every template of every unit."""

    def __init__(self, program: Program, settings: Settings) -> None:
        super().__init__(program, settings)
        self._lowerings: list[_Lowering] = []

    def lower(self, unit: int, size_class: SizeClass, values: Sequence[int], reports: bool) -> Template:
        template = super().lower(unit, size_class, values, reports)
        self._lowerings.append(_Lowering(unit, size_class, values, template))
        if _runs_here(self.settings.target):
            return template
        # The runner needs only the guards, and must not load code for another CPU.
        return replace(template, kernels=(), calls=template.calls[:0], call_flushes=template.call_flushes[:0], parts=())

    def entries(self) -> list[Entry]:
        """The templates so far, each lowered again for other thread counts."""
        entries = []
        other_counts = [count for count in _THREAD_COUNTS if count != self.settings.threads]
        for unit, size_class, values, template in self._lowerings:
            forms = [template]
            # Timed choices hold for the threads that they were timed on, and a repeat by direct sums is rare.
            if size_class.optimistic and not self.settings.tune:
                forms += [self.builder(unit).for_threads(count).build(size_class, values) for count in other_counts]
            entries.append(Entry(unit, size_class, forms))
        return entries


class _ForeignRunner(Runner):
    """Makes the templates of a target that this CPU cannot run. A run on `host` shows which ones the data reaches."""

    def __init__(self, units: Units, host: Runner) -> None:
        super().__init__(units)
        self._host = host

    def run(
        self, inputs: Sequence[np.ndarray], into: Into | None = None, log: RunLog | None = None
    ) -> list[np.ndarray]:
        # A new machine has no templates, so it asks for each one that the run needs.
        return Machine(self.schedule, self._lower_for_both, self._host.run_host_step).run(inputs, into, log)

    def _lower_for_both(self, unit: int, size_class: SizeClass, values: Sequence[int], reports: bool) -> Template:
        mode = 0 if size_class.optimistic else Mode.DIRECT_SUMS
        self.templates.provide(unit, size_class, values, mode)
        return self._host.templates.provide(unit, size_class, values, mode).template
