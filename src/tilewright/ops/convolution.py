"""Convolution and its transpose as ops: their formats, their checks, and the call to the selector."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from tilewright.convolution.algorithm import NO_PROLOGUE, Operands
from tilewright.convolution.band_choice import band_length, can_be_band
from tilewright.convolution.bands import Layer, run_band
from tilewright.convolution.describing import IntegerParameters, described
from tilewright.convolution.geometry import slide, spread
from tilewright.convolution.gradients.transposed_depthwise import DepthwiseInOnePass, suits_one_pass
from tilewright.convolution.planar import OnPlanes
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.choice import note_zeros
from tilewright.convolution.selector import AlgorithmName, Choice
from tilewright.convolution.transposed import ByLines, ByPhases, block_candidates, can_be_one_product, phases
from tilewright.convolution.tuning import choose, choose_among, choose_layout
from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.jit import UINT8
from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import FLOATS, AutoPad, DataFormat, common_rank, common_type, image_order, inverse, permuted
from tilewright.ops.operator import Link, Operator, Site, Spec, internal
from tilewright.routines.elementwise import with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array, Shape, dense_strides
from tilewright.runtime.planner import Planner

# Each tap has a row in a table of offsets. A reverberation of a minute has 3 million.
_MOST_TAPS = 1 << 24
# Each phase is planned as a convolution of its own. An inverse STFT has up to 2,048.
_MOST_PHASES = 8192


class Parameters(NamedTuple):
    """What a convolution or a matrix product takes beside its input."""

    weights: Array
    bias: Array | None = None
    integers: IntegerParameters | None = None

    @property
    def zero_point(self) -> Array | None:
        return self.integers.zero_point if self.integers else None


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
    planes: bool = internal(False)
    """Whether the input and the result are NCX arrays of the caller, which channels-last kernels have to reorder."""
    input_zeros: float | None = internal(None)
    is_input_gradient: bool = internal(False)
    """Both are as in `Problem`."""

    takes_epilogue = True

    def problem(self, x: Spec | Array, weights: Spec | Array) -> Problem:
        problem = self._pose(Spec(x.dtype, x.shape), Spec(weights.dtype, weights.shape))
        if math.prod(problem.window.taps) > _MOST_TAPS:
            taps = problem.window.taps
            raise UnsupportedError(f"its kernel has the size {taps}, but the most is {_MOST_TAPS:,} taps.")
        return replace(problem, input_zeros=self.input_zeros, is_input_gradient=self.is_input_gradient)

    def terms(self, x: Spec | Array, weights: Spec | Array) -> int:
        """The most products in one sum."""
        return self.problem(x, weights).depth

    def _pose(self, x: Spec, weights: Spec) -> Problem:
        raise NotImplementedError

    def by_group(self, weights: Array) -> Array:
        """The weights as [group, *taps, channel, out channel]."""
        raise NotImplementedError

    def infer(self, x: Spec, weights: Spec, bias: Spec | None = None) -> Spec:
        dtype = common_type(FLOATS, x, weights, bias)
        problem = self.problem(x, weights)
        out_channels = problem.groups * problem.out_channels
        if bias is not None and bias.shape != (out_channels,):
            raise InvalidArgumentError(
                f"the bias has shape {bias.shape}, but there are {out_channels} output channels."
            )
        shape = (problem.batch, *problem.window.out_size, out_channels)
        return Spec(dtype, permuted(shape, inverse(image_order(self.data_format, x.shape))))

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        rank = common_rank(ranks[:2])
        return [rank, rank, 1][: len(ranks)]

    def channels_last_epilogue(self, epilogue: Epilogue, shape: Shape, bias: Array | None) -> Epilogue:
        return epilogue.transposed(shape, image_order(self.data_format, shape)).after_adding(bias)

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

    def lower(self, site: Site, x: Array, weights: Array, bias: Array | None = None) -> Array:
        return self.lower_with(site, x, Parameters(weights, bias))

    def lower_with(self, site: Site, x: Array, parameters: Parameters, prologue: Epilogue = NO_PROLOGUE) -> Array:
        """`prologue` makes the levels of a quantised layer's input, if `x` does not hold them yet."""
        order = image_order(self.data_format, x.shape)
        problem = self.problem(Spec(UINT8, x.shape) if parameters.integers else x, parameters.weights)
        x = x.transposed(order)
        result = site.output(order, gaps=True)
        out = result.transposed(order)
        epilogue = self.channels_last_epilogue(site.epilogue, result.shape, parameters.bias)
        weights = self.by_group(parameters.weights)
        row_steps = dense_strides(out.shape[:-1])
        operands = Operands(x, weights, out, epilogue, 0, row_steps, parameters.zero_point, parameters.bias, prologue)
        self._convolve(site.planner, problem, operands, parameters.integers)
        return result

    def _convolve(
        self, planner: Planner, problem: Problem, operands: Operands, integers: IntegerParameters | None
    ) -> None:
        raise NotImplementedError


