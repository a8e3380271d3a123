"""Runs a model on the templates of a `.tw` file. It imports the compiler only for a run that they do not cover."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.loading.archive import ArchiveReader
from tilewright.loading.source import Source
from tilewright.runtime.machine import Machine
from tilewright.runtime.requests import RunLog
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.template import Template
from tilewright.sizes.classes import Into, SizeClass

_log = logging.getLogger(__name__)


class Catalogue(NamedTuple):
    """What a file's compiled part holds."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    defaults: dict[int, TensorInfo]
    schedule: Schedule
    templates: dict[int, dict[int, int]]
    """By unit and thread count, the section that holds a list of pairs (class, template)."""


class StoredTemplates:
    """The templates of a model that was loaded from a file."""

    def __init__(self, reader: ArchiveReader, catalogue: Catalogue, threads: int) -> None:
        self._reader = reader
        self.catalogue = catalogue
        self._threads = threads
        self._read: dict[int, list[tuple[SizeClass, Template]]] = {}

    def of_unit(self, unit: int) -> list[tuple[SizeClass, Template]]:
        """Any number of threads can share a template's tasks. It is enough that there are not too few of those."""
        if unit not in self._read and (sections := self.catalogue.templates.get(unit)):
            count = min((count for count in sections if count >= self._threads), default=max(sections))
            pairs = self._reader.object_at(sections[count])
            self._read[unit] = [(own, replace(template, threads=self._threads)) for own, template in pairs]
        return self._read.get(unit, [])


class _RowMajorMachine(Machine):
    def run(
        self, inputs: Sequence[np.ndarray], into: Into | None = None, log: RunLog | None = None
    ) -> list[np.ndarray]:
        # The file's templates are for row-major inputs. A layout changes no bit of a result.
        return super().run([x if x.flags.c_contiguous else x.copy() for x in inputs], into, log)


def stored_machine(source: Source, stored: StoredTemplates) -> Machine:
    def lower(unit: int, size_class: SizeClass, values: Sequence[int], reports: bool) -> Template:
        if not reports:
            _log.info("The .tw file has no plan for %s, so one is made from the model in it.", size_class)
        return source.translation().runner.units.lower(unit, size_class, values, reports)

    def run_host_step(number: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return source.translation().runner.units.run_host_step(number, inputs)

    return _RowMajorMachine(stored.catalogue.schedule, lower, run_host_step, stored=stored.of_unit)
