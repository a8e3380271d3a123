"""Convolution as an op: its formats, its checks, and the call to the selector."""

from typing import Literal

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.geometry import Problem, slide
from tilewright.convolution.selector import select
from tilewright.errors import InvalidArgumentError
from tilewright.lowering.elementwise import with_rows
from tilewright.ops.attributes import Ints
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.rules import FLOATS, AutoPad, DataFormat, common_type, image_order, inverse, permuted
from tilewright.runtime.array import Array, Shape


class Convolution(Operator, kind="Convolution"):
    strides: Ints | None = None
    pads_begin: Ints | None = None
    pads_end: Ints | None = None
    dilations: Ints | None = None
    auto_pad: AutoPad = "none"
    groups: int = 1
    data_format: DataFormat = "NXC"
    weights_format: Literal["XIO", "OIX"] = "XIO"
    algorithm: str = "auto"

    takes_tail = True

    def weights_order(self, rank: int) -> Shape:
        """The axes of the weights as taps, channel, out channel."""
        return (*range(2, rank), 1, 0) if self.weights_format == "OIX" else tuple(range(rank))

    def problem(self, x: Spec | Array, weights: Spec | Array) -> Problem:
        batch, *size, channels = permuted(x.shape, image_order(self.data_format, x.shape))
        if weights.rank != x.rank:
            raise InvalidArgumentError(f"the input {x.shape} and the weights {weights.shape} must have the same rank.")
        *taps, group_channels, out_channels = permuted(weights.shape, self.weights_order(x.rank))
        if self.groups < 1 or out_channels % self.groups:
            raise InvalidArgumentError(f"groups is {self.groups}, but must divide the {out_channels} output channels.")
        if channels != group_channels * self.groups:
            raise InvalidArgumentError(
                f"the input has {channels} channels, but weights {weights.shape} with groups={self.groups} "
                f"need {group_channels * self.groups}."
            )
        window = slide(
            tuple(size), tuple(taps), self.strides, self.dilations, self.pads_begin, self.pads_end, self.auto_pad
        )
        return Problem(x.dtype, batch, self.groups, group_channels, out_channels // self.groups, window)

    def infer(self, x: Spec, weights: Spec, bias: Spec | None = None) -> Spec:
        dtype, problem = common_type(FLOATS, x, weights, bias), self.problem(x, weights)
        out_channels = problem.groups * problem.out_channels
        if bias is not None and bias.shape != (out_channels,):
            raise InvalidArgumentError(
                f"the bias has shape {bias.shape}, but there are {out_channels} output channels."
            )
        shape = (problem.batch, *problem.window.out_size, out_channels)
        return Spec(dtype, permuted(shape, inverse(image_order(self.data_format, x.shape))))

    def lower(self, site: Site, x: Array, weights: Array, bias: Array | None = None) -> Array:
        planner, problem, order = site.planner, self.problem(x, weights), image_order(self.data_format, x.shape)
        choice = select(problem, planner.target, self.algorithm, planner.finite and not planner.settings.exact)
        planner.step.algorithm, planner.step.reason, planner.step.flops = choice.name, choice.reason, problem.flops

        weights = weights.transposed(self.weights_order(x.rank))
        weights = weights.view((*weights.shape[:-1], problem.groups, problem.out_channels))
        weights = weights.transposed((x.rank - 1, *range(x.rank - 1), x.rank))
        out = site.output(order, gaps=True)
        tail = site.tail.transposed(out.shape, order).after_adding(bias)
        operands = Operands(with_rows(planner, x.transposed(order)), weights, out.transposed(order), tail)
        choice.algorithm.lower(planner, operands)
        return out
