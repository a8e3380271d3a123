"""Ops that read an image at places that come with the data. They keep the channels innermost."""

import math
from typing import Literal

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.jit import FLOAT64
from tilewright.kernels.sampling.point_sampling import LONGEST_AXIS, TAPS, Sampling, grid_sample
from tilewright.kernels.sampling.roi_align import roi_align
from tilewright.ops.checks import ANY, FLOATS, INTEGERS, common_type
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import reshaped, with_rows
from tilewright.routines.reduce import converted
from tilewright.runtime.array import Array, channels_last
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

# The code of a blend grows with its pixels. This allows cubic sampling of volumes.
_MOST_CORNERS = 64
# A task is at least one bin, and Ctrl-C is seen only between tasks.
_MOST_SAMPLES = 1024


class GridSample(Operator, kind="GridSample"):
    """Samples an image at the points of a grid. A coordinate that is NaN counts as minus infinity."""

    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def infer(self, x: Spec, grid: Spec) -> Spec:
        common_type(FLOATS, grid)
        check_image(x, self.mode)
        if grid.rank != x.rank or grid.shape[0] != x.shape[0] or grid.shape[-1] != x.rank - 2:
            raise InvalidArgumentError(
                f"the grid has shape {grid.shape}, but an input of shape {x.shape} needs one of rank {x.rank}, "
                f"with the same batch and a last axis of {x.rank - 2}."
            )
        return Spec(common_type(ANY, x), (*x.shape[:2], *grid.shape[1:-1]))

    def lower(self, site: Site, x: Array, grid: Array) -> Array:
        planner = site.planner
        order = channels_last(x.rank)
        shape = site.specs[0].shape
        dtype = x.dtype if x.dtype.kind == "f" else FLOAT64
        rank = x.rank - 2
        out = site.output(order) if dtype == x.dtype else planner.empty(shape, dtype, order)
        batch = shape[0]
        points = math.prod(shape[2:])
        channels = shape[1]
        cycles = TAPS[self.mode] ** rank * (4 + typical(channels) / planner.target.lanes(dtype))
        each = planner.share(batch * points, cycles)
        planner.call(
            planner.kernel(grid_sample, dtype, rank, Sampling(self.mode, self.padding_mode, self.align_corners)),
            ceil_div(batch * points, each),
            x=with_rows(planner, converted(planner, x, dtype).transposed(order)),
            grid=reshaped(planner, converted(planner, grid, dtype), (grid.shape[0], points, rank)),
            out=out.transposed(order).view((batch, points, channels)),
            each=each,
        )
        return converted(planner, out, x.dtype)


class RoiAlign(Operator, kind="RoiAlign"):
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"
    mode: Literal["avg", "max"] = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0

    def infer(self, x: Spec, regions: Spec, images: Spec) -> Spec:
        common_type(INTEGERS, images)
        check_image(x, "linear")
        if x.rank != 4 or images.rank != 1 or regions.shape != (images.shape[0], 4):
            raise InvalidArgumentError(
                f"its inputs have the shapes {x.shape}, {regions.shape} and {images.shape}, "
                "but need (batch, channels, height, width), (regions, 4) and (regions,)."
            )
        bins = (self.output_height, self.output_width)
        if min(bins) < 1 or not 0 <= self.sampling_ratio <= _MOST_SAMPLES:
            raise InvalidArgumentError(
                f"it has {bins} bins and a sampling_ratio of {self.sampling_ratio}, "
                f"but needs at least one bin, and a ratio from 0 to {_MOST_SAMPLES}."
            )
        return Spec(common_type(FLOATS, x, regions), (images.shape[0], x.shape[1], *bins))

    def lower(self, site: Site, x: Array, regions: Array, images: Array) -> Array:
        planner = site.planner
        order = channels_last(4)
        out = site.output(order)
        half_pixel = self.coordinate_transformation_mode == "half_pixel"
        region_bins = self.output_height * self.output_width
        bins = regions.shape[0] * region_bins
        # Without a ratio, there is a sample for each pixel of a region, which may be the whole image.
        samples = self.sampling_ratio**2 or ceil_div(typical(x.shape[2]) * typical(x.shape[3]), region_bins)
        each = planner.share(bins, samples * (40 + 4 * typical(x.shape[1]) / planner.target.lanes(x.dtype)))
        planner.call(
            planner.kernel(roi_align, x.dtype, images.dtype, half_pixel, self.mode == "max"),
            ceil_div(bins, each),
            x=with_rows(planner, x.transposed(order)),
            out=out.transposed(order),
            regions=regions,
            images=images,
            scale=Array.of(np.array(self.spatial_scale, x.dtype)),
            ratio=self.sampling_ratio,
            each=each,
        )
        return out


def check_image(x: Spec, mode: str) -> None:
    """Refuse an input that cannot be sampled in this mode."""
    if x.rank < 3 or 0 in x.shape[2:]:
        raise InvalidArgumentError(
            f"the input has shape {x.shape}, but needs a batch, channels and at least one pixel."
        )
    if TAPS[mode] ** (x.rank - 2) > _MOST_CORNERS or any(size > LONGEST_AXIS for size in x.shape[2:]):
        raise UnsupportedError(
            f"the input has shape {x.shape}, but a point may blend at most {_MOST_CORNERS} pixels, "
            f"and an axis may have at most {LONGEST_AXIS:,}."
        )
