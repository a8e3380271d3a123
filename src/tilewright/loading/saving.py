"""Compiles a model for some sizes, and writes it to a `.tw` file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tilewright.compiler.executable import Executable
from tilewright.compiler.stages import Runner
from tilewright.errors import InvalidArgumentError
from tilewright.jit.kernel import recording_kernels
from tilewright.loading import twfile
from tilewright.loading.archive import ArchiveWriter
from tilewright.loading.shapes import Coverage, Trial, cover_trials
from tilewright.loading.source import Source
from tilewright.loading.stored_plans import Catalogue, stage_key
from tilewright.runtime.plan import Workspaces
from tilewright.runtime.plan_cache import PlanCache
from tilewright.runtime.planner import Settings
from tilewright.runtime.pool import pool_kernels
from tilewright.runtime.template import Template
from tilewright.sizes.classes import SizeClass
from tilewright.support import progress

# A template cuts its work into tasks for a number of threads. The file has one for each of these, and for the model's.
_THREAD_COUNTS = (1, 2, 4, 16, 64)


class _Lowering(NamedTuple):
    """A template that a stage has asked for."""

    size_class: SizeClass
    values: Sequence[int]
    template: Template


class _Recorder:
    """The `TemplateStore` that notes every template of every stage."""

    def __init__(self) -> None:
        self.lowerings: dict[Executable, list[_Lowering]] = {}

    def plan_cache(self, executable: Executable, workspaces: Workspaces | None) -> PlanCache:
        lowerings = self.lowerings.setdefault(executable, [])
        build = executable.builder.build

        def lower(size_class: SizeClass, values: Sequence[int], reports: bool) -> Template:
            template = build(size_class, values, reports)
            # Plans for NaN would add a second form of many weights. Only their kernels are stored.
            if size_class.optimistic:
                lowerings.append(_Lowering(size_class, values, template))
            return template

        return PlanCache(executable.classifier, lower, workspaces)


def save(source: Source, path: Path, trials: Sequence[Trial]) -> Coverage:
    if _is_named_onnx(path):
        raise InvalidArgumentError(f"{path}: a .tw file holds machine code, so it may not be named .onnx.")
    translation = source.translation()
    recorder = _Recorder()
    archive = ArchiveWriter()
    try:
        with recording_kernels() as kernels:
            runner = Runner(translation.program, replace(source.settings, store=recorder))
            coverage = cover_trials(runner, trials)
            templates: dict[str, dict[int, int]] = {}
            for stage, lowerings in recorder.lowerings.items():
                templates[stage_key(stage)] = _store_templates(archive, stage, lowerings, source.settings)
    finally:
        # The stages refer to the recorder, and their packed weights must not wait for the cycle collector.
        recorder.lowerings.clear()
    for kernel in sorted({*kernels, *pool_kernels()}, key=lambda kernel: kernel.signature.digest):
        archive.add_kernel(kernel)
    whole = runner.only_stage
    only_stage = None if whole is None else (stage_key(whole), whole.classifier)
    catalogue = Catalogue(translation.inputs, translation.outputs, translation.defaults, templates, only_stage)
    with progress.activity(f"writing {path.name}"):
        twfile.write(path, source, archive, archive.add_object(catalogue))
    return coverage


def _is_named_onnx(path: Path) -> bool:
    """Whether the name or its link's target ends in .onnx. Saving there might overwrite the model itself."""
    return any(name.rstrip(". ").lower().endswith(".onnx") for name in (path.name, os.path.realpath(path)))


def _store_templates(
    archive: ArchiveWriter, stage: Executable, lowerings: Sequence[_Lowering], settings: Settings
) -> dict[int, int]:
    """Add a stage's templates to the archive for several thread counts, and give each count's section."""
    sections = {}
    # Timed choices hold for the threads that they were timed on.
    for threads in sorted({settings.threads, *(() if settings.tune else _THREAD_COUNTS)}):
        builder = stage.builder.for_threads(threads)
        pairs = [
            (size_class, template if threads == settings.threads else builder.build(size_class, values))
            for size_class, values, template in lowerings
        ]
        sections[threads] = archive.add_object(pairs, (x for _, template in pairs for x in template.constants))
    return sections
