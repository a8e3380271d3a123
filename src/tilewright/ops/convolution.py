"""Convolution and its transpose as ops: their formats, their checks, and the call to the selector."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.bands import Layer, run_band
from tilewright.convolution.geometry import Problem, slide, spread
from tilewright.convolution.pruned.choice import note_zeros
from tilewright.convolution.pruned.weights import with_pattern
from tilewright.convolution.selector import AlgorithmName
from tilewright.convolution.transposed import is_thin, phases, run_thin
from tilewright.convolution.tuning import choose
from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import FLOATS, AutoPad, DataFormat, common_type, image_order, inverse, permuted
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import with_rows
from tilewright.routines.tail import Tail
from tilewright.runtime.array import Array, Shape, dense_strides
from tilewright.runtime.planner import Planner

# Each tap has a row in a table of offsets. A reverberation of a minute has 3 million.
_MOST_TAPS = 1 << 24
# Each phase is planned as a convolution of its own. An inverse STFT has up to 2,048.
_MOST_PHASES = 8192


class Convolving(Operator):
    """What a convolution and its transpose share."""

    strides: Ints | None = None
    pads_begin: Ints | None = None
    pads_end: Ints | None = None
    dilations: Ints | None = None
    auto_pad: AutoPad = "none"
    groups: int = 1
    data_format: DataFormat = "NXC"
    algorithm: AlgorithmName = internal("auto")

    takes_tail = True

    def problem(self, x: Spec | Array, weights: Spec | Array) -> Problem:
        return _problem(self, x.dtype, x.shape, weights.shape)

    def _pose(self, x: Spec, weights: Spec) -> Problem:
        raise NotImplementedError

    def by_group(self, weights: Array) -> Array:
        """The weights as [group, *taps, channel, out channel]."""
        raise NotImplementedError

    def infer(self, x: Spec, weights: Spec, bias: Spec | None = None) -> Spec:
        dtype, problem = common_type(FLOATS, x, weights, bias), self.problem(x, weights)
        out_channels = problem.groups * problem.out_channels
        if bias is not None and bias.shape != (out_channels,):
            raise InvalidArgumentError(
                f"the bias has shape {bias.shape}, but there are {out_channels} output channels."
            )
        shape = (problem.batch, *problem.window.out_size, out_channels)
        return Spec(dtype, permuted(shape, inverse(image_order(self.data_format, x.shape))))

    def channels_last_tail(self, tail: Tail, shape: Shape, bias: Array | None) -> Tail:
        return tail.transposed(shape, image_order(self.data_format, shape)).after_adding(bias)

    def _image(self, x: Spec, weights: Spec) -> tuple[int, Shape, int]:
        """The input's batch, size and channels."""
        shape = permuted(x.shape, image_order(self.data_format, x.shape))
        if weights.rank != x.rank:
            raise InvalidArgumentError(f"the input {x.shape} and the weights {weights.shape} must have the same rank.")
        return shape[0], shape[1:-1], shape[-1]

    def _per_group(self, channels: int, side: str) -> int:
        if self.groups < 1 or channels % self.groups:
            raise InvalidArgumentError(f"groups is {self.groups}, but must divide the {channels} {side} channels.")
        return channels // self.groups

    def _check_channels(self, channels: int, needed: int, weights: Spec) -> None:
        if channels != needed:
            raise InvalidArgumentError(
                f"the input has {channels} channels, but weights {weights.shape} with groups={self.groups} "
                f"need {needed}."
            )

    def _operands(self, site: Site, x: Array, weights: Array, bias: Array | None) -> tuple[Operands, Array]:
        order = image_order(self.data_format, x.shape)
        x, result = with_rows(site.planner, x.transposed(order)), site.output(order, gaps=True)
        out, tail = result.transposed(order), self.channels_last_tail(site.tail, result.shape, bias)
        return Operands(x, self.by_group(weights), out, tail, 0, dense_strides(out.shape[:-1])), result

    def _run(self, planner: Planner, problem: Problem, operands: Operands, algorithm: str) -> None:
        problem = with_pattern(problem, operands.weights, algorithm)
        choice = choose(problem, planner.settings, algorithm, planner.finite, operands.weights.is_constant)
        if problem.flops or not planner.step.algorithm:
            planner.step.algorithm, planner.step.reason = choice.name, choice.reason
        planner.step.flops += problem.flops
        if problem.pattern:
            note_zeros(planner, problem, choice)
        choice.algorithm.lower(planner, operands)


@lru_cache(maxsize=1024)
def _problem(operator: Convolving, dtype: np.dtype, x: Shape, weights: Shape) -> Problem:
    problem = operator._pose(Spec(dtype, x), Spec(dtype, weights))
    if math.prod(problem.window.taps) > _MOST_TAPS:
        raise UnsupportedError(f"its kernel has the size {problem.window.taps}, but the most is {_MOST_TAPS:,} taps.")
    return problem


