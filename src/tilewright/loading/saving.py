"""Compiles a model for some sizes, and writes it to a `.tw` file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.compiler.program import Program
from tilewright.compiler.runner import Runner, Units
from tilewright.compiler.template_builder import TemplateBuilder
from tilewright.errors import InvalidArgumentError
from tilewright.jit.kernel import recording_kernels
from tilewright.loading import twfile
from tilewright.loading.archive import ArchiveWriter
from tilewright.loading.shapes import Coverage, Trial, cover_trials
from tilewright.loading.source import Source
from tilewright.loading.stored_plans import Catalogue
from tilewright.runtime.planner import Settings
from tilewright.runtime.pool import pool_kernels
from tilewright.runtime.template import Template
from tilewright.sizes.classes import SizeClass
from tilewright.support import progress

# A template cuts its work into tasks for a number of threads. The file has one for each of these, and for the model's.
_THREAD_COUNTS = (1, 2, 4, 16, 64)


class _Lowering(NamedTuple):
    """A template that a unit has asked for."""

    size_class: SizeClass
    values: Sequence[int]
    template: Template


class _Recorder(Units):
    """Notes every template of every unit."""

    def __init__(self, program: Program, settings: Settings) -> None:
        super().__init__(program, settings)
        self.lowerings: dict[int, list[_Lowering]] = {}

    def lower(self, unit: int, size_class: SizeClass, values: Sequence[int], reports: bool) -> Template:
        template = super().lower(unit, size_class, values, reports)
        # Plans that sum directly would add a second form of many weights. Only their kernels are stored.
        if size_class.optimistic:
            self.lowerings.setdefault(unit, []).append(_Lowering(size_class, values, template))
        return template


def save(source: Source, path: Path, trials: Sequence[Trial]) -> Coverage:
    if _is_named_onnx(path):
        raise InvalidArgumentError(f"{path}: a .tw file holds machine code, so it may not be named .onnx.")
    translation = source.translation()
    recorder = _Recorder(translation.program, source.settings)
    archive = ArchiveWriter()
    with recording_kernels() as kernels:
        runner = Runner(recorder)
        coverage = cover_trials(runner, trials)
        templates = {
            unit: _store_templates(archive, recorder.builder(unit), lowerings, source.settings)
            for unit, lowerings in recorder.lowerings.items()
        }
    for kernel in sorted({*kernels, *pool_kernels()}, key=lambda kernel: kernel.signature.digest):
        archive.add_kernel(kernel)
    catalogue = Catalogue(translation.inputs, translation.outputs, translation.defaults, runner.schedule, templates)
    with progress.activity(f"writing {path.name}"):
        twfile.write(path, source, archive, archive.add_object(catalogue))
    return coverage


def _is_named_onnx(path: Path) -> bool:
    """Whether the name or its link's target ends in .onnx. Saving there might overwrite the model itself."""
    return any(name.rstrip(". ").lower().endswith(".onnx") for name in (path.name, os.path.realpath(path)))


def _store_templates(
    archive: ArchiveWriter, builder: TemplateBuilder, lowerings: Sequence[_Lowering], settings: Settings
) -> dict[int, int]:
    """Add a unit's templates to the archive for several thread counts, and give each count's section."""
    sections = {}
    # Timed choices hold for the threads that they were timed on.
    for threads in sorted({settings.threads, *(() if settings.tune else _THREAD_COUNTS)}):
        own_builder = builder.for_threads(threads)
        pairs = [
            (size_class, template if threads == settings.threads else own_builder.build(size_class, values))
            for size_class, values, template in lowerings
        ]
        sections[threads] = archive.add_object(pairs, (x for _, template in pairs for x in template.constants))
    return sections
