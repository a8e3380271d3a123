"""Batch norm in training mode, forward and backward.

Both sum over channels-last pixels, whatever the input's layout, so the layout does not change the bits of a result.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT64, Kernel
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.kernels.reductions import batch_norm as kernels
from tilewright.ops.checks import FLOATS, DataFormat, common_rank, common_type
from tilewright.ops.elementwise import Elementwise, along_axis, channel_axis
from tilewright.ops.gradients.checks import check_upstream
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import apply, as_rows, with_rows
from tilewright.runtime.array import Array, Shape, channels_last
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

_NORMALISE = Formula.of("subtract", 2).then(Formula.of("multiply_add", 3))
"""(x - mean) * factor + offset"""
_ADD_PRODUCT = Formula(3, (Term("multiply_add", (1, 2, 0)),))
_INPUT_GRADIENT = _NORMALISE.then(_ADD_PRODUCT)
"""(x - mean) * slope + offset + dy * factor"""


class TrainingBatchNorm(Operator):
    epsilon: float
    data_format: DataFormat = "NXC"
    like_torch: bool = internal(False)
    """Whether the running variance is unbiased, and 1 / sqrt(variance + epsilon) stands for the batch's variance."""

    def vector_spec(self, x: Spec, **vectors: Spec | None) -> Spec:
        """The spec of a vector with a number for each channel of `x`. Each of `vectors` must have it."""
        dtype = common_type(FLOATS, x, *vectors.values())
        if x.rank < 2:
            raise InvalidArgumentError(f"the input has shape {x.shape}, but needs a batch and channels.")
        channels = x.shape[channel_axis(self.data_format)]
        for name, vector in vectors.items():
            if vector is not None and vector.shape != (channels,):
                raise InvalidArgumentError(
                    f"the {name} has shape {vector.shape}, but the input {x.shape} has {channels} channels."
                )
        return Spec(dtype, (channels,))

    def order(self, rank: int) -> Shape:
        return channels_last(rank) if self.data_format == "NCX" else tuple(range(rank))

    def pixels(self, planner: Planner, x: Array) -> Array:
        """`x` as [pixel, channel]."""
        x = x.transposed(self.order(x.rank))
        return as_rows(planner, x, (math.prod(x.shape[:-1]), x.shape[-1]))

    def pixel_output(self, site: Site, pixels: Array) -> tuple[Array, Array]:
        """The first output, and a view of it like `pixels`."""
        order = self.order(site.specs[0].rank)
        out = site.output(order, gaps=True)
        return out, out.transposed(order).view(pixels.shape)


class BatchStatistics(TrainingBatchNorm):
    """A training batch norm's work on vectors. In place of the result, it gives `Normalise`'s factor and offset."""

    momentum: float = 0.5
    """The share of the old running statistics in the new ones."""

    def output_count(self) -> int:
        return 6

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        return [ranks[0], *[1] * (len(ranks) - 1)]

    def infer(
        self, x: Spec, mean: Spec, variance: Spec, scale: Spec | None = None, shift: Spec | None = None
    ) -> list[Spec]:
        return [self.vector_spec(x, mean=mean, variance=variance, scale=scale, shift=shift)] * 6

    def lower(
        self, site: Site, x: Array, mean: Array, variance: Array, scale: Array | None = None, shift: Array | None = None
    ) -> list[Array]:
        planner = site.planner
        x = self.pixels(planner, x)
        pixels, channels = x.shape
        origin = x.restrided((channels,), (1,)) if pixels else with_rows(planner, mean)
        names = ("factor", "offset", "new_mean", "new_variance", "mean", "spread")
        results = {name: planner.empty((channels,), x.dtype) for name in names}
        _finish_sums(
            planner,
            planner.kernel(kernels.batch_statistics, x.dtype, self.like_torch),
            _channel_sums(planner, x, origin),
            origin=origin,
            old_mean=mean,
            old_variance=variance,
            scale=scale or _repeated(1, mean),
            shift=shift or _repeated(0, mean),
            epsilon=Array.of(np.array(self.epsilon, FLOAT64)),
            momentum=Array.of(np.array(self.momentum, FLOAT64)),
            pixels=pixels,
            **results,
        )
        return list(results.values())


class Normalise(Elementwise):
    """(x - mean) * factor + offset, with the three vectors along `axis`."""

    axis: int

    def formula(self, *inputs: Spec) -> Formula:
        return _NORMALISE

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x, *vectors = inputs
        return [x.shape, *(along_axis(vector, x, self.axis) for vector in vectors)]

    def infer(self, x: Spec, mean: Spec, factor: Spec, offset: Spec) -> Spec:
        return self.result(x, mean, factor, offset)


