"""Runs any program: as one plan if its inputs' shapes settle every other shape, and else as several in turn."""

from __future__ import annotations

import time
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.compiler.control_flow import inline, is_met
from tilewright.compiler.dynamic_step import DynamicStep
from tilewright.compiler.executable import Executable
from tilewright.compiler.forwarding import Forwarding
from tilewright.compiler.inference import shaping_tensors
from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Program
from tilewright.compiler.shape_cache import ShapeCache
from tilewright.compiler.staging import Staging, cut_into_series, find_staging, with_fixed_shapes, worth_pinning
from tilewright.compiler.variables import Guards
from tilewright.errors import Error, OutOfMemoryError
from tilewright.runtime.plan import Step
from tilewright.runtime.planner import Settings

_MOST_VARIANTS = 16
_MOST_DECISIONS = 256

Seconds = dict[int, float] | None


class Prepared(NamedTuple):
    """What `Runner.prepare` found for one set of inputs."""

    guards: list[Guards]
    """Other inputs that meet all these guards use the same templates, or get the same refusal."""
    is_complete: bool
    """Whether every stage was prepared. A stage whose shapes depend on the data cannot be."""
    refusal: Error | None = None


class Runner:
    """Runs a program stage by stage. It may be called from many threads at once."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.settings = settings
        self._first = _stage(program, settings)

    @property
    def only_stage(self) -> Executable | None:
        """The whole program, if it runs as one plan."""
        return self._first if isinstance(self._first, Executable) else None

    def run(self, inputs: Sequence[np.ndarray], seconds: Seconds = None) -> tuple[list[np.ndarray], Sequence[Step]]:
        """The outputs, and the steps that gave them. `seconds` is as for `Plan.run`."""
        stage = self._first
        steps = list[Step]()
        while isinstance(stage, _Branching | _Cut | _Series):
            stage, inputs = stage.advance(inputs, steps, seconds)
        if isinstance(stage, Forwarding):
            return stage.run(inputs, steps, seconds), steps
        outputs, plan = stage.run(inputs, seconds)
        return outputs, [*steps, *plan.steps] if steps else plan.steps

    def prepare(self, inputs: Sequence[np.ndarray]) -> Prepared:
        """Make the templates that the inputs' shapes settle, and run nothing."""
        stage = self._first
        guards = list[Guards]()
        executable: Executable | None = None
        try:
            while isinstance(stage, _Branching):
                guards.append(stage.conditions.guards(inputs))
                stage = stage.variant(inputs)
            if isinstance(stage, Forwarding):
                executable = stage.executable
                inputs = stage.inputs_of_plan(inputs)
            elif not isinstance(stage, _Series):
                executable = stage.first if isinstance(stage, _Cut) else stage
            guards += executable.prepare(inputs) if executable else []
        except OutOfMemoryError:
            raise
        except Error as error:
            return Prepared(guards + ([executable.refusal_guards(inputs)] if executable else []), True, error)
        return Prepared(guards, isinstance(stage, Executable | Forwarding))

    def release(self) -> None:
        pending: list[Stage | DynamicStep | Runner] = [self._first]
        while pending:
            stage = pending.pop()
            if isinstance(stage, _Branching | _Cut | _Series):
                pending += stage.parts()
            else:
                stage.release()


def _stage(program: Program, settings: Settings, pinned: Collection[int] = ()) -> Stage:
    staging = find_staging(program, pinned)
    if staging.decidable:
        return _Branching(program, settings, staging)
    if staging.later:
        series = cut_into_series(program, staging)
        if len(series) > 1:
            return _Series(program, series, settings)
        return _Cut(program, settings, staging)
    if not set(program.inputs).isdisjoint(program.outputs):
        return Forwarding(program, settings, staging.pinned)
    return Executable(program, settings, pinned=staging.pinned)


class _Branching:
    """Decides the Ifs that the inputs settle, and goes on with a program that has only the chosen branches."""

    def __init__(self, program: Program, settings: Settings, staging: Staging) -> None:
        self._program = program
        self._settings = settings
        self._staging = staging
        self._pinned = [number for number, tensor in enumerate(program.inputs) if tensor in staging.pinned]
        conditions = tuple(program.nodes[position].reads[0] for position in staging.decidable)
        deciding = replace(program, outputs=conditions).pruned()
        self.conditions = ShapeCache(deciding, conditions, staging.pinned, shaping_tensors(program))
        self._variants: dict[tuple[bool, ...], Stage] = {}
        self._decided: dict[Hashable, Stage] = {}

    def parts(self) -> list[Stage]:
        return [*self._variants.values(), *self._decided.values()]

    def advance(self, inputs: Sequence[np.ndarray], *_: object) -> tuple[Stage, Sequence[np.ndarray]]:
        key = (*[x.shape for x in inputs], *[inputs[number].tobytes() for number in self._pinned])
        stage = self._decided.get(key)
        if stage is None:
            stage = self.variant(inputs)
            # Inner Ifs that the same key settles are skipped in later calls too.
            while isinstance(stage, _Branching) and stage._pinned == self._pinned:
                stage = stage.variant(inputs)
            _remember(self._decided, key, stage, _MOST_DECISIONS)
        return stage, inputs

    def variant(self, inputs: Sequence[np.ndarray]) -> Stage:
        positions = self._staging.decidable
        conditions = self.conditions.specs(inputs)
        choices = tuple(is_met(self._program.nodes[at], spec) for at, spec in zip(positions, conditions))
        stage = self._variants.get(choices)
        if stage is None:
            program = optimise(inline(self._program, dict(zip(positions, choices))), self._settings.exact)
            stage = _stage(program, self._settings, self._staging.pinned)
            if len(self._variants) >= _MOST_VARIANTS:
                self._decided.clear()
            _remember(self._variants, choices, stage, _MOST_VARIANTS)
        return stage


