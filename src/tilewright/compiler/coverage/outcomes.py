"""Works out what a unit hands on: shapes and strides from its template, and small values from shape inference."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.compiler.control_flow import decisions, inline
from tilewright.compiler.coverage.regions import Outcome, Slot
from tilewright.compiler.coverage.states import MOST_VALUES, Tensor, values_of
from tilewright.compiler.inference import Inference, shaping_tensors
from tilewright.compiler.program import Program
from tilewright.compiler.runner import Units
from tilewright.compiler.shape_arithmetic import holds_sizes, pinned
from tilewright.compiler.variables import Variables, with_exact_fallback
from tilewright.errors import Error
from tilewright.ops.operator import Spec
from tilewright.runtime.requests import DirectSumsNeeded
from tilewright.runtime.template import Place, Template
from tilewright.runtime.template_table import TemplateTable
from tilewright.runtime.walker.words import Mode
from tilewright.sizes.classes import SizeClass
from tilewright.sizes.program import SizeProgram, extract_program
from tilewright.sizes.size import is_open, settled


def template_outcome(
    units: Units, table: TemplateTable, unit: int, mode: int, size_class: SizeClass, variables: Sequence[int]
) -> Outcome:
    """Have the unit's template made. Its outputs have no values."""
    size_class = size_class._replace(optimistic=not mode & Mode.DIRECT_SUMS)
    try:
        template = table.provide(unit, size_class, variables, mode).template
    except DirectSumsNeeded as error:
        # Packing has met weights that cannot be rounded, so only the other mode has a template.
        return Outcome(SizeProgram(), refusal=error)
    except Error as error:
        guards = units.builder(unit).refusal_guards(size_class, variables)
        if guards is None:
            raise
        return Outcome(guards, refusal=error)
    return Outcome(template.sizes, [_placed(template, place) for place in template.outputs])


def value_outcome(
    program: Program, wanted: Collection[int], needed: Collection[int], size_class: SizeClass, variables: Sequence[int]
) -> Outcome:
    """The values of the `wanted` outputs, where they follow from the class. The `needed` ones may pin sizes for that.

    Its outputs have no shapes.
    """
    program = replace(program, outputs=tuple(x for x in program.outputs if x in wanted)).pruned()
    try:
        return with_exact_fallback(partial(_follow_values, program, needed), size_class, variables)
    except Error as error:
        return Outcome(_only(size_class, variables), refusal=error)


def _only(size_class: SizeClass, variables: Sequence[int]) -> SizeProgram:
    """Guards that admit no other values of the variables."""
    return extract_program(Variables(size_class, variables, range(len(variables))).trace, [])[0]


def _placed(template: Template, place: Place) -> Tensor:
    slots = dict(template.open_words.tolist())
    # A place's base and offset come before its shape.
    positions = range(place.position + 2, place.position + 2 + 2 * place.rank)
    words = tuple(Slot(slots[each]) if each in slots else int(template.words[each]) for each in positions)
    return Tensor(place.dtype, words[: place.rank], words[place.rank :])


def _follow_values(program: Program, needed: Collection[int], variables: Variables) -> Outcome:
    program = inline(program, decisions(program, variables.specs))
    specs = Inference(program, shaping_tensors(program, needed)).specs(dict(zip(program.inputs, variables.specs)))
    bounds = {
        node.outputs[-1]: node.operator.largest_count(*(None if x is None else specs[x] for x in node.inputs))
        for node in program.nodes
        if hasattr(node.operator, "largest_count")
    }
    outputs = [_valued(specs[tensor], bounds.get(tensor)) for tensor in program.outputs]
    open_sizes = [size for x in outputs if x is not None for size in x.columns() if is_open(size)]
    sizes, slots = extract_program(variables.trace, open_sizes)
    remaining = iter(slots)

    def column(size: Any) -> int | Slot:
        return Slot(next(remaining)) if is_open(size) else settled(size)

    return Outcome(sizes, [x and x.mapped(column) for x in outputs])


def _valued(x: Spec, bound: int | None) -> Tensor | None:
    """A tensor with the values of `x`, which may be open sizes, or else with the range of a count."""
    if x.value is None or x.value.size > MOST_VALUES:
        return None if bound is None else Tensor(x.dtype, (), (), (0,), bound)
    if holds_sizes(x) and x.dtype.kind == "i":
        return Tensor(x.dtype, (), (), tuple(x.value.flat))
    return Tensor(x.dtype, (), (), values_of(np.asarray(pinned(x).value)))
