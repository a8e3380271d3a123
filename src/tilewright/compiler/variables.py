"""Turns a class of sizes into the specs and strides that a lowering starts from."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilewright.compiler.program import Program
from tilewright.errors import OutOfMemoryError
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Shape
from tilewright.runtime.size_classes import WIDE, Around, Classifier, PortClass, SizeClass, Span, Strides
from tilewright.runtime.size_program import SizeProgram
from tilewright.runtime.sizes import Trace, is_open

_log = logging.getLogger("tilewright")
_Result = TypeVar("_Result")


def classifier_of(program: Program, pinned: Collection[int], ratio: int = WIDE) -> Classifier:
    """The values of the `pinned` inputs set shapes."""
    stated = tuple(program.stated_shapes.get(tensor) for tensor in program.inputs)
    return Classifier(stated, tuple(number for number, x in enumerate(program.inputs) if x in pinned), ratio)


class Guards(NamedTuple):
    """What other arrays must share with these `inputs` to be treated alike: their class, and the guards of `sizes`."""

    classifier: Classifier
    inputs: Sequence[np.ndarray]
    sizes: SizeProgram


class Variables:
    """One variable of a new trace for each `Span` of the class. Those whose numbers are in `exact` start out pinned."""

    def __init__(self, size_class: SizeClass, values: Sequence[int], exact: Collection[int] = ()) -> None:
        self.trace, self.size_class, self._values, self._exact = Trace(), size_class, values, exact
        self.specs: list[Spec] = []
        self.input_strides: list[Strides] = []
        for port in size_class.inputs:
            shape = self._sizes(port.shape)
            self.input_strides.append(port.strides and self._sizes(port.strides))
            self.specs.append(self._spec(port, shape))
        self.output_strides: list[Strides] | None = None
        if size_class.output_strides is not None:
            self.output_strides = [own and self._sizes(own) for own in size_class.output_strides]

    def restarted(self) -> "Variables | None":
        """New variables in which those that have been pinned start out so, or None if there are no more of these."""
        pinned = {number for number, variable in enumerate(self.trace.variables) if not is_open(variable)}
        if len(pinned) == len(self._exact):
            return None
        restarted = Variables(self.size_class, self._values, pinned)
        restarted.trace.pins += self.trace.pins
        return restarted

    def _spec(self, port: PortClass, shape: Shape) -> Spec:
        if port.values is None:
            return Spec(port.dtype, shape)
        if isinstance(port.values, bytes):
            return Spec.of(np.frombuffer(port.values, port.dtype).reshape(shape).copy())
        return Spec.of_sizes(self._sizes(port.values), shape, port.dtype)

    def _sizes(self, spans: Sequence[Any]) -> Shape:
        return tuple([self._variable(span) if isinstance(span, Span) else span for span in spans])

    def _variable(self, span: Span) -> int:
        number = len(self.trace.variables)
        size = self.trace.variable(self._values[number], span.typical, span.low, span.high)
        return self.trace.fix(size) if number in self._exact else size


def resolved_strides(strides: Strides, shape: Shape) -> Shape | None:
    """One of the strides of `Variables` in numbers, for an array of this shape."""
    if strides is None:
        return None

    def resolved(stride: Any) -> int:
        return shape[stride.axis] * resolved(strides[stride.axis]) if isinstance(stride, Around) else stride

    return tuple(map(resolved, strides))


def with_exact_fallback(work: Callable[[Variables], _Result], size_class: SizeClass, values: Sequence[int]) -> _Result:
    """Do `work` with open sizes, and if that fails with exact ones. These tell whether the input is at fault."""
    try:
        return work(Variables(size_class, values))
    except Exception as error:
        if not values or isinstance(error, OutOfMemoryError):
            raise
        _log.debug("The class %s falls back to exact sizes, after this error.", size_class, exc_info=True)
    return work(Variables(size_class, values, range(len(values))))
