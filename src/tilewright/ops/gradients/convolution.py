"""The gradients of a convolution and of its transpose, with respect to the input, the weights and the bias.

A transposed convolution is the input's gradient of a plain one, so both have the same three products. Each op here
poses that plain convolution, and computes one of the three.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.geometry import Window
from tilewright.convolution.tuning import choose
from tilewright.errors import InvalidArgumentError, blame
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import FLOATS, DataFormat, common_rank, common_type, image_order, integers, permuted
from tilewright.ops.convolution import Convolution, Convolving, ConvTranspose
from tilewright.ops.gradients.checks import check_upstream
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import as_rows, fill, with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.reduce import reduce
from tilewright.runtime.array import Array, Shape

_SHARED_ATTRIBUTES = (
    "strides",
    "pads_begin",
    "pads_end",
    "dilations",
    "auto_pad",
    "groups",
    "data_format",
    "algorithm",
)


class ConvolutionGradient(Convolving):
    """What the four ops share. Their optional third input is the shape of the result."""

    value_inputs = (2,)
    size_inputs = (2,)

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        rank = common_rank(ranks[:2])
        return [rank, rank, 1][: len(ranks)]

    def _convolution(self, is_channels_first: bool, **changes: Any) -> Convolution:
        """A convolution with this op's attributes. Its OIX weights are a transposed convolution's IOX ones."""
        return Convolution(**self._shared(), weights_format="OIX" if is_channels_first else "XIO", **changes)

    def _transposed(self, is_channels_first: bool, **changes: Any) -> ConvTranspose:
        return ConvTranspose(**self._shared(), weights_format="IOX" if is_channels_first else "XOI", **changes)

    def _shared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SHARED_ATTRIBUTES}


def _result_shape(name: str, attribute: Ints | None, given: Spec | None) -> Shape | None:
    """The shape that the third input gives, or else the attribute. oneDNN writes zeros for one that is not set."""
    if given is not None:
        shape = integers(given, name)
    elif attribute and any(attribute):
        shape = attribute
    else:
        return None
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"{name} is {shape}, but no size may be negative.")
    return shape


def _weights_spec(attribute: Ints | None, given: Spec | None, x: Spec) -> Spec:
    shape = _result_shape("weights_shape", attribute, given)
    if shape is None:
        raise InvalidArgumentError("it needs the attribute weights_shape, or that shape as its third input.")
    return Spec(x.dtype, shape)


def _spec(x: Array) -> Spec:
    return Spec(x.dtype, x.shape)


def _exact_padding(window: Window, narrow: Shape, wide: Shape) -> dict[str, Any]:
    """The attributes with which `narrow` windows cover a `wide` map, and end exactly where its padding does."""
    axes = zip(narrow, wide, window.taps, window.strides, window.dilations, window.padding)
    end = tuple(
        (count - 1) * stride + (taps - 1) * gap + 1 - begin - size for count, size, taps, stride, gap, begin in axes
    )
    return {"auto_pad": "none", "pads_begin": window.padding, "pads_end": end}


def _lower_weights_gradient(site: Site, convolution: Convolution, x: Array, dy: Array) -> Array:
    """The gradient of the weights of `convolution`. It is written in whatever layout its reader wants."""
    planner = site.planner
    result = site.joined(range(x.rank))
    if 0 in x.shape or 0 in dy.shape:
        fill(planner, result)
        return result
    problem = replace(convolution.problem(x, result), is_weights_gradient=True)
    with blame("for the weights' gradient"):
        choice = choose(problem, planner.settings, convolution.algorithm, planner.optimistic, constant=False)
    step = planner.step
    step.algorithm = choice.name
    step.reason = choice.reason
    step.precision = problem.number_format.name
    step.flops += problem.flops
    order = image_order(convolution.data_format, x.shape)
    x, dy = (with_rows(planner, image.transposed(order)) for image in (x, dy))
    choice.lower(planner, problem, Operands(x, convolution.by_group(result), dy, Epilogue(), 0, ()))
    return result


class ConvolutionBackwardData(ConvolutionGradient, kind="ConvolutionBackwardData", public=True):
    weights_format: Literal["XIO", "OIX"] = "XIO"
    dst_shape: Ints | None = None
    """The shape of the forward pass's input. Without it, that is the shape of the transposed convolution's result."""
    output_padding: Ints | None = None

    def infer(self, dy: Spec, weights: Spec, dst_shape: Spec | None = None) -> Spec:
        is_oix = self.weights_format == "OIX"
        shape = _result_shape("dst_shape", self.dst_shape, dst_shape)
        if shape is None:
            return self._transposed(is_oix, output_padding=self.output_padding).infer(dy, weights)
        x = Spec(weights.dtype, shape)
        check_upstream(dy, self._convolution(is_oix).infer(x, weights))
        return x

    def lower(self, site: Site, dy: Array, weights: Array, dst_shape: Array | None = None) -> Array:
        is_oix = self.weights_format == "OIX"
        transposed = self._transposed(is_oix, output_padding=self.output_padding)
        if dst_shape is not None or _result_shape("dst_shape", self.dst_shape, None):
            window = self._convolution(is_oix).problem(Spec(dy.dtype, site.specs[0].shape), weights).window
            transposed = replace(
                transposed, output_padding=None, **_exact_padding(window, window.out_size, window.size)
            )
        with blame("for the input's gradient"):
            return replace(transposed, is_input_gradient=True).lower(site, dy, weights)


class ConvolutionBackwardWeights(ConvolutionGradient, kind="ConvolutionBackwardWeights", public=True):
    weights_format: Literal["XIO", "OIX"] = "XIO"
    weights_shape: Ints | None = None

    takes_epilogue = False

    def infer(self, x: Spec, dy: Spec, weights_shape: Spec | None = None) -> Spec:
        weights = _weights_spec(self.weights_shape, weights_shape, x)
        check_upstream(dy, self._convolution(self.weights_format == "OIX").infer(x, weights))
        return weights

    def lower(self, site: Site, x: Array, dy: Array, weights_shape: Array | None = None) -> Array:
        return _lower_weights_gradient(site, self._convolution(self.weights_format == "OIX"), x, dy)


class TransposedGradient(ConvolutionGradient):
    """A gradient of a transposed convolution. That is the input's gradient of the plain convolution of its `dy`."""

    weights_format: Literal["XOI", "IOX"] = "XOI"
    output_padding: Ints | None = internal(None)
    """The forward pass's. If it is not stated, `dy` may have any that is less than the stride."""

    def _checked_convolution(self, x: Spec, weights: Spec, dy: Spec) -> Convolution:
        """The convolution that turns `dy` into the gradient of `x`, once their shapes are checked."""
        is_iox = self.weights_format == "IOX"
        forward = self._transposed(is_iox, output_padding=self.output_padding)
        result = forward.infer(x, weights)
        window = forward.problem(x, weights).window
        if self.output_padding is None and dy.rank == x.rank:
            order = image_order(self.data_format, x.shape)
            axes = zip(permuted(dy.shape, order)[1:-1], window.out_size, window.strides)
            extra = tuple(size - least if 0 <= size - least < stride else 0 for size, least, stride in axes)
            forward = replace(forward, output_padding=extra)
            result = forward.infer(x, weights)
            window = forward.problem(x, weights).window
        check_upstream(dy, result)
        return replace(self._convolution(is_iox), **_exact_padding(window, window.size, window.out_size))


