"""Lowers a program for one class of sizes: infers its shapes as expressions, fuses, and collects the calls."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from copy import copy as copy_object
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.compiler.control_flow import decisions, inline
from tilewright.compiler.dry_run import DryRun
from tilewright.compiler.fusion import Fusion
from tilewright.compiler.inference import Inference
from tilewright.compiler.layout_sensitivity import layout_sensitive
from tilewright.compiler.lowering import Lowering
from tilewright.compiler.passes import optimise
from tilewright.compiler.placement import Placement
from tilewright.compiler.program import Program
from tilewright.compiler.shaped_passes import Derived, specialise
from tilewright.compiler.variables import Variables, resolved_strides, with_exact_fallback
from tilewright.errors import Error
from tilewright.jit import engine
from tilewright.ops.operator import Spec
from tilewright.routines.elementwise import copy, reordered
from tilewright.runtime.array import Array, Buffer, Shape, dense_strides
from tilewright.runtime.compiling import compiling_in_parallel
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.template import Template
from tilewright.sizes.classes import SizeClass
from tilewright.sizes.program import SizeProgram, extract_program
from tilewright.support import progress

_log = logging.getLogger("tilewright")


class Ports(NamedTuple):
    """How a program's inputs and outputs may be laid out."""

    any_layout: bool = False
    """Whether outputs stay as the kernels write them."""
    laid_out: Collection[int] = ()
    """The inputs that have the same layout in every call, so that they are always read where they lie."""


SharedConstants = dict[int, Array]
"""The array of each constant, by the `id` of its value. Builders that share one pack each weight only once."""


class _Variant:
    """A unit's program with one choice of branches for the Ifs that its shapes decide."""

    def __init__(self, program: Program, ports: Ports, shared: SharedConstants) -> None:
        self.program = program
        self.inference = Inference(program)
        self.layout_sensitive = layout_sensitive(program).difference(ports.laid_out)
        self.constants = {x: shared.setdefault(id(value), Array.of(value)) for x, value in program.constants.items()}
        self.derived: Derived = {}


