"""Turns a class of sizes into the specs and strides that a lowering starts from."""

import logging
import os
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from tilewright.compiler.control_flow import If
from tilewright.compiler.program import Program
from tilewright.errors import OutOfMemoryError
from tilewright.ops.attention import Attention
from tilewright.ops.blocked_weights import NarrowMatMul
from tilewright.ops.convolution import Convolving
from tilewright.ops.einsum import Einsum
from tilewright.ops.integer_products import IntegerProduct
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import Spec
from tilewright.ops.recurrent import Recurrent
from tilewright.ops.sampling.blocks import DeformConv
from tilewright.runtime.array import Shape
from tilewright.sizes.classes import (
    REPRESENTATIVES,
    WIDE,
    Around,
    Classifier,
    PortClass,
    SizeClass,
    Span,
    Strides,
)
from tilewright.sizes.size import Trace, is_open

_log = logging.getLogger("tilewright")
_Result = TypeVar("_Result")
_PRODUCTS = (Attention, Convolving, DeformConv, Einsum, IntegerProduct, MatMul, NarrowMatMul, Recurrent)


def classifier_of(program: Program, pinned: Collection[int], ratio: int = WIDE) -> Classifier:
    """The classifier of a program's inputs. The values of the `pinned` inputs set shapes."""
    stated = tuple(program.stated_shapes.get(tensor) for tensor in program.inputs)
    return Classifier(stated, tuple(number for number, x in enumerate(program.inputs) if x in pinned), ratio)


def has_products(program: Program) -> bool:
    """Whether a unit, or a branch that is folded into it, has a convolution or a matrix product."""
    return any(
        isinstance(operator, _PRODUCTS) or isinstance(operator, If) and any(map(has_products, operator.branches))
        for operator in (node.operator for node in program.nodes)
    )


class Variables:
    """One variable of a new trace for each `Span` of the class.

    The variables whose numbers are in `exact` start out pinned. `attempt` picks the representative of each span.
    """

    def __init__(
        self, size_class: SizeClass, values: Sequence[int], exact: Collection[int] = (), attempt: int = 0
    ) -> None:
        self.trace = Trace()
        self.size_class = size_class
        self.exact = exact
        self._values = values
        self._attempt = attempt
        self.specs: list[Spec] = []
        self.input_strides: list[Strides] = []
        for port in size_class.inputs:
            shape = self._sizes(port.shape)
            self.input_strides.append(port.strides and self._sizes(port.strides))
            self.specs.append(self._spec(port, shape))
        self.output_strides: list[Strides] | None = None
        if size_class.output_strides is not None:
            self.output_strides = [own and self._sizes(own) for own in size_class.output_strides]

    def inferred(self, infer: Callable[[list[Spec]], _Result]) -> tuple["Variables", _Result]:
        """The variables that are best to lower with, and what `infer` makes of their specs.

        A size that the ops allow only one value for, such as the channels, has to be plain from the start. And the
        representative should be a size that the ops accept.
        """
        variables = self
        tried = []
        while True:
            result = infer(variables.specs)
            trace = variables.trace
            pinned = {number for number, variable in enumerate(trace.variables) if not is_open(variable)}
            if len(pinned) == len(variables.exact):
                tried.append((variables, result))
                if not trace.misfits or len(tried) == REPRESENTATIVES:
                    return min(tried, key=lambda each: each[0].trace.misfits)
            variables = Variables(self.size_class, self._values, pinned, len(tried))
            variables.trace.pins += trace.pins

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
        size = self.trace.variable(self._values[number], span.representative(self._attempt), span.low, span.high)
        return self.trace.fix(size) if number in self.exact else size


def resolved_strides(strides: Strides, shape: Shape) -> Shape | None:
    """The strides of an input or output of `Variables`, with each `Around` worked out for this shape."""
    if strides is None:
        return None

    def resolved(stride: Any) -> int:
        return shape[stride.axis] * resolved(strides[stride.axis]) if isinstance(stride, Around) else stride

    return tuple(map(resolved, strides))


def with_exact_fallback(work: Callable[[Variables], _Result], size_class: SizeClass, values: Sequence[int]) -> _Result:
    """Do `work` with open sizes, and if that fails, with exact sizes.

    If the exact sizes fail too, the input is at fault. Otherwise some code cannot handle a `Size`: a bug that costs
    a lowering for every new size. TILEWRIGHT_STRICT=1, which the tests set, makes that bug an error.
    """
    try:
        return work(Variables(size_class, values))
    except Exception as error:
        if not values or isinstance(error, OutOfMemoryError):
            raise
        # The text is kept and not the error, whose frames would keep the failed lowering's memory.
        failure = traceback.format_exc()
    result = work(Variables(size_class, values, range(len(values))))
    if os.environ.get("TILEWRIGHT_STRICT") == "1":
        raise AssertionError(f"The class {size_class} works with exact sizes, but not with open ones.\n{failure}")
    _log.debug("The class %s falls back to exact sizes, after this error.\n%s", size_class, failure)
    return result