class ConvTransposeBackwardData(TransposedGradient, kind="ConvTransposeBackwardData", public=True):
    def infer(self, dy: Spec, weights: Spec, src_shape: Spec | None = None) -> Spec:
        shape = _result_shape("src_shape", None, src_shape)
        if shape is None:
            return self._convolution(self.weights_format == "IOX").infer(dy, weights)
        x = Spec(weights.dtype, shape)
        self._checked_convolution(x, weights, dy)
        return x

    def lower(self, site: Site, dy: Array, weights: Array, src_shape: Array | None = None) -> Array:
        convolution = self._convolution(self.weights_format == "IOX")
        if src_shape is not None:
            convolution = self._checked_convolution(Spec(dy.dtype, site.specs[0].shape), _spec(weights), _spec(dy))
        with blame("for the input's gradient"):
            return replace(convolution, is_input_gradient=True).lower(site, dy, weights)


class ConvTransposeBackwardWeights(TransposedGradient, kind="ConvTransposeBackwardWeights", public=True):
    weights_shape: Ints | None = None

    takes_epilogue = False

    def infer(self, x: Spec, dy: Spec, weights_shape: Spec | None = None) -> Spec:
        weights = _weights_spec(self.weights_shape, weights_shape, x)
        self._checked_convolution(x, weights, dy)
        return weights

    def lower(self, site: Site, x: Array, dy: Array, weights_shape: Array | None = None) -> Array:
        return _lower_weights_gradient(site, self._checked_convolution(_spec(x), site.specs[0], _spec(dy)), dy, x)


class BiasAddBackward(Operator, kind="BiasAddBackward", public=True):
    """The sum of `dy` over all but its channels. Unlike a ReduceSum, it adds in one order whatever the layout."""

    data_format: DataFormat = "NXC"

    def infer(self, dy: Spec) -> Spec:
        return Spec(common_type(FLOATS, dy), (dy.shape[self._order(dy.shape)[-1]],))

    def lower(self, site: Site, dy: Array) -> Array:
        planner = site.planner
        if 0 in dy.shape:
            result = site.output()
            fill(planner, result)
            return result
        # The other two gradients share this reorder.
        pixels = with_rows(planner, dy.transposed(self._order(dy.shape)))
        *outer, length, channels = pixels.shape
        lines = as_rows(planner, pixels, (math.prod(outer), length, channels))
        return reduce(planner, lines, (0, 1), "add").view((channels,))

    def _order(self, shape: Shape) -> Shape:
        return (0, 1) if len(shape) == 2 else image_order(self.data_format, shape)