class TemplateBuilder:
    """Makes a program's templates, which share their packed weights. `varies` says whether it meets many sizes."""

    def __init__(
        self, program: Program, settings: Settings, ports: Ports, varies: bool, shared: SharedConstants | None = None
    ) -> None:
        self._program = program
        self._settings = settings
        self.ports = ports
        self._varies = varies
        self._shared = {} if shared is None else shared
        self._variants: dict[tuple[bool, ...], _Variant] = {}

    def build(self, size_class: SizeClass, values: Sequence[int], reports: bool = False) -> Template:
        """A template whose guards admit these values of the class's variables."""
        started = time.perf_counter()
        lower = partial(self._lower, Planner, reports)
        # Timings of algorithms must not overlap.
        with engine.lock if self._settings.tune else nullcontext():
            with compiling_in_parallel(self._settings.threads), progress.activity("planning"):
                planner, variables, outputs = with_exact_fallback(lower, size_class, values)
                template = planner.template(outputs)
        pins = ", ".join(dict.fromkeys(variables.trace.pins))
        _log.debug(
            "Lowered the class %s in %.1f ms, to %d calls under %d guards: no template admitted the sizes %s.%s",
            size_class,
            1e3 * (time.perf_counter() - started),
            len(template.calls),
            len(template.sizes.guards),
            list(values),
            f" Sizes were pinned at {pins}." if pins else "",
        )
        return template

    def for_threads(self, threads: int) -> "TemplateBuilder":
        """A builder whose templates are divided for `threads` threads. It shares this one's packed weights."""
        builder = copy_object(self)
        builder._settings = replace(self._settings, threads=threads)
        return builder

    def preview(self, size_class: SizeClass, values: Sequence[int]) -> list[Array]:
        """The ports that a template would write its outputs to. This compiles and packs nothing."""
        return with_exact_fallback(partial(self._lower, DryRun, False), size_class, values)[2]

    def variables(self, size_class: SizeClass, values: Sequence[int]) -> Variables:
        """The inputs as a lowering sees them. Their open sizes can be used as long as the result is kept."""
        return with_exact_fallback(lambda variables: variables.inferred(self._infer), size_class, values)[0]

    def refusal_guards(self, size_class: SizeClass, values: Sequence[int]) -> SizeProgram | None:
        """The guards that other sizes meet if a shape rule refuses them as it does these. None if no rule does."""
        variables = Variables(size_class, values)
        try:
            self._infer(variables.specs)
        except Error:
            return extract_program(variables.trace, [])[0]
        return None

    def constant_bytes(self) -> int:
        """The size of the constants, with all that has been packed from them so far."""
        derived = [array for variant in list(self._variants.values()) for array in list(variant.derived.values())]
        return sum(_held_bytes(array.buffer) for array in (*list(self._shared.values()), *derived))

    def _infer(self, inputs: Sequence[Spec]) -> tuple[_Variant, dict[int, Spec]]:
        choices = decisions(self._program, inputs)
        if choices not in self._variants:
            program = optimise(inline(self._program, choices), self._settings.exact) if choices else self._program
            self._variants.setdefault(choices, _Variant(program, self.ports, self._shared))
        variant = self._variants[choices]
        return variant, variant.inference.specs(dict(zip(variant.program.inputs, inputs)))

    def _lower(
        self, kind: type[Planner], reports: bool, variables: Variables
    ) -> tuple[Planner, Variables, list[Array]]:
        variables, (variant, specs) = variables.inferred(self._infer)
        size_class = variables.size_class
        planner = kind(self._settings, optimistic=size_class.optimistic, trace=variables.trace, reports=reports)
        arrays = dict(variant.constants)
        for tensor, spec, strides in zip(self._program.inputs, variables.specs, variables.input_strides):
            port = _input(planner, spec, resolved_strides(strides, spec.shape), tensor in variant.layout_sensitive)
            if spec.value is None:
                arrays[tensor] = port
        return planner, variables, self._lower_program(planner, variant, specs, arrays, variables)

    def _lower_program(
        self,
        planner: Planner,
        variant: _Variant,
        specs: dict[int, Spec],
        arrays: dict[int, Array],
        variables: Variables,
    ) -> list[Array]:
        outputs = variant.program.outputs
        last = variables.size_class.written_last
        any_layout = self.ports.any_layout and variables.output_strides is None
        strides = variables.output_strides or [None] * len(outputs)
        results = zip([specs[tensor] for tensor in outputs], strides)
        ports = [planner.port(x.shape, x.dtype, resolved_strides(own, x.shape)) for x, own in results]
        edited = specialise(variant.program, specs, variant.derived, self._settings.exact)
        placement = Placement(planner, edited.program, edited.specs)
        for number, (tensor, port) in enumerate(zip(outputs, ports)):
            if number not in last:
                placement.add_output(tensor, port, any_layout=any_layout)

        lowering = Lowering(planner, placement, edited.specs, arrays | edited.constants, self._varies)
        lowering.lower(Fusion(edited.program))

        for number in sorted(range(len(ports)), key=lambda number: number in last):
            tensor = outputs[number]
            port = ports[number]
            array = lowering.array(tensor)
            if any_layout:
                port = ports[number] = port.restrided(port.shape, placement.home(tensor, array.order).strides)
            step = planner.begin("Reorder")
            step.algorithm = "reorder"
            step.reason = "for an output"
            if planner.report:
                step.shape = port.shape
                step.reads = (tensor,)
                step.writes = (tensor,)
            copy(planner, array, port)
        return ports


def _input(planner: Planner, spec: Spec, strides: Shape | None, is_layout_sensitive: bool) -> Array:
    """The array of an input: its port, or a row-major copy if its strides could change the bits of a result."""
    port = planner.port(spec.shape, spec.dtype, strides)
    if port.is_dense():
        return port.restrided(spec.shape, dense_strides(spec.shape))
    planner.begin("an input")
    return reordered(planner, port) if is_layout_sensitive else port


def _held_bytes(buffer: Buffer) -> int:
    return buffer.size + sum(_held_bytes(array.buffer) for array in list(buffer.prepared.values()))
