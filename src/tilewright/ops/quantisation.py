"""Linear quantisation: x = (level - zero point) * scale, with a scale for a tensor, a channel or a block."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.jit import FLOAT32
from tilewright.kernels.formula import Formula, Term, result_type
from tilewright.ops.attributes import Floats, Ints
from tilewright.ops.checks import FLOATS, INTEGERS, NUMBERS, axis_of, common_type
from tilewright.ops.elementwise import Elementwise, along_axis
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import apply, copy, reshaped
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.memory import ceil_div
from tilewright.runtime.planner import Planner
from tilewright.support.forking import cached_property


def _formula(function: str, arity: int, *parameters: np.dtype | bool) -> Formula:
    """A function of x, the scale and the zero point. With an arity of 2, the zero point is 0."""
    zero = (Term("one", (1,)), Term("subtract", (2, 2))) if arity == 2 else ()
    return Formula(arity, (*zero, Term(function, (0, 1, 3 if zero else 2), parameters)))


def _quantiser(inputs: Sequence[Spec], dtype: np.dtype, *, rounds_last: bool) -> Formula:
    common_type(NUMBERS, inputs[0])
    common_type(FLOATS, inputs[1])
    if dtype.kind not in INTEGERS or dtype.itemsize > 2:
        raise UnsupportedError(f"it quantises to integers of 8 or 16 bits, and not to {dtype}.")
    return _formula("quantise", len(inputs), dtype, rounds_last)


def _dequantiser(inputs: Sequence[Spec], dtype: np.dtype) -> Formula:
    common_type(INTEGERS, inputs[0])
    common_type(FLOATS, inputs[1])
    formula = _formula("dequantise", len(inputs))
    return formula if dtype == FLOAT32 else formula.then(Formula.of("cast", 1, dtype))


def _check_blocks(shape: Shape, x: Shape, blocks: Shape) -> None:
    if len(blocks) != len(x) or min(blocks, default=1) < 1 or shape != tuple(map(ceil_div, x, blocks)):
        raise InvalidArgumentError(
            f"a parameter of shape {shape} does not give one number to each block {blocks} of the input {x}."
        )


def _repeated(planner: Planner, parameter: Array, x: Shape, blocks: Shape) -> Array:
    """A parameter with one number for each block, as one with a number for each element."""
    for axis, block in enumerate(blocks):
        if block > 1 and parameter.shape[axis] > 1:
            before, after = parameter.shape[: axis + 1], parameter.shape[axis + 1 :]
            out = planner.empty((*before, block, *after), parameter.dtype)
            copy(planner, parameter.view((*before, 1, *after)), out)
            parameter = out.view((*before[:-1], before[-1] * block, *after)).sliced(axis, 0, x[axis])
    return parameter


class RepeatBlocks(Operator, kind="RepeatBlocks"):
    """Gives each element of `x` the parameter of its block."""

    axis: int
    block_size: int

    def blocks(self, rank: int) -> Shape:
        return tuple(self.block_size if axis == axis_of(self.axis, rank) else 1 for axis in range(rank))

    def infer(self, parameter: Spec, x: Spec) -> Spec:
        _check_blocks(parameter.shape, x.shape, self.blocks(x.rank))
        return Spec(parameter.dtype, x.shape)

    def evaluate(self, parameter: np.ndarray, x: np.ndarray) -> np.ndarray:
        return parameter.take(np.arange(x.shape[self.axis]) // self.block_size, self.axis)

    def lower(self, site: Site, parameter: Array, x: Array) -> Array:
        return _repeated(site.planner, parameter, x.shape, self.blocks(x.rank)).broadcast(x.shape)


class Linear(Elementwise):
    """ONNX's quantisers, whose parameters' shapes say what they apply to: all, a position on `axis`, or an element."""

    axis: int = 1

    def infer(self, x: Spec, scale: Spec, zero: Spec | None = None) -> Spec:
        return self.result(x, scale) if zero is None else self.result(x, scale, zero)

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x = inputs[0]
        return [
            y.shape if y.shape == x.shape else () if math.prod(y.shape) == 1 else along_axis(y, x, self.axis)
            for y in inputs
        ]


class QuantizeLinear(Linear, kind="QuantizeLinear"):
    output_type: np.dtype | None = None
    """By default it is that of the zero point, or else uint8."""

    def formula(self, *inputs: Spec) -> Formula:
        dtype = inputs[2].dtype if len(inputs) > 2 else self.output_type or np.dtype(np.uint8)
        if self.output_type is not None and dtype != self.output_type:
            raise InvalidArgumentError(f"the output's type is {self.output_type}, but the zero point's is {dtype}.")
        return _quantiser(inputs, dtype, rounds_last=False)


class DequantizeLinear(Linear, kind="DequantizeLinear"):
    output_type: np.dtype = FLOAT32

    def formula(self, *inputs: Spec) -> Formula:
        common_type(INTEGERS, *inputs[::2])
        return _dequantiser(inputs, self.output_type)


class Typed(Operator):
    """oneDNN's quantisers, whose `qtype` says what their parameters apply to."""

    qtype: Literal["per_tensor", "per_channel"] = "per_tensor"
    axis: int = 1
    output_type: np.dtype = internal(FLOAT32)

    quantises: ClassVar[bool]

    def formula(self, *inputs: Spec) -> Formula:
        if self.quantises:
            return _quantiser(inputs, self.output_type, rounds_last=True)
        return _dequantiser(inputs, self.output_type)

    def aligned(self, parameter: Spec, x: Spec) -> Shape:
        if self.qtype == "per_channel":
            return along_axis(parameter, x, self.axis)
        if math.prod(parameter.shape) != 1:
            raise InvalidArgumentError(f"qtype is per_tensor, but a parameter has shape {parameter.shape}.")
        return ()

    def spread(self, planner: Planner, parameter: Array, x: Array) -> Array:
        """The parameter in a form that broadcasts to `x`."""
        return reshaped(planner, parameter, self.aligned(_spec(parameter), _spec(x)))

    def result(self, x: Spec, *parameters: Spec) -> Spec:
        for parameter in parameters:
            self.aligned(parameter, x)
        return Spec(result_type(self.formula(x, *parameters), tuple(y.dtype for y in (x, *parameters))), x.shape)

    def convert(self, site: Site, x: Array, *parameters: Array) -> Array:
        inputs = [x, *(self.spread(site.planner, parameter, x) for parameter in parameters)]
        out = site.output(x.order, gaps=True)
        apply(site.planner, self.formula(*map(_spec, inputs)), inputs, out)
        return out

    def spread_values(self, parameter: np.ndarray, x: np.ndarray) -> np.ndarray:
        return parameter.reshape(self.aligned(Spec.of(parameter), Spec.of(x)))

    def evaluate(self, x: np.ndarray, *parameters: np.ndarray | None) -> np.ndarray:
        """With this, quantised weights become constants, and so are packed once."""
        inputs = [x, *(self.spread_values(parameter, x) for parameter in parameters if parameter is not None)]
        return self.formula(*map(Spec.of, inputs)).compute(*inputs)