class BatchNormForwardTraining(BatchStatistics, kind="BatchNormForwardTraining", public=True):
    """Gives the result, the new running mean and variance, and the batch's mean and variance.

    A pass splits it into `BatchStatistics` and `Normalise`, which fuses with the ops that follow.
    """

    def output_count(self) -> int:
        return 5

    def infer(
        self, x: Spec, mean: Spec, variance: Spec, scale: Spec | None = None, shift: Spec | None = None
    ) -> list[Spec]:
        return [Spec(x.dtype, x.shape), *super().infer(x, mean, variance, scale, shift)[2:]]

    def lower(
        self, site: Site, x: Array, mean: Array, variance: Array, scale: Array | None = None, shift: Array | None = None
    ) -> list[Array]:
        factor, offset, *statistics = super().lower(site, x, mean, variance, scale, shift)
        x = self.pixels(site.planner, x)
        out, rows = self.pixel_output(site, x)
        apply(site.planner, _NORMALISE, [x, statistics[2], factor, offset], rows)
        return [out, *statistics]


class BatchNormTrainingBackward(TrainingBatchNorm, kind="BatchNormTrainingBackward", public=True):
    """Gives the gradients of the input, the scale and the shift. `mean` and `variance` are the batch's."""

    def output_count(self) -> int:
        return 3

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        return [*[common_rank(ranks[:2])] * 2, *[1] * (len(ranks) - 2)]

    def infer(self, x: Spec, dy: Spec, mean: Spec, variance: Spec, scale: Spec | None = None) -> list[Spec]:
        vector = self.vector_spec(x, mean=mean, variance=variance, scale=scale)
        check_upstream(dy, x)
        return [Spec(x.dtype, x.shape), vector, vector]

    def lower(
        self, site: Site, x: Array, dy: Array, mean: Array, variance: Array, scale: Array | None = None
    ) -> list[Array]:
        planner = site.planner
        x = self.pixels(planner, x)
        dy = self.pixels(planner, dy)
        mean = with_rows(planner, mean)
        factor, slope, offset, dscale, dshift = (planner.empty(mean.shape, x.dtype) for _ in range(5))
        _finish_sums(
            planner,
            planner.kernel(kernels.gradient_coefficients, x.dtype, self.like_torch),
            _channel_sums(planner, x, mean, dy),
            spread=variance,
            scale=scale or _repeated(1, mean),
            factor=factor,
            slope=slope,
            offset=offset,
            dscale=dscale,
            dshift=dshift,
            epsilon=Array.of(np.array(self.epsilon, FLOAT64)),
            pixels=x.shape[0],
        )
        dx, rows = self.pixel_output(site, x)
        apply(planner, _INPUT_GRADIENT, [x, mean, slope, offset, dy, factor], rows)
        return [dx, dscale, dshift]


def _repeated(number: float, like: Array) -> Array:
    return Array.of(np.array(number, like.dtype)).broadcast(like.shape)


def _channel_sums(planner: Planner, x: Array, origin: Array, dy: Array | None = None) -> Array:
    """[part, 2, channel]: the sums of each part of the pixels."""
    pixels, channels = x.shape
    lanes = planner.target.lanes(FLOAT64)
    parts = ceil_div(pixels, kernels.PART_PIXELS)
    sums = planner.empty((parts, 2, round_up(channels, lanes)), FLOAT64)
    each = planner.share(parts, 2 * kernels.PART_PIXELS * ceil_div(typical(channels), lanes))
    sources = {"x": x} if dy is None else {"x": x, "dy": dy}
    kernel = planner.kernel(kernels.channel_sums, x.dtype, dy is not None)
    planner.call(kernel, ceil_div(parts, each), origin=origin, sums=sums, each=each, **sources)
    return sums


def _finish_sums(planner: Planner, kernel: Kernel, sums: Array, **arguments: Any) -> None:
    """Run a kernel that adds up the parts of each vector of channels."""
    parts, _, channels = sums.shape
    lanes = planner.target.lanes(FLOAT64)
    # The divisions and roots of one vector take about 100 cycles.
    each = lanes * planner.share(channels // lanes, 4 * typical(parts) + 100)
    planner.call(kernel, ceil_div(channels, each), sums=sums, each=each, **arguments)
