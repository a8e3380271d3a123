"""Linear quantisation: x = (level - zero point) * scale, with a scale for a tensor, a channel or a block.

Every front end writes its quantisers as `QuantizeLinear` and `DequantizeLinear`. Where their parameters are constant,
the pass `join_quantised` folds them into `MultiplyAdd` and `RoundToLevels`.
"""

import math
from typing import Literal

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.jit import FLOAT32, UINT8
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import FLOATS, INTEGERS, NUMBERS, axis_of, common_type
from tilewright.ops.elementwise import Elementwise, along_axis
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import copy
from tilewright.runtime.array import Array, Shape
from tilewright.sizes.rounding import ceil_div

INT8 = np.dtype(np.int8)


class Quantiser(Elementwise):
    """An op of x, a scale and a zero point, which is 0 if it is left out."""

    axis: int = 1
    qtype: Literal["by_shape", "per_tensor", "per_channel"] = "by_shape"
    """What each scale covers. With by_shape, the scale's shape decides: all of x, a position on `axis`, or a block."""

    def infer(self, x: Spec, scale: Spec, zero: Spec | None = None) -> Spec:
        common_type(FLOATS, scale)
        return self.result(x, scale) if zero is None else self.result(x, scale, zero)

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x, *parameters = inputs
        return [x.shape, *(self._aligned_parameter(parameter, x) for parameter in parameters)]

    def _aligned_parameter(self, parameter: Spec, x: Spec) -> Shape:
        if self.qtype == "per_channel":
            return along_axis(parameter, x, self.axis)
        if math.prod(parameter.shape) == 1:
            return ()
        if self.qtype == "per_tensor":
            raise InvalidArgumentError(f"qtype is per_tensor, but a parameter has shape {parameter.shape}.")
        if parameter.rank == x.rank and all(size in (whole, 1) for size, whole in zip(parameter.shape, x.shape)):
            return parameter.shape
        return along_axis(parameter, x, self.axis)


def _formula(function: str, arity: int, *parameters: np.dtype | bool) -> Formula:
    """A function of x, the scale and the zero point. With an arity of 2, the zero point is 0."""
    if arity == 3:
        return Formula.of(function, 3, *parameters)
    return Formula(2, (Term("zero", (1,)), Term(function, (0, 1, 2), parameters)))


class QuantizeLinear(Quantiser, kind="QuantizeLinear"):
    output_type: np.dtype | None = None
    """The type of the result. By default it is the zero point's type, or else uint8."""
    rounds_last: bool = False
    """Whether a zero point of any type is added before rounding, as in oneDNN. ONNX adds an integer after rounding."""

    def levels_type(self, zero_type: np.dtype | None) -> np.dtype:
        if self.output_type is None:
            return UINT8 if zero_type is None else zero_type
        if zero_type is not None and zero_type != self.output_type and not self.rounds_last:
            raise InvalidArgumentError(f"the output's type is {self.output_type}, but the zero point's is {zero_type}.")
        return self.output_type

    def formula(self, *inputs: Spec) -> Formula:
        common_type(NUMBERS, inputs[0])
        dtype = self.levels_type(inputs[2].dtype if len(inputs) > 2 else None)
        if dtype.kind not in INTEGERS or dtype.itemsize > 2:
            raise UnsupportedError(f"it quantises to integers of 8 or 16 bits, and not to {dtype}. Use one of those.")
        return _formula("quantise", len(inputs), dtype, self.rounds_last)


class DequantizeLinear(Quantiser, kind="DequantizeLinear"):
    output_type: np.dtype = FLOAT32
    input_type: np.dtype | None = None
    """The type of x, if the front end knows it. Otherwise the zero point must have the type of x."""

    def formula(self, *inputs: Spec) -> Formula:
        x, _, *zero = inputs
        common_type(INTEGERS, x)
        if zero and zero[0].dtype != x.dtype and self.input_type is None:
            raise InvalidArgumentError(
                f"its input is {x.dtype}, so its zero point must be too, but is {zero[0].dtype}."
            )
        formula = _formula("dequantise", len(inputs))
        return formula if self.output_type == FLOAT32 else formula.then(Formula.of("cast", 1, self.output_type))


