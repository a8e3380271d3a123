"""Finds the plan for a run's arrays: a cached plan, else one from a cached template, else from a new template."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from tilewright.jit.engine import unmap_compiler
from tilewright.runtime.array import addressable
from tilewright.runtime.memory import fresh_array
from tilewright.runtime.plan import DirectSumsNeeded, Plan, Workspaces
from tilewright.runtime.template import LinkedTemplate, Template
from tilewright.sizes.classes import Classifier, Into, SizeClass

# A plan or a template takes up to a few hundred kB. They all share their arenas and weights.
_MOST_PLANS = 64
_MOST_TEMPLATES = 128

Lower = Callable[[SizeClass, Sequence[int], bool], Template]
"""Makes a template that admits these variables. The flag asks for the figures that `explain` shows."""


class PlanCache:
    """The plans and templates of one program.

    Many threads may call it at once. A thread waits only for another that is lowering the same class of sizes.

    The `stored` templates were made earlier, and are kept for good.
    """

    def __init__(
        self,
        classifier: Classifier,
        lower: Lower,
        workspaces: Workspaces | None = None,
        stored: Iterable[tuple[SizeClass, Template]] = (),
    ) -> None:
        self.classifier = classifier
        self.workspaces = workspaces or Workspaces()
        self._lower = lower
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._templates: dict[LinkedTemplate, SizeClass] = {}
        """The class of sizes of each template, oldest first."""
        self._stored: dict[SizeClass, list[Template | LinkedTemplate]] = {}
        for size_class, template in stored:
            self._stored.setdefault(size_class, []).append(template)
        self._lowering: dict[Hashable, threading.RLock] = {}

    def run(
        self, inputs: Sequence[np.ndarray], seconds: dict[int, float] | None = None, into: Into | None = None
    ) -> tuple[list[np.ndarray], Plan]:
        """The outputs, and their plan. `seconds` is as in `Plan.run`, and also asks for `explain`'s figures."""
        inputs = [addressable(x) for x in inputs]
        try:
            return self._run(inputs, True, seconds, into)
        except DirectSumsNeeded:
            return self._run(inputs, False, seconds, into)

    def plan(
        self, inputs: Sequence[np.ndarray], into: Into | None = None, optimistic: bool = True, reports: bool = False
    ) -> Plan:
        layouts = [(x.dtype, x.shape, x.strides) for x in inputs]
        key: Hashable = (
            optimistic,
            reports,
            *layouts,
            *[inputs[number].tobytes() for number in self.classifier.pinned],
        )
        if into is not None:
            key = (key, into.last, *[out.strides for out in into.arrays])
        try:
            self._plans.move_to_end(key)
            return self._plans[key]
        except KeyError:
            pass  # Lowering goes on outside the handler, so that its errors do not show this one as their context.
        plan = self._new_plan(*self.classifier.classify(inputs, into, optimistic), reports)
        for out, layout in zip(into.arrays if into else (), plan.outputs):
            assert (out.shape, out.dtype) == (layout.shape, layout.dtype)
        self._plans[key] = plan
        if len(self._plans) > _MOST_PLANS:
            self._plans.popitem(last=False)
        return plan

    def _run(
        self, inputs: list[np.ndarray], optimistic: bool, seconds: dict[int, float] | None, into: Into | None
    ) -> tuple[list[np.ndarray], Plan]:
        plan = self.plan(inputs, into, optimistic, seconds is not None)
        outputs = [fresh_array(*layout) for layout in plan.outputs] if into is None else into.arrays
        workspace = self.workspaces.take()
        try:
            plan.run(inputs + outputs, workspace, seconds)
        finally:
            self.workspaces.give_back(workspace)
        return outputs, plan

    def _new_plan(self, size_class: SizeClass, variables: Sequence[int], reports: bool) -> Plan:
        if reports:
            return _only_plan(_linked(self._lower(size_class, variables, True)), variables)
        if (plan := self._from_template(size_class, variables)) is not None:
            return plan
        # A forked child must not wait for a thread that it has not inherited, so each process has its own locks.
        key = (os.getpid(), size_class)
        with self._lowering.setdefault(key, threading.RLock()):
            try:
                if (plan := self._from_template(size_class, variables)) is not None:
                    return plan
                linked = _linked(self._lower(size_class, variables, False))
                self._templates[linked] = size_class
                for old in list(self._templates)[:-_MOST_TEMPLATES]:
                    self._templates.pop(old, None)
                return _only_plan(linked, variables)
            finally:
                self._lowering.pop(key, None)

    def _from_template(self, size_class: SizeClass, variables: Sequence[int]) -> Plan | None:
        stored = self._stored.get(size_class, [])
        for number, each in enumerate(stored):
            if isinstance(each, Template):
                # Linking loads the kernels, so it waits until the template is needed.
                if each.sizes.evaluate(variables) is None:
                    continue
                each = stored[number] = _linked(each)
            if (plan := each.plan(variables)) is not None:
                return plan
        for linked, its_class in reversed(self._templates.copy().items()):
            if its_class == size_class and (plan := linked.plan(variables)) is not None:
                return plan
        return None


def _linked(template: Template) -> LinkedTemplate:
    linked = LinkedTemplate(template)
    unmap_compiler()
    return linked


def _only_plan(linked: LinkedTemplate, variables: Sequence[int]) -> Plan:
    plan = linked.plan(variables)
    assert plan is not None, "a template admits the sizes that it was lowered for"
    return plan