class _Chosen(NamedTuple):
    """A problem at its real sizes, and how to compute it."""

    problem: Problem
    choice: Choice

    @classmethod
    def of(
        cls, planner: Planner, problem: Problem, weights: Array, asked: str, integers: IntegerParameters | None
    ) -> "_Chosen":
        problem = described(problem, weights, planner.settings, asked, integers)
        return cls(problem, choose(problem, planner.settings, asked, planner.optimistic, weights.is_constant))

    def lower(self, planner: Planner, operands: Operands) -> None:
        self.describe(planner)
        self.choice.lower(planner, self.problem, operands)

    def describe(self, planner: Planner) -> None:
        problem, choice = self
        step = planner.step
        if problem.flops or not step.algorithm:
            step.algorithm = choice.name
            step.reason = choice.reason
            step.precision = choice.algorithm.problem.number_format.name
        step.flops += problem.flops
        note_zeros(planner, choice)


class Banding(Convolving):
    """A convolution that can run band by band with the depthwise and pointwise ones that follow it."""

    banded: bool = internal(False)
    """Whether this depthwise layer runs in bands with the pointwise one after it, even where that gains nothing."""

    longest_chain = 3

    def band_operator(self, x: Spec, weights: Spec) -> "Convolution | None":
        """The float convolution that describes this op as a layer of a band, or None if the op cannot be one."""
        raise NotImplementedError

    def parameters(self, weights: Array, third_input: Array | None) -> Parameters:
        raise NotImplementedError

    def chain_length(self, planner: Planner, links: Sequence[Link]) -> int:
        algorithms = [each.choice.algorithm for each in self._band_choices(planner, links)]
        if self.banded:
            return 2 if can_be_band(algorithms[:2], 2) else 1
        return band_length(algorithms) or 1

    def lower_chain(self, site: Site, links: Sequence[Link]) -> Array:
        planner = site.planner
        layers = []
        for link, (problem, choice) in zip(links, self._band_choices(planner, links), strict=True):
            operator, parameters = _band_layer(link)
            assert operator is not None
            epilogue = operator.channels_last_epilogue(link.epilogue(), link.result.shape, parameters.bias)
            if parameters.integers:
                epilogue = epilogue.after(Formula.of("cast", 1, parameters.integers.result_type))
            weights = operator.by_group(parameters.weights)
            layers.append(Layer(choice.for_sizes(problem), weights, epilogue, parameters.zero_point, link.result.dtype))
        step = planner.step
        problems = [layer.algorithm.problem for layer in layers]
        step.algorithm = "bands"
        step.reason = "the maps between its layers stay in the cache"
        step.flops = sum(problem.flops for problem in problems)
        step.precision = "+".join(dict.fromkeys(problem.number_format.name for problem in problems))
        x = links[0].array(0)
        assert x is not None
        order = image_order(self.data_format, x.shape)
        x = with_rows(planner, x.transposed(order))
        result = site.output(order, gaps=True)
        run_band(planner, layers, x, result.transposed(order))
        return result

    def _band_choices(self, planner: Planner, links: Sequence[Link]) -> list[_Chosen]:
        """How each layer would run alone, up to the first op that cannot be in a band."""
        choices: list[_Chosen] = []
        for link in links:
            if not isinstance(link.operator, Banding) or 0 in link.result.shape:
                break
            operator, parameters = _band_layer(link)
            if operator is None or operator.algorithm != "auto" or operator.data_format != self.data_format:
                break
            problem = operator.problem(*_data_and_weights(link))
            weights = operator.by_group(parameters.weights)
            asked = "auto"
            if self.banded and not choices and problem.channels == 1:
                asked = "depthwise"
            elif self.banded and choices and problem.window.is_pointwise:
                asked = "pointwise"
            choices.append(_Chosen.of(planner, problem, weights, asked, parameters.integers))
        return choices