class Static(Typed):
    scales: Floats
    zps: Ints = ()

    @cached_property
    def parameters(self) -> list[Array]:
        if any(abs(zero) >> 31 for zero in self.zps):
            raise InvalidArgumentError(f"zps is {self.zps}, but each must fit in 32 bits.")
        zeros = [Array.of(np.array(self.zps, np.int32))] if self.zps else []
        return [Array.of(np.array(self.scales, np.float32)), *zeros]

    def infer(self, x: Spec) -> Spec:
        return self.result(x, *map(_spec, self.parameters))

    def lower(self, site: Site, x: Array) -> Array:
        return self.convert(site, x, *self.parameters)

    def evaluate(self, x: np.ndarray, *_: np.ndarray | None) -> np.ndarray:
        return super().evaluate(x, *(parameter.numpy() for parameter in self.parameters))


class Dynamic(Typed):
    def infer(self, x: Spec, scales: Spec, zeros: Spec | None = None) -> Spec:
        return self.result(x, scales) if zeros is None else self.result(x, scales, zeros)

    def lower(self, site: Site, x: Array, scales: Array, zeros: Array | None = None) -> Array:
        return self.convert(site, x, scales) if zeros is None else self.convert(site, x, scales, zeros)


class Quantize(Static, kind="Quantize", public=True):
    quantises = True


class Dequantize(Static, kind="Dequantize", public=True):
    quantises = False


class DynamicQuantize(Dynamic, kind="DynamicQuantize", public=True):
    quantises = True


class DynamicDequantize(Dynamic, kind="DynamicDequantize", public=True):
    qtype: Literal["per_tensor", "per_channel", "per_group"] = "per_tensor"  # type: ignore[assignment]
    group_shape: Ints = ()

    quantises = False

    def aligned(self, parameter: Spec, x: Spec) -> Shape:
        if self.qtype != "per_group":
            return super().aligned(parameter, x)
        if parameter.shape != (1,):
            _check_blocks(parameter.shape, x.shape, self.group_shape)
        return parameter.shape

    def spread(self, planner: Planner, parameter: Array, x: Array) -> Array:
        if self.qtype == "per_group" and parameter.size > 1:
            return _repeated(planner, parameter, x.shape, self.group_shape)
        return super().spread(planner, parameter, x)

    def spread_values(self, parameter: np.ndarray, x: np.ndarray) -> np.ndarray:
        if self.qtype == "per_group" and parameter.shape != (1,):
            return parameter[np.ix_(*(np.arange(size) // block for size, block in zip(x.shape, self.group_shape)))]
        return super().spread_values(parameter, x)


def _spec(x: Array) -> Spec:
    return Spec(x.dtype, x.shape)