class _Cut:
    """Runs the nodes that can be planned, then those whose shapes depend on the data. The rest is the next stage."""

    def __init__(self, program: Program, settings: Settings, staging: Staging) -> None:
        now = [node for position, node in enumerate(program.nodes) if position not in staging.later]
        ready = {*program.inputs, *program.constants, *(tensor for node in now for tensor in node.outputs)}
        later = [program.nodes[position] for position in sorted(staging.later)]
        dynamic = [node for node in later if node.operator.is_dynamic and ready.issuperset(node.reads)]
        self._dynamic = [
            DynamicStep(node, program.constants, lambda body: Runner(optimise(body, settings.exact), settings))
            for node in dynamic
        ]
        evaluated = set(map(id, dynamic))
        rest = tuple(node for node in later if id(node) not in evaluated)

        wanted = {*program.outputs, *(tensor for node in later for tensor in node.reads)}
        handed = tuple(tensor for node in now for tensor in node.outputs if tensor in wanted)
        first = replace(program, nodes=tuple(now), outputs=handed).pruned()
        self.first = Executable(first, settings, any_layout=True, pinned=staging.pinned) if handed else None
        self._inputs = program.inputs
        self._handed = handed

        made = (*program.inputs, *handed, *(tensor for node in dynamic for tensor in node.outputs))
        still_read = {*program.outputs, *(tensor for node in rest for tensor in node.reads)}
        described = with_fixed_shapes(program, staging)
        self._rest = replace(described, nodes=rest, inputs=tuple(x for x in made if x in still_read)).pruned()
        self._settings = settings
        self._pinned = worth_pinning(self._rest, staging.known)
        self._next: Stage | None = None

    def parts(self) -> list[Stage | DynamicStep]:
        return [stage for stage in (self.first, *self._dynamic, self._next) if stage is not None]

    def advance(
        self, inputs: Sequence[np.ndarray], steps: list[Step], seconds: Seconds
    ) -> tuple[Stage, Sequence[np.ndarray]]:
        values = dict(zip(self._inputs, inputs))
        if self.first is not None:
            outputs, plan = self.first.run(inputs, seconds)
            values.update(zip(self._handed, outputs))
            steps += plan.steps
        for dynamic in self._dynamic:
            started = time.perf_counter()
            values.update(zip(dynamic.node.outputs, dynamic.run(values)))
            steps.append(dynamic.step)
            if seconds is not None:
                seconds[id(dynamic.step)] = time.perf_counter() - started
        # Made on first need, so that a long series of cuts is a loop and not a recursion.
        self._next = self._next or _stage(self._rest, self._settings, self._pinned)
        return self._next, [values[tensor] for tensor in self._rest.inputs]


class _Series:
    """Runs a program with many cuts in pieces. Each cut analyses all the nodes after it, which would be quadratic."""

    def __init__(self, program: Program, pieces: Sequence[Program], settings: Settings) -> None:
        self._inputs = program.inputs
        self._pieces = pieces
        self._runners = [Runner(piece, settings) for piece in pieces[:-1]]
        self._last = _stage(pieces[-1], settings)
        self._last_readers = {tensor: number for number, piece in enumerate(pieces) for tensor in piece.inputs}

    def parts(self) -> list[Stage | Runner]:
        return [*self._runners, self._last]

    def advance(
        self, inputs: Sequence[np.ndarray], steps: list[Step], seconds: Seconds
    ) -> tuple[Stage, Sequence[np.ndarray]]:
        values = dict(zip(self._inputs, inputs))
        for number, (piece, runner) in enumerate(zip(self._pieces, self._runners)):
            given = [values.pop(x) if self._last_readers[x] == number else values[x] for x in piece.inputs]
            outputs, own_steps = runner.run(given, seconds)
            values.update(zip(piece.outputs, outputs))
            steps += own_steps
        return self._last, [values[tensor] for tensor in self._pieces[-1].inputs]


Stage = Executable | Forwarding | _Branching | _Cut | _Series


def _remember(cache: dict, key: Hashable, stage: Stage, capacity: int) -> None:
    if len(cache) >= capacity:
        cache.clear()
    cache[key] = stage
