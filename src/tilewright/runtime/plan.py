"""One template of fixed sizes that is run by itself, as when weights are packed."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from tilewright.runtime.linking import LinkedTemplate
from tilewright.runtime.machine import Machine
from tilewright.runtime.requests import RunLog
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.template import Template
from tilewright.runtime.walker.words import HeadWord, Mode
from tilewright.runtime.workspace import Workspace
from tilewright.sizes.classes import Classifier


class Plan:
    def __init__(self, template: Template, ports: int) -> None:
        self.template = template
        self.steps = template.steps
        self.arena_bytes = int(template.words[HeadWord.ARENA_BYTES])
        self.scratch_bytes = int(template.words[HeadWord.SCRATCH_BYTES])
        """The scratch of each thread."""
        schedule = Schedule.of_one_unit(Classifier((None,) * ports), ports, 0)
        # There is no other template to fall back on, so a failed check raises `DirectSumsNeeded`.
        self._machine = Machine(schedule, _never_lower, mode=Mode.DIRECT_SUMS)
        self._machine.templates.add(0, LinkedTemplate(template, None, Mode.DIRECT_SUMS))

    def run(self, ports: Sequence[np.ndarray], workspace: Workspace, log: RunLog | None = None) -> None:
        """Run on `ports`, which must be laid out as when the plan was built."""
        self._machine.run_in(workspace, ports, None, log)


def _never_lower(*_: object) -> NoReturn:
    raise AssertionError("a plan's one template admits any operands")
