"""Runs a program whose inputs' shapes settle every other shape, as a schedule of one unit."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Program
from tilewright.compiler.template_builder import Ports, TemplateBuilder
from tilewright.compiler.variables import classifier_of
from tilewright.runtime.array import Shape
from tilewright.runtime.machine import Machine
from tilewright.runtime.planner import Settings
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.template import Template
from tilewright.runtime.workspace import Workspaces
from tilewright.sizes.classes import WIDE, Into, SizeClass
from tilewright.sizes.size import size_hint

__all__ = ["Executable", "Into"]


class OutputLayout(NamedTuple):
    """The arguments of `fresh_array` for one output."""

    shape: Shape
    dtype: np.dtype
    strides: Shape


class Executable(Machine):
    """The machine of a program that needs no cut. It can write its results into the caller's arrays.

    The values of the `pinned` inputs set shapes. `any_layout` and `laid_out` are as in `Ports`.
    """

    def __init__(
        self,
        program: Program,
        settings: Settings,
        *,
        any_layout: bool = False,
        pinned: Collection[int] = (),
        laid_out: Collection[int] = (),
        workspaces: Workspaces | None = None,
        class_ratio: int = WIDE,
    ) -> None:
        self.program = program
        self.settings = settings
        self.classifier = classifier_of(program, pinned, class_ratio)
        self.builder = TemplateBuilder(program, settings, Ports(any_layout, laid_out), self.classifier.has_open_sizes)
        schedule = Schedule.of_one_unit(self.classifier, len(program.inputs), len(program.outputs))
        super().__init__(schedule, partial(_lower, self.builder), workspaces=workspaces)

    def preview(self, inputs: Sequence[np.ndarray]) -> list[OutputLayout]:
        """How a run would lay out its outputs. It reads only the pinned inputs, and compiles nothing."""
        layouts = []
        for port in self.builder.preview(*self.classifier.classify(inputs)):
            strides = tuple(size_hint(stride) * port.dtype.itemsize for stride in port.strides)
            layouts.append(OutputLayout(tuple(map(size_hint, port.shape)), port.dtype, strides))
        return layouts


def _lower(
    builder: TemplateBuilder, unit: int, size_class: SizeClass, values: Sequence[int], reports: bool
) -> Template:
    return builder.build(size_class, values, reports)