class Convolution(Convolving, kind="Convolution", public=True):
    weights_format: Literal["XIO", "OIX"] = "XIO"
    banded: bool = internal(False)
    """Whether this depthwise layer runs in bands with the pointwise one after it, even where that gains nothing."""

    def weights_order(self, rank: int) -> Shape:
        """The axes of the weights as taps, channel, out channel."""
        return (*range(2, rank), 1, 0) if self.weights_format == "OIX" else tuple(range(rank))

    def _pose(self, x: Spec, weights: Spec) -> Problem:
        batch, size, channels = self._image(x, weights)
        *taps, inputs, outputs = permuted(weights.shape, self.weights_order(x.rank))
        out_channels = self._per_group(outputs, "output")
        self._check_channels(channels, inputs * self.groups, weights)
        window = slide(size, tuple(taps), self.strides, self.dilations, self.pads_begin, self.pads_end, self.auto_pad)
        return Problem(x.dtype, batch, self.groups, inputs, out_channels, window)

    def by_group(self, weights: Array) -> Array:
        rank, weights = weights.rank, weights.transposed(self.weights_order(weights.rank))
        weights = weights.view((*weights.shape[:-1], self.groups, weights.shape[-1] // self.groups))
        return weights.transposed((rank - 1, *range(rank - 1), rank))

    def lower(self, site: Site, x: Array, weights: Array, bias: Array | None = None) -> Array:
        operands, result = self._operands(site, x, weights, bias)
        self._run(site.planner, self.problem(x, weights), operands, self.algorithm)
        return result

    def is_pruned(self, planner: Planner, x: Spec, weights: Array) -> bool:
        """Whether skipping zeros is the fastest way to run it, which then keeps it out of any band."""
        problem = with_pattern(self.problem(x, weights), self.by_group(weights))
        return bool(problem.pattern) and choose(problem, planner.settings, "auto", planner.finite).name == "pruned"

    def layer(self, x: Spec, tail: Tail, shape: Shape, weights: Array, bias: Array | None = None) -> Layer:
        """This op as one layer of a band. `shape` is that of its result."""
        return Layer(self.problem(x, weights), self.by_group(weights), self.channels_last_tail(tail, shape, bias))

    def lower_band(self, site: Site, x: Array, layers: Sequence[Layer]) -> Array:
        """Run a band that starts with this op."""
        step, order = site.planner.step, image_order(self.data_format, x.shape)
        step.algorithm, step.reason = "bands", "the maps between its layers stay in the cache"
        step.flops = sum(layer.problem.flops for layer in layers)
        x, result = with_rows(site.planner, x.transposed(order)), site.output(order, gaps=True)
        run_band(site.planner, layers, x, result.transposed(order))
        return result


class ConvTranspose(Convolving, kind="ConvTranspose", public=True):
    weights_format: Literal["XOI", "IOX"] = "XOI"
    output_padding: Ints | None = None
    output_shape: Ints | None = internal(None)

    def weights_order(self, rank: int) -> Shape:
        """The axes of the weights as channel, taps, out channel."""
        return (0, *range(2, rank), 1) if self.weights_format == "IOX" else (rank - 1, *range(rank - 1))

    def _pose(self, x: Spec, weights: Spec) -> Problem:
        batch, size, channels = self._image(x, weights)
        inputs, *taps, out_channels = permuted(weights.shape, self.weights_order(x.rank))
        self._check_channels(channels, inputs, weights)
        extra = self.output_padding
        if extra is not None and not any(extra):
            extra = None  # oneDNN writes twelve zeros whatever the rank.
        padding = (self.pads_begin, self.pads_end, self.auto_pad, extra, self.output_shape)
        window = spread(size, tuple(taps), self.strides, self.dilations, *padding)
        if math.prod(map(min, window.strides, window.out_size)) > _MOST_PHASES:
            raise UnsupportedError(f"strides is {window.strides}, but their product may be at most {_MOST_PHASES:,}.")
        return Problem(x.dtype, batch, self.groups, self._per_group(inputs, "input"), out_channels, window)

    def by_group(self, weights: Array) -> Array:
        rank, weights = weights.rank, weights.transposed(self.weights_order(weights.rank))
        weights = weights.view((self.groups, weights.shape[0] // self.groups, *weights.shape[1:]))
        return weights.transposed((0, *range(2, rank), 1, rank))

    def lower(self, site: Site, x: Array, weights: Array, bias: Array | None = None) -> Array:
        operands, result = self._operands(site, x, weights, bias)
        whole, step = self.problem(x, weights), site.planner.step
        if self.algorithm == "auto" and whole.depth and is_thin(whole, site.planner.target):
            step.algorithm, step.reason = "pointwise", "its few channels let one product make every phase"
            step.flops = 2 * result.size * whole.channels
            run_thin(site.planner, whole, operands)
            return result
        for problem, part in phases(whole, operands):
            with blame(f"for one phase of the stride {whole.window.strides}"):
                # A phase that no tap reaches has only its bias and tail to write.
                self._run(site.planner, problem, part, self.algorithm if problem.depth else "direct")
        return result
