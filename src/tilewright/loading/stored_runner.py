"""Runs a model on the compiled part of a file. It imports the compiler only for a run that this does not cover."""

from collections.abc import Sequence

import numpy as np

from tilewright.loading.archive import NotStoredError
from tilewright.loading.compiled_part import CompiledPart
from tilewright.loading.source import Source
from tilewright.runtime.machine import Machine
from tilewright.runtime.requests import RunLog
from tilewright.sizes.classes import Into

_MOST_UNCOVERED = 4096


class StoredRunner(Machine):
    """A run that meets a gap starts again on the model inside, whose units another release may cut differently."""

    def __init__(self, source: Source, compiled: CompiledPart) -> None:
        schedule = compiled.catalogue.schedule
        super().__init__(schedule, compiled.template, compiled.run_host_step, workspaces=compiled.workspaces)
        self._source = source
        # A `.tw` file's templates are for row-major inputs. A layout changes no bit of a result.
        self._copies_strided = source.file is not None
        self._uncovered: set[tuple[tuple[int, ...], ...]] = set()
        """The inputs' shapes in the runs that have met a gap. Later runs at those shapes do not try the file."""

    def run(
        self, inputs: Sequence[np.ndarray], into: Into | None = None, log: RunLog | None = None
    ) -> list[np.ndarray]:
        needs_figures = log is not None and log.reports
        if not needs_figures and not (self._uncovered and _shapes(inputs) in self._uncovered):
            given = [x if x.flags.c_contiguous else x.copy() for x in inputs] if self._copies_strided else inputs
            try:
                return Machine.run(self, given, into, log)
            except NotStoredError as missing:
                self._source.plan_again(f"it lacks {missing}")
            if len(self._uncovered) >= _MOST_UNCOVERED:
                self._uncovered.clear()
            self._uncovered.add(_shapes(inputs))
            if log is not None:
                log.steps.clear()
                log.plans.clear()
        return self._source.translation().runner.run(inputs, into, log)


def _shapes(inputs: Sequence[np.ndarray]) -> tuple[tuple[int, ...], ...]:
    return tuple([x.shape for x in inputs])
