"""The last stage of a program that has some of its outputs already: sequences, or the results of dynamic steps."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tilewright.compiler.executable import Executable
from tilewright.compiler.program import Program
from tilewright.errors import blame
from tilewright.runtime.plan import Step
from tilewright.runtime.planner import Settings


class Forwarding:
    """Copies the outputs that are also inputs, so that the plan needs no kernel for them and ignores their shapes."""

    def __init__(self, program: Program, settings: Settings, pinned: Collection[int]) -> None:
        self._inputs = program.inputs
        self._outputs = program.outputs
        computed = tuple(tensor for tensor in program.outputs if tensor not in program.inputs)
        read = {tensor for node in program.nodes for tensor in node.reads}
        rest = replace(program, inputs=tuple(tensor for tensor in program.inputs if tensor in read), outputs=computed)
        self.executable = Executable(rest, settings, pinned=pinned) if computed else None

    def run(
        self, inputs: Sequence[np.ndarray], steps: list[Step], seconds: dict[int, float] | None
    ) -> list[np.ndarray]:
        """The outputs. The plan's steps are added to `steps`."""
        given = dict(zip(self._inputs, inputs))
        computed: list[np.ndarray] = []
        if self.executable is not None:
            computed, plan = self.executable.run(self.inputs_of_plan(inputs), seconds)
            steps += plan.steps
        remaining = iter(computed)
        # Outputs are new arrays, and these could be the caller's own. The copy of a box shares the box's contents.
        with blame("An output"):
            return [given[x].copy() if x in given else next(remaining) for x in self._outputs]

    def inputs_of_plan(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = dict(zip(self._inputs, inputs))
        return [given[tensor] for tensor in self.executable.program.inputs] if self.executable else []

    def release(self) -> None:
        if self.executable is not None:
            self.executable.release()
