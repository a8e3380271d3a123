"""Runs a program on arrays of any shapes, keeping a plan for each recent set of shapes."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.chains import chains
from tilewright.compiler.dry_run import DryRun
from tilewright.compiler.fusion import fuse
from tilewright.compiler.inference import Inference
from tilewright.compiler.layout_sensitivity import layout_sensitive
from tilewright.compiler.lowering import Lowering
from tilewright.compiler.placement import Placement
from tilewright.compiler.program import Program
from tilewright.jit import engine
from tilewright.jit.residency import unmap_compiler
from tilewright.ops.operator import Spec
from tilewright.routines.elementwise import copy, reordered
from tilewright.runtime.array import Array, Buffer, Shape, addressable, dense_strides
from tilewright.runtime.memory import fresh_array
from tilewright.runtime.plan import NotFiniteError, Plan, Workspaces
from tilewright.runtime.planner import Planner, Settings

# A plan is a few hundred kB of tables. Arenas and weights are shared between plans.
_MOST_PLANS = 64


class OutputLayout(NamedTuple):
    """The arguments of `fresh_array` for one output."""

    shape: Shape
    dtype: np.dtype
    strides: Shape


class Into(NamedTuple):
    """The caller's memory for a run's outputs: addressable arrays of the right shapes and types, with any strides."""

    arrays: list[np.ndarray]
    last: tuple[int, ...] = ()
    """The numbers of those that lie over an input. They are written only once all else is done."""


class Executable:
    """It may be called from many threads at once. With `any_layout`, outputs stay as the kernels write them.

    The `pinned` inputs set shapes, so each of their values has a plan of its own. The `laid_out` inputs have the same
    layout in every call, so they are always read where they lie. Executables that are given one `workspaces` share
    their arenas.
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
    ) -> None:
        self._pinned = [number for number, tensor in enumerate(program.inputs) if tensor in pinned]
        self._inference = Inference(program)
        self.program, self.settings, self._any_layout = program, settings, any_layout
        self._chains, self._layout_sensitive = (
            chains(program, fuse(program)),
            layout_sensitive(program).difference(laid_out),
        )
        self._constants = {tensor: Array.of(value) for tensor, value in program.constants.items()}
        self._plans: OrderedDict[Hashable, tuple[Plan, list[OutputLayout]]] = OrderedDict()
        self._workspaces = workspaces or Workspaces()

    def run(
        self, inputs: Sequence[np.ndarray], seconds: dict[int, float] | None = None, into: Into | None = None
    ) -> tuple[list[np.ndarray], Plan]:
        """The outputs, and the plan that gave them. `seconds` is as for `Plan.run`."""
        inputs = [addressable(x) for x in inputs]
        try:
            return self._run(inputs, True, seconds, into)
        except NotFiniteError:
            return self._run(inputs, False, seconds, into)

    def preview(self, inputs: Sequence[np.ndarray]) -> list[OutputLayout]:
        """How a run would lay out its outputs. It reads only the pinned inputs, and compiles nothing."""
        return self._build(DryRun(self.settings), inputs, None)[1]

    def constant_bytes(self) -> int:
        """The size of the constants, with all that has been packed from them so far."""
        return sum(_held_bytes(array.buffer) for array in self._constants.values())

    def release(self) -> None:
        self._workspaces.release()

    def _run(
        self, inputs: list[np.ndarray], finite: bool, seconds: dict[int, float] | None, into: Into | None
    ) -> tuple[list[np.ndarray], Plan]:
        key = (finite, *[(x.dtype, x.shape, x.strides) for x in inputs], *[inputs[n].tobytes() for n in self._pinned])
        if into is not None:
            key = (key, into.last, *[out.strides for out in into.arrays])
        try:
            self._plans.move_to_end(key)
            plan, results = self._plans[key]
        except KeyError:
            # The compiler's lock is the one that a fork waits for, so a child never inherits half a plan.
            with engine.lock:
                planner = Planner(self.settings, finite=finite)
                plan, results = self._plans[key] = self._plans.get(key) or self._build(planner, inputs, into)
                if len(self._plans) > _MOST_PLANS:
                    self._plans.popitem(last=False)
                unmap_compiler()
        outputs = [fresh_array(*result) for result in results] if into is None else into.arrays
        workspace = self._workspaces.take()
        try:
            plan.run(inputs + outputs, workspace, seconds)
        finally:
            self._workspaces.give_back(workspace)
        return outputs, plan

    def _build(
        self, planner: Planner, inputs: Sequence[np.ndarray], into: Into | None
    ) -> tuple[Plan, list[OutputLayout]]:
        program, any_layout, last = self.program, self._any_layout and into is None, into.last if into else ()
        specs, arrays = dict[int, Spec](), dict(self._constants)
        for tensor, x in zip(program.inputs, inputs):
            specs[tensor] = Spec(x.dtype, x.shape)
            arrays[tensor] = self._input(planner, tensor, x)
        for number in self._pinned:
            specs[program.inputs[number]] = Spec.of(inputs[number].copy())
            del arrays[program.inputs[number]]
        specs = self._inference.specs(specs)

        placement = Placement(planner, program, specs)
        ports = [planner.port(specs[tensor].shape, specs[tensor].dtype) for tensor in program.outputs]
        for number, out in enumerate(into.arrays if into else ()):
            assert (out.shape, out.dtype) == (ports[number].shape, ports[number].dtype)
            ports[number] = ports[number].restrided(out.shape, _element_strides(out))
        for number, (tensor, port) in enumerate(zip(program.outputs, ports)):
            if number not in last:
                placement.add_output(tensor, port, any_layout=any_layout)
        lowering = Lowering(planner, placement, specs, arrays)
        for chain in self._chains:
            lowering.lower_chain(chain)

        for number in sorted(range(len(ports)), key=last.__contains__):
            tensor, port = program.outputs[number], ports[number]
            array = lowering.array(tensor)
            if any_layout:
                port = ports[number] = port.restrided(port.shape, placement.home(tensor, array.order).strides)
            planner.begin("Reorder").algorithm, planner.step.reason = "reorder", "for an output"
            planner.step.shape, planner.step.reads, planner.step.writes = port.shape, (tensor,), (tensor,)
            copy(planner, array, port)
        results = [
            OutputLayout(x.shape, x.dtype, tuple(stride * x.dtype.itemsize for stride in x.strides)) for x in ports
        ]
        return planner.finish(), results

    def _input(self, planner: Planner, tensor: int, x: np.ndarray) -> Array:
        """An input is read where it lies, unless its strides could then change the bits of a result."""
        port = planner.port(x.shape, x.dtype, _element_strides(x))
        if port.is_dense():
            return port.restrided(x.shape, dense_strides(x.shape))
        planner.begin("an input")
        return reordered(planner, port) if tensor in self._layout_sensitive else port


def _element_strides(x: np.ndarray) -> Shape:
    return tuple(stride // x.itemsize for stride in x.strides)


def _held_bytes(buffer: Buffer) -> int:
    return buffer.size + sum(_held_bytes(array.buffer) for array in list(buffer.prepared.values()))
