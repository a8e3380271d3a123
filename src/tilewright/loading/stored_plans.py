"""Runs a model on the templates of a `.tw` file. It imports the compiler only for a run that they do not cover."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.loading.archive import ArchiveReader
from tilewright.loading.container import checksum
from tilewright.loading.source import Source
from tilewright.runtime.plan import Step, Workspaces
from tilewright.runtime.plan_cache import PlanCache
from tilewright.runtime.template import Template
from tilewright.sizes.classes import Classifier, SizeClass

if TYPE_CHECKING:
    from tilewright.compiler.executable import Executable

_log = logging.getLogger(__name__)


class Catalogue(NamedTuple):
    """What a file's compiled part holds."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    defaults: dict[int, TensorInfo]
    templates: dict[str, dict[int, int]]
    """By `stage_key` and thread count, the section that holds a list of pairs (class, template)."""
    only_stage: tuple[str, Classifier] | None
    """The key and classifier of the model's one stage. None if Ifs, loops or dynamic shapes give it several."""


def stage_key(executable: Executable) -> str:
    """A key that tells a model's stages apart. It covers the weights, in which alone two branches may differ."""
    program = executable.program
    weights = [checksum(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data) for x in program.constants.values()]
    facts = f"{program}\n{weights}\n{executable.builder.ports}\n{executable.classifier}"
    return hashlib.sha256(facts.encode(errors="backslashreplace")).hexdigest()


class StoredTemplates:
    """The `TemplateStore` of a model that was loaded from a file."""

    def __init__(self, reader: ArchiveReader, catalogue: Catalogue, threads: int) -> None:
        self._reader = reader
        self.catalogue = catalogue
        self._threads = threads

    def plan_cache(self, executable: Executable, workspaces: Workspaces | None) -> PlanCache:
        stored = self.templates(stage_key(executable))
        return PlanCache(executable.classifier, executable.builder.build, workspaces, stored)

    def templates(self, key: str) -> list[tuple[SizeClass, Template]]:
        """A stage's templates, made for the fewest threads that are at least the model's, or else for the most."""
        if not (sections := self.catalogue.templates.get(key)):
            return []
        count = min((count for count in sections if count >= self._threads), default=max(sections))
        pairs = self._reader.object_at(sections[count])
        return [(size_class, replace(template, threads=self._threads)) for size_class, template in pairs]


class StoredRunner:
    """Runs a model as a `Runner` does, on a file's templates, so that the compiler need not be imported."""

    def __init__(self, source: Source, store: StoredTemplates) -> None:
        self._source = source
        self._plans = None
        if store.catalogue.only_stage is not None:
            key, classifier = store.catalogue.only_stage
            self._plans = PlanCache(classifier, partial(_lower, source), stored=store.templates(key))

    def run(
        self, inputs: Sequence[np.ndarray], seconds: dict[int, float] | None = None
    ) -> tuple[list[np.ndarray], Sequence[Step]]:
        # The file's templates are for row-major inputs. A layout changes no bit of a result.
        inputs = [x if x.flags.c_contiguous else x.copy() for x in inputs]
        if self._plans is None:
            return self._source.translation().runner.run(inputs, seconds)
        outputs, plan = self._plans.run(inputs, seconds)
        return outputs, plan.steps

    def release(self) -> None:
        if self._plans is not None:
            self._plans.workspaces.release()


def _lower(source: Source, size_class: SizeClass, values: Sequence[int], reports: bool) -> Template:
    if not reports:
        _log.info("The .tw file has no plan for %s, so one is made from the model in it.", size_class)
    stage = source.translation().runner.only_stage
    assert stage is not None
    return stage.builder.build(size_class, values, reports)