def _data_and_weights(link: Link) -> tuple[Spec, Spec]:
    x, weights = link.inputs[:2]
    assert x is not None and weights is not None
    return x, weights


def _band_layer(link: Link) -> "tuple[Convolution | None, Parameters]":
    operator = link.operator
    weights = link.array(1)
    assert isinstance(operator, Banding) and weights is not None
    return operator.band_operator(*_data_and_weights(link)), operator.parameters(weights, link.array(2))


class Convolution(Banding, kind="Convolution", public=True):
    weights_format: Literal["XIO", "OIX"] = "XIO"

    def lower(self, site: Site, x: Array, weights: Array, bias: Array | None = None) -> Array:
        if self.planes:
            planner = site.planner
            grouped = self.by_group(weights)
            chosen = _Chosen.of(planner, self.problem(x, weights), grouped, self.algorithm, None)
            layout = choose_layout(chosen.choice, planner.settings, self.algorithm, weights.is_constant)
            if isinstance(layout.algorithm, OnPlanes):
                order = image_order("NCX", x.shape)
                result = site.output()
                epilogue = self.channels_last_epilogue(site.epilogue, result.shape, bias)
                chosen.describe(planner)
                operands = Operands(x.transposed(order), grouped, result.transposed(order), epilogue, 0, (), bias=bias)
                layout.lower(planner, chosen.problem, operands)
                return result
        return super().lower(site, x, weights, bias)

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
        rank = weights.rank
        weights = weights.transposed(self.weights_order(weights.rank))
        weights = weights.view((*weights.shape[:-1], self.groups, weights.shape[-1] // self.groups))
        return weights.transposed((rank - 1, *range(rank - 1), rank))

    def _convolve(
        self, planner: Planner, problem: Problem, operands: Operands, integers: IntegerParameters | None
    ) -> None:
        chosen = _Chosen.of(planner, problem, operands.weights, self.algorithm, integers)
        if not chosen.choice.algorithm.takes_raw_input:
            operands = operands.with_plain_input(planner)
        chosen.lower(planner, operands)

    def band_operator(self, x: Spec, weights: Spec) -> "Convolution":
        return self

    def parameters(self, weights: Array, bias: Array | None) -> Parameters:
        return Parameters(weights, bias)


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
        rank = weights.rank
        weights = weights.transposed(self.weights_order(weights.rank))
        weights = weights.view((self.groups, weights.shape[0] // self.groups, *weights.shape[1:]))
        return weights.transposed((0, *range(2, rank), 1, rank))

    def _convolve(
        self, planner: Planner, problem: Problem, operands: Operands, integers: IntegerParameters | None
    ) -> None:
        operands = operands.with_plain_input(planner)
        if self.algorithm == "auto" and integers is None and suits_one_pass(problem, planner.target):
            step = planner.step
            step.algorithm = "depthwise"
            step.reason = "one pass makes every phase"
            step.flops = 2 * operands.x.size * problem.depth
            step.precision = problem.dtype.name
            return DepthwiseInOnePass(problem, planner.target).lower(planner, operands)
        parts = []
        with blame(f"for one phase of the stride {problem.window.strides}"):
            for phase, own in phases(problem, operands):
                # A phase that no tap reaches has only its bias and epilogue to write.
                asked = self.algorithm if phase.depth else "direct"
                parts.append((_Chosen.of(planner, phase, own.weights, asked, integers), own))
        weights = operands.weights
        if self.algorithm == "auto" and can_be_one_product(problem, weights):
            problem = described(problem, weights, planner.settings, integers=integers)
            listed = block_candidates(problem, planner.target, [chosen.choice for chosen, _ in parts], operands.out)
            choice = choose_among(problem.typical(), listed, planner.settings, self.algorithm, weights.is_constant)
            if not isinstance(choice.algorithm, ByPhases):
                step = planner.step
                step.algorithm = choice.name
                phases_made = "a line of phases" if isinstance(choice.algorithm, ByLines) else "every phase"
                step.reason = f"one product makes {phases_made}, {choice.reason}"
                step.flops = 2 * operands.x.size * problem.out_channels * math.prod(problem.window.taps)
                step.precision = choice.algorithm.problem.number_format.name
                return choice.lower(planner, problem, operands)
        for chosen, own in parts:
            chosen.lower(planner, own)
