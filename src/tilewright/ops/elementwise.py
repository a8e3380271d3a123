"""What the ops that compute each element alone share: chains of them fuse into one kernel, or into an epilogue."""

import math
from dataclasses import MISSING
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.elementwise.formula import Formula, result_type
from tilewright.ops.checks import FLOATS, DataFormat, axis_of, broadcast, common_type
from tilewright.ops.operator import KINDS, Operator, Spec
from tilewright.runtime.array import Shape

REQUIRED: Any = MISSING
"""Marks an attribute that has no default."""


class Elementwise(Operator):
    """Applies `function` of `kernels.elementwise.functions`, whose parameters are the operator's fields."""

    function: ClassVar[str]
    kinds: ClassVar[str] = FLOATS

    def formula(self, *inputs: Spec) -> Formula:
        return Formula.of(self.function, len(inputs), *vars(self).values())

    def aligned(self, *inputs: Spec) -> list[Shape]:
        """The shape that each input is seen in, before it is broadcast."""
        return [x.shape for x in inputs]

    def result(self, *inputs: Spec) -> Spec:
        dtype = result_type(self.formula(*inputs), tuple(x.dtype for x in inputs))
        return Spec(dtype, broadcast(*self.aligned(*inputs)))

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        specs = [Spec.of(x) for x in inputs]
        return self.formula(*specs).compute(*(x.reshape(shape) for x, shape in zip(inputs, self.aligned(*specs))))


class Unary(Elementwise):
    def infer(self, x: Spec) -> Spec:
        common_type(self.kinds, x)
        return self.result(x)


class Broadcasting(Elementwise):
    auto_broadcast: Literal["numpy", "none"] = "numpy"

    def formula(self, *inputs: Spec) -> Formula:
        return Formula.of(self.function, len(inputs))

    def result(self, *inputs: Spec) -> Spec:
        if self.auto_broadcast == "none" and any(x.shape != inputs[0].shape for x in inputs):
            shapes = " and ".join(str(x.shape) for x in inputs)
            raise InvalidArgumentError(f"auto_broadcast is none, but the shapes {shapes} differ.")
        return super().result(*inputs)


class Binary(Broadcasting):
    def infer(self, left: Spec, right: Spec) -> Spec:
        common_type(self.kinds, left, right)
        return self.result(left, right)


def declare(
    base: type[Elementwise], kind: str, function: str, kinds: str = FLOATS, *, public: bool = False, **parameters: float
) -> None:
    """Add an op that is one function. `parameters` are its attributes, with their defaults."""
    body: dict[str, Any] = {"function": function, "kinds": kinds}
    body |= {name: default for name, default in parameters.items() if default is not REQUIRED}
    if parameters:
        body["__annotations__"] = dict.fromkeys(parameters, float)
    # No module holds the class under its name, so pickle has to find it by its kind.
    body["__reduce__"] = lambda operator: (_operator_of_kind, (kind, vars(operator)))
    type(kind, (base,), body, kind=kind, public=public)


def _operator_of_kind(kind: str, attributes: dict[str, Any]) -> Operator:
    return KINDS[kind](**attributes)


class ScaleShift(Elementwise, kind="ScaleShift"):
    """x * scale + shift, with a scale and a shift for each position along `axis`."""

    axis: int

    def formula(self, *inputs: Spec) -> Formula:
        return Formula.of("multiply_add", 3)

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x, *vectors = inputs
        return [x.shape, *(along_axis(vector, x, self.axis) for vector in vectors)]

    def infer(self, x: Spec, scale: Spec, shift: Spec) -> Spec:
        common_type(FLOATS, x, scale, shift)
        return self.result(x, scale, shift)


def channel_axis(data_format: DataFormat) -> int:
    return 1 if data_format == "NCX" else -1


def check_broadcasts_to(x: Shape, name: str, shape: Shape) -> None:
    if broadcast(x, shape) != x:
        raise InvalidArgumentError(f"{name} has shape {shape}, which does not broadcast to the input's {x}.")


def along_axis(vector: Spec, x: Spec, axis: int) -> Shape:
    """The shape in which `vector` gives one number to each position along an axis of `x`."""
    if x.rank == 1 and axis == 1 and vector.shape == (1,):
        return (1,)  # ONNX's batch norm takes a vector for a batch of one channel.
    axis = axis_of(axis, x.rank)
    if math.prod(vector.shape) != x.shape[axis]:
        raise InvalidArgumentError(
            f"a parameter has shape {vector.shape}, but axis {axis} of the input {x.shape} has size {x.shape[axis]}."
        )
    return (x.shape[axis], *(1,) * (x.rank - 1 - axis))
