"""Runs any program: it makes the schedule, and lowers each unit when the walker asks for a template."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Program
from tilewright.compiler.scheduling import Scheduled, make_schedule
from tilewright.compiler.template_builder import Ports, SharedConstants, TemplateBuilder
from tilewright.runtime.machine import Machine
from tilewright.runtime.planner import Settings
from tilewright.runtime.template import Template
from tilewright.sizes.classes import SizeClass
from tilewright.support import dump


class Units:
    """The compiler's side of a schedule: it lowers the units, which share their weights, and runs the host steps."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.scheduled: Scheduled = make_schedule(program, settings.exact, partial(_body_runner, settings))
        self.settings = settings
        self._constants: SharedConstants = {}
        self._builders: dict[int, TemplateBuilder] = {}
        dump.write("schedule.txt", lambda: str(self.scheduled.schedule))

    def builder(self, unit: int) -> TemplateBuilder:
        if unit not in self._builders:
            program, any_layout = self.scheduled.programs[unit]
            varies = self.scheduled.schedule.units[unit].classifier.has_open_sizes
            builder = TemplateBuilder(program, self.settings, Ports(any_layout), varies, self._constants)
            self._builders.setdefault(unit, builder)
        return self._builders[unit]

    def lower(self, unit: int, size_class: SizeClass, values: Sequence[int], reports: bool) -> Template:
        return self.builder(unit).build(size_class, values, reports)

    def run_host_step(self, number: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self.scheduled.dynamic_steps[number].run(inputs)


class Runner(Machine):
    """A program's machine, which the compiler stands behind."""

    def __init__(self, units: Units) -> None:
        self.settings = units.settings
        self.units = units
        super().__init__(units.scheduled.schedule, units.lower, units.run_host_step)

    @classmethod
    def of(cls, program: Program, settings: Settings) -> Runner:
        return cls(Units(program, settings))

    def release(self) -> None:
        super().release()
        for dynamic in self.units.scheduled.dynamic_steps:
            dynamic.release()


def _body_runner(settings: Settings, body: Program) -> Runner:
    return Runner.of(optimise(body, settings.exact), settings)
