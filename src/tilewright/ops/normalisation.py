"""Normalisations: by given statistics, by a tensor's own, and by neighbouring channels."""

import math
from typing import ClassVar

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.ops.checks import FLOATS, DataFormat, axes_of, axis_of, common_type
from tilewright.ops.elementwise import Elementwise, along_axis, channel_axis, check_broadcasts_to
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import apply, fill, reshaped
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.normalise import normalise
from tilewright.routines.reduce import computed, reduce
from tilewright.runtime.array import Array, Shape, channels_last
from tilewright.sizes.unknown import is_unknown

# By the number of parameters: a scale, or a scale and a shift.
_AFFINE = {1: Formula.of("multiply", 2), 2: Formula.of("multiply_add", 3)}


class BatchNormInference(Elementwise, kind="BatchNormInference", public=True):
    epsilon: float
    data_format: DataFormat = "NXC"
    spatial: bool = internal(True)
    """Whether all of a channel shares its parameters. If not, the parameters may have the shape of one image."""

    @property
    def axis(self) -> int:
        return channel_axis(self.data_format)

    def infer(self, x: Spec, scale: Spec, shift: Spec, mean: Spec, variance: Spec) -> Spec:
        common_type(FLOATS, x, scale, shift, mean, variance)
        return self.result(x, scale, shift, mean, variance)

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x, *parameters = inputs
        shapes = [x.shape]
        for parameter in parameters:
            is_image = not self.spatial and parameter.shape == x.shape[1:]
            shapes.append(parameter.shape if is_image else along_axis(parameter, x, self.axis))
        return shapes

    def formula(self, *inputs: Spec) -> Formula:
        x, scale, shift, mean, variance, padded, deviation, factor, centred = range(9)
        terms = (
            Term("affine", (variance,), (1.0, self.epsilon)),
            Term("sqrt", (padded,)),
            Term("divide", (scale, deviation)),
            Term("subtract", (x, mean)),
            Term("multiply_add", (centred, factor, shift)),
        )
        return Formula(5, terms)


class Normalisation(Operator):
    """(x - mean) / sqrt(variance + epsilon) * scale + shift, with the moments of some axes of x."""

    epsilon: float = 1e-5

    centred: ClassVar[bool] = True

    @property
    def takes_epilogue(self) -> bool:  # type: ignore[override]
        # Only the last op of a fused group may have outputs that others read.
        return self.output_count() == 1

    def view(self, shape: Shape) -> tuple[Shape, Shape]:
        """The shape that the input is seen in, which may split an axis, and that shape's axes to normalise over."""
        raise NotImplementedError

    def aligned(self, parameter: Shape, x: Shape) -> Shape:
        """The shape in which a parameter broadcasts to the shape that `view` gives."""
        raise NotImplementedError

    def moments_shape(self, shape: Shape) -> Shape:
        view, axes = self.view(shape)
        return tuple(size for axis, size in enumerate(view) if axis not in axes)

    def results(self, x: Spec, scale: Spec | None, shift: Spec | None) -> list[Spec]:
        dtype = common_type(FLOATS, x, scale, shift)
        moments = self.moments_shape(x.shape)
        if scale is None and shift is not None:
            raise InvalidArgumentError("it has a shift, but no scale.")
        for parameter in filter(None, (scale, shift)):
            self.aligned(parameter.shape, x.shape)
        return [Spec(dtype, x.shape), Spec(dtype, moments), Spec(dtype, moments)][: self.output_count()]

    def lower(self, site: Site, x: Array, scale: Array | None = None, shift: Array | None = None) -> list[Array]:
        planner = site.planner
        view, axes = self.view(x.shape)
        out = site.output(x.order, gaps=True)
        epilogue = Epilogue(
            site.epilogue.formula, tuple(y.broadcast(x.shape).view(view) for y in site.epilogue.operands)
        )
        if parameters := [reshaped(planner, y, self.aligned(y.shape, x.shape)) for y in (scale, shift) if y]:
            epilogue = epilogue.after(_AFFINE[len(parameters)], *parameters)
        moments = normalise(planner, x.view(view), out.view(view), axes, self.epsilon, epilogue, centred=self.centred)
        narrow = Formula.of("cast", 1, x.dtype)
        wanted = zip(moments, site.specs[1:])
        return [out, *(computed(planner, narrow, moment).view(spec.shape) for moment, spec in wanted)]


class Standardise(Normalisation):
    """A layer norm over any axes, with no scale or shift. Only a pass makes it."""

    axes: Shape

    def view(self, shape: Shape) -> tuple[Shape, Shape]:
        return shape, tuple(sorted(axes_of(self.axes, len(shape))))

    def infer(self, x: Spec) -> list[Spec]:
        return self.results(x, None, None)


