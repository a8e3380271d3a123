"""Runs a program whose inputs' shapes settle every other shape, on arrays of any sizes."""

from collections.abc import Collection, Sequence

import numpy as np

from tilewright.compiler.program import Program
from tilewright.compiler.shape_cache import ShapeCache
from tilewright.compiler.template_builder import Ports, TemplateBuilder
from tilewright.compiler.variables import Guards, classifier_of
from tilewright.runtime.array import Buffer
from tilewright.runtime.plan import OutputLayout, Plan, Workspaces
from tilewright.runtime.plan_cache import PlanCache
from tilewright.runtime.planner import Settings
from tilewright.sizes.classes import WIDE, Into
from tilewright.sizes.size import size_hint

__all__ = ["Executable", "Into"]


class Executable:
    """A program with its templates and plans. It may be run from many threads at once.

    The values of the `pinned` inputs set shapes. Executables that are given one `workspaces` share their arenas.
    `any_layout` and `laid_out` are as in `Ports`, and `class_ratio` as in `Classifier`.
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
        self.classifier = classifier = classifier_of(program, pinned, class_ratio)
        self.builder = TemplateBuilder(program, settings, Ports(any_layout, laid_out), classifier.has_open_sizes)
        if settings.store is None:
            self.plans = PlanCache(classifier, self.builder.build, workspaces)
        else:
            self.plans = settings.store.plan_cache(self, workspaces)

    def run(
        self, inputs: Sequence[np.ndarray], seconds: dict[int, float] | None = None, into: Into | None = None
    ) -> tuple[list[np.ndarray], Plan]:
        """The outputs, and the plan that gave them. The arguments are those of `PlanCache.run`."""
        return self.plans.run(inputs, seconds, into)

    def prepare(self, inputs: Sequence[np.ndarray]) -> list[Guards]:
        """Make the templates for these inputs, whether or not their data is finite, and run nothing."""
        plans = [self.plans.plan(inputs, optimistic=each) for each in (True, False)]
        return [Guards(self.plans.classifier, inputs, plan.sizes) for plan in plans]

    def refusal_guards(self, inputs: Sequence[np.ndarray]) -> Guards:
        """The guards that other inputs meet if they are refused for the same reason as these."""
        pinned = [self.program.inputs[number] for number in self.plans.classifier.pinned]
        return ShapeCache(self.program, (), pinned).guards(inputs)

    def preview(self, inputs: Sequence[np.ndarray]) -> list[OutputLayout]:
        """How a run would lay out its outputs. It reads only the pinned inputs, and compiles nothing."""
        layouts = []
        for port in self.builder.preview(*self.plans.classifier.classify(inputs)):
            strides = tuple(size_hint(stride) * port.dtype.itemsize for stride in port.strides)
            layouts.append(OutputLayout(tuple(map(size_hint, port.shape)), port.dtype, strides))
        return layouts

    def constant_bytes(self) -> int:
        """The bytes of the constants and of their packed forms so far."""
        constants = [*self.builder.constants.values(), *self.builder.derived.values()]
        return sum(_held_bytes(array.buffer) for array in constants)

    def release(self) -> None:
        self.plans.workspaces.release()


def _held_bytes(buffer: Buffer) -> int:
    return buffer.size + sum(_held_bytes(array.buffer) for array in list(buffer.prepared.values()))
