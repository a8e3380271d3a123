"""Runs a schedule: it hands the inputs to the native walker, and answers the walker's requests."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import numpy as np

from tilewright.runtime.array import addressable
from tilewright.runtime.interruption import check_interruption
from tilewright.runtime.linking import LinkedSchedule
from tilewright.runtime.memory import address_of
from tilewright.runtime.requests import Requests, RunLog
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.step import Step
from tilewright.runtime.template_table import Lower, TemplateTable
from tilewright.runtime.walker.words import NEVER_TRACED, Mode, Opcode, Phase, RegisterWord, Request, StateWord
from tilewright.runtime.workspace import LEAST_REGISTERS, Workspace, Workspaces
from tilewright.sizes.classes import Into

RunHostStep = Callable[[int, list[np.ndarray]], Sequence[np.ndarray]]
"""From the number of a host step and its inputs to its outputs."""

# Plain ints, which a tiny model's call reads faster than members of enums.
_REQUEST = int(StateWord.REQUEST)
_PC = int(StateWord.PC)
_RESULTS = int(Request.RESULTS)
_START = int(Phase.START)
_start_run = struct.Struct(f"{_REQUEST}q").pack_into


def _has_no_host_steps(number: int, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
    raise AssertionError("the schedule has no host step")


class Machine:
    """A schedule with its templates, which many threads may run at once.

    Machines that are given one `workspaces` share their arenas.
    """

    def __init__(
        self,
        schedule: Schedule,
        lower: Lower,
        run_host_step: RunHostStep = _has_no_host_steps,
        *,
        workspaces: Workspaces | None = None,
        mode: int = 0,
    ) -> None:
        """With the `mode` of direct sums, no unit is repeated."""
        self._mode = mode
        self.schedule = schedule
        self.templates = TemplateTable(len(schedule.units), lower)
        self.run_host_step = run_host_step
        self.workspaces = workspaces or Workspaces()
        self._linked = LinkedSchedule(schedule, self.templates.address)
        self._register_count = schedule.registers
        self._results = list(schedule.results)
        results = set(schedule.results)
        self._results_of = {
            pc: [register for register in schedule.units[unit].outputs if register in results]
            for pc, (opcode, unit) in enumerate(schedule.instructions[:, :2].tolist())
            if opcode == Opcode.RUN
        }
        self._modes: dict[tuple[int, ...], int] = {}
        self._unused_modes = count(Mode.GIVEN_OUTPUTS.value, 2 * Mode.GIVEN_OUTPUTS)

    def run(
        self, inputs: Sequence[np.ndarray], into: Into | None = None, log: RunLog | None = None
    ) -> list[np.ndarray]:
        """The results, as new arrays. Only a schedule of one unit can write them `into` the caller's."""
        workspace = self.workspaces.take()
        try:
            return self.run_in(workspace, list(map(addressable, inputs)), into, log)
        finally:
            self.workspaces.give_back(workspace)

    def traced(
        self, inputs: Sequence[np.ndarray], seconds: dict[int, float] | None = None, into: Into | None = None
    ) -> tuple[list[np.ndarray], list[Step]]:
        """The results, and the steps that gave them. With `seconds`, as in `RunLog`, the steps have all figures."""
        log = RunLog() if seconds is None else RunLog(True, seconds)
        return self.run(inputs, into, log), log.steps

    def release(self) -> None:
        """Free the memory that runs work in."""
        self.workspaces.release()

    def run_in(
        self, workspace: Workspace, inputs: Sequence[np.ndarray], into: Into | None = None, log: RunLog | None = None
    ) -> list[np.ndarray]:
        """As `run`, on inputs that kernels can read where they lie."""
        check_interruption()
        if workspace.register_count < self._register_count:
            workspace.fit(self._register_count)
        if workspace.team is not None:
            workspace.join_team()
        mode = self._mode if into is None else self._mode_of(into)
        for register, x in enumerate(inputs if into is None else (*inputs, *into.arrays)):
            workspace.put(register, x)
        state = workspace.state
        if log is None:
            _start_run(state, 0, self._linked.address, _START, mode, NEVER_TRACED)
        else:
            _start_run(state, 0, self._linked.address, _START, mode | Mode.REPORTS * log.reports, 0)

        epoch = self.templates.epoch
        results: dict[int, np.ndarray] = {}
        requests = None
        while True:
            workspace.walk(state)
            request = state[_REQUEST]
            if request == _RESULTS:
                for register in self._results_of[state[_PC]]:
                    results[register] = workspace.new_result(register)
            elif request:
                requests = requests or Requests(self, workspace, inputs, into, log)
                requests.answer(Request(request))
                if request == Request.TEMPLATE:
                    epoch = self.templates.epoch
            else:
                break
        del epoch

        if into is not None:
            return into.arrays
        if len(results) == len(self._results):
            return [*results.values()] if len(results) == 1 else list(map(results.__getitem__, self._results))
        # The others are inputs, constants, the results of host steps and loops, or a result that is given twice.
        requests = requests or Requests(self, workspace, inputs, into, log)
        return [results.pop(each) if each in results else requests.copy_of(each) for each in self._results]

    def _mode_of(self, into: Into) -> int:
        """Templates differ in which outputs they write last, so each such choice gets a mode."""
        if into.last not in self._modes:
            self._modes.setdefault(into.last, next(self._unused_modes))
        return self._modes[into.last]


class Replay:
    """Runs a machine of one unit and one result again, on arrays that are laid out as those of an earlier run.

    Their registers are copied and not worked out, which halves a tiny call.
    """

    def __init__(self, machine: Machine, inputs: Sequence[np.ndarray], result: np.ndarray) -> None:
        """The `inputs` must be addressable and of one type, and each template must give a row-major `result`."""
        with machine.workspaces.borrowed() as workspace:
            assert workspace.team is None and machine.schedule.registers <= LEAST_REGISTERS
            for register, x in enumerate(inputs):
                workspace.put(register, x)
            self._words = bytes(workspace.registers)[: 8 * RegisterWord.WORDS * len(inputs)]
        self._put_words = struct.Struct(f"{len(self._words)}s").pack_into
        self._input_addresses = [
            register * RegisterWord.WORDS + RegisterWord.ADDRESS for register in range(len(inputs))
        ]
        self._result_address = machine.schedule.results[0] * RegisterWord.WORDS + RegisterWord.ADDRESS
        self._alignment = inputs[0].itemsize
        self._allocate = partial(np.empty, result.shape, result.dtype)
        self._machine = weakref.ref(machine)

    def run(self, inputs: Sequence[np.ndarray]) -> np.ndarray | None:
        """The result, or None if the run needs anything of Python or the machine is gone. Use `Machine.run` then."""
        if (machine := self._machine()) is None:
            return None
        workspace = machine.workspaces.take()
        try:
            registers = workspace.registers
            self._put_words(registers, 0, self._words)
            for word, x in zip(self._input_addresses, inputs):
                registers[word] = address = address_of(x)
                if address % self._alignment:
                    return None
            state = workspace.state
            _start_run(state, 0, machine._linked.address, _START, machine._mode, NEVER_TRACED)
            epoch = machine.templates.epoch
            workspace.walk(state)
            if state[_REQUEST] != _RESULTS:
                return None
            result = self._allocate()
            registers[self._result_address] = address_of(result)
            workspace.walk(state)
            del epoch
            return None if state[_REQUEST] else result
        finally:
            machine.workspaces.give_back(workspace)