class WithMoments(Normalisation):
    """A normalisation that can give its mean and variance as outputs too."""

    keep_stats: bool = True
    use_affine: bool = True

    def output_count(self) -> int:
        return 3 if self.keep_stats else 1

    def infer(self, x: Spec, scale: Spec | None = None, shift: Spec | None = None) -> list[Spec]:
        if self.use_affine != (scale is not None):
            raise InvalidArgumentError(f"use_affine is {self.use_affine}, but it has {'a' if scale else 'no'} scale.")
        return self.results(x, scale, shift)


class OverLastAxes(Normalisation):
    begin_norm_axis: int = -1

    def view(self, shape: Shape) -> tuple[Shape, Shape]:
        return shape, tuple(range(axis_of(self.begin_norm_axis, len(shape)), len(shape)))

    def aligned(self, parameter: Shape, x: Shape) -> Shape:
        normalised = x[self.begin_norm_axis :]
        # oneDNN gives a vector, however many axes it spans.
        if len(parameter) == 1 and len(normalised) > 1:
            length = math.prod(normalised)
            if is_unknown(length) or is_unknown(parameter[0]) or parameter[0] == length:
                return normalised
        check_broadcasts_to(x, "a parameter", parameter)
        return parameter


class LayerNorm(WithMoments, OverLastAxes, kind="LayerNorm", public=True):
    keep_dims: bool = internal(False)
    """Whether the mean and variance keep the normalised axes, with size 1."""

    def moments_shape(self, shape: Shape) -> Shape:
        kept = super().moments_shape(shape)
        return kept + (1,) * (len(shape) - len(kept)) if self.keep_dims else kept


class RMSNorm(OverLastAxes, kind="RMSNorm", public=True):
    centred = False

    def infer(self, x: Spec, scale: Spec | None = None) -> list[Spec]:
        return self.results(x, scale, None)


class GroupNorm(WithMoments, kind="GroupNorm", public=True):
    groups: int
    data_format: DataFormat = "NXC"
    scales_groups: bool = internal(False)
    """Whether the parameters have one number for each group, and not for each channel."""

    def split(self, channels: int) -> Shape:
        """The groups, and the channels in each."""
        if self.groups < 1 or channels % self.groups:
            raise InvalidArgumentError(f"groups is {self.groups}, but must divide the {channels} channels.")
        return self.groups, channels // self.groups

    def view(self, shape: Shape) -> tuple[Shape, Shape]:
        axis = _channels(shape, self.data_format)
        view = (*shape[:axis], *self.split(shape[axis]), *shape[axis + 1 :])
        return view, tuple(other for other in range(1, len(view)) if other != axis)

    def aligned(self, parameter: Shape, x: Shape) -> Shape:
        axis = _channels(x, self.data_format)
        groups, members = self.split(x[axis])
        shape = (groups, 1 if self.scales_groups else members, *(1,) * (len(x) - 1 - axis))
        if math.prod(parameter) != math.prod(shape):
            raise InvalidArgumentError(
                f"a parameter has shape {parameter}, but the input {x} needs {math.prod(shape)}."
            )
        return shape


class InstanceNorm(GroupNorm, kind="InstanceNorm"):
    groups: int = 0
    keep_stats: bool = False

    def split(self, channels: int) -> Shape:
        return channels, 1


class LRN(Operator, kind="LRN"):
    """x / (bias + alpha * s / size) ** beta, where s sums the squares of the `size` channels around x's own."""

    size: int
    alpha: float
    beta: float
    bias: float

    takes_epilogue = True

    def infer(self, x: Spec) -> Spec:
        _channels(x.shape, "NCX")
        if self.size < 1:
            raise InvalidArgumentError(f"size is {self.size}, but must be at least 1.")
        return Spec(common_type(FLOATS, x), x.shape)

    def lower(self, site: Site, x: Array) -> Array:
        planner = site.planner
        order = channels_last(x.rank)
        channels = x.shape[1]
        before, after = (min(reach, channels - 1) for reach in ((self.size - 1) // 2, self.size // 2))
        padded = planner.empty((x.shape[0], before + channels + after, *x.shape[2:]), x.dtype, order)
        fill(planner, padded.sliced(1, 0, before))
        fill(planner, padded.sliced(1, before + channels, padded.shape[1]))
        apply(planner, Formula.of("square"), [x], padded.sliced(1, before, before + channels))
        windows = padded.restrided((before + 1 + after, *x.shape), (1, *padded.strides))
        sums = reduce(planner, windows, [0], "add").view(x.shape)
        factor = Formula.of("affine", 1, self.alpha / self.size, self.bias).then(
            Formula.of("fixed_power", 1, -self.beta)
        )
        formula, operands = site.epilogue.after(factor.then(_AFFINE[1]), x)
        out = site.output(order, gaps=True)
        apply(planner, formula, (sums, *operands), out)
        return out


def _channels(shape: Shape, data_format: DataFormat) -> int:
    """The axis of the channels."""
    if len(shape) < 2:
        raise InvalidArgumentError(f"the input has shape {shape}, but needs a batch and channels.")
    return channel_axis(data_format) % len(shape)