class RepeatBlocks(Operator, kind="RepeatBlocks"):
    """Gives each element of `x` the parameter of its block. One number alone serves every block."""

    axis: int = 0
    block_size: int = 1
    block_shape: Ints | None = None
    """A block's size on every axis, in place of `axis` and `block_size`."""

    def blocks(self, rank: int) -> Shape:
        if self.block_shape is not None:
            return self.block_shape
        return tuple(self.block_size if axis == axis_of(self.axis, rank) else 1 for axis in range(rank))

    def infer(self, parameter: Spec, x: Spec) -> Spec:
        if parameter.shape == (1,):
            return Spec(parameter.dtype, x.shape)
        blocks = self.blocks(x.rank)
        fits_rank = len(blocks) == x.rank and min(blocks, default=1) >= 1
        if not fits_rank or parameter.shape != tuple(map(ceil_div, x.shape, blocks)):
            raise InvalidArgumentError(
                f"a parameter of shape {parameter.shape} does not give one number to each block {blocks} "
                f"of the input {x.shape}."
            )
        return Spec(parameter.dtype, x.shape)

    def evaluate(self, parameter: np.ndarray, x: np.ndarray) -> np.ndarray:
        for axis, block in self._repeated_axes(parameter.shape):
            parameter = parameter.take(np.arange(x.shape[axis]) // block, axis)
        return np.broadcast_to(parameter, x.shape)

    def lower(self, site: Site, parameter: Array, x: Array) -> Array:
        for axis, block in self._repeated_axes(parameter.shape):
            before = parameter.shape[:axis]
            count = parameter.shape[axis]
            after = parameter.shape[axis + 1 :]
            repeated = site.planner.empty((*before, count, block, *after), parameter.dtype)
            copy(site.planner, parameter.view((*before, count, 1, *after)), repeated)
            parameter = repeated.view((*before, count * block, *after)).sliced(axis, 0, x.shape[axis])
        return parameter.broadcast(x.shape)

    def _repeated_axes(self, parameter: Shape) -> list[tuple[int, int]]:
        """Each axis that broadcasting does not cover, with its block size."""
        if parameter == (1,):
            return []
        return [
            (axis, block) for axis, block in enumerate(self.blocks(len(parameter))) if min(block, parameter[axis]) > 1
        ]


class MultiplyAdd(Elementwise, kind="MultiplyAdd"):
    """x * factor + addend in float32, where x may be integers."""

    function = "scale_and_add"

    def infer(self, x: Spec, factor: Spec, addend: Spec) -> Spec:
        common_type(NUMBERS, x)
        return self.result(x, factor, addend)


class RoundToLevels(Elementwise, kind="RoundToLevels"):
    """The uint8 nearest to `steps`. Given limits and a zero point, it is round(clip(steps, low, high)) + zero."""

    fits_int32: bool = False
    """Whether `steps` is known to lie in the range of int32, which saves an instruction."""

    def infer(self, steps: Spec, low: Spec | None = None, high: Spec | None = None, zero: Spec | None = None) -> Spec:
        return self.result(*(x for x in (steps, low, high, zero) if x is not None))

    def formula(self, *inputs: Spec) -> Formula:
        if len(inputs) == 1:
            return Formula.of("nearest_level", 1, UINT8, self.fits_int32)
        return Formula.of("nearest_level_between", len(inputs), UINT8)


class LookUp(Elementwise, kind="LookUp"):
    """table[levels], for uint8 levels and one `TABLE`."""

    function = "look_up"

    def infer(self, levels: Spec, table: Spec) -> Spec:
        if levels.dtype != UINT8:
            raise InvalidArgumentError(f"its zero point is uint8, so its levels must be too, but are {levels.dtype}.")
        return self.result(levels, table)


class FlipSign(Elementwise, kind="FlipSign"):
    """Restates int8 levels as uint8 ones by adding 128, or the other way round."""

    output_type: np.dtype

    function = "flip_sign"

    def infer(self, x: Spec) -> Spec:
        needed = INT8 if self.output_type == UINT8 else UINT8
        if x.dtype != needed:
            raise InvalidArgumentError(f"its zero point is {needed}, so its levels must be too, but are {x.dtype}.")
        return self.result(x)
