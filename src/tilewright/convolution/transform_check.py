"""The arguments with which Winograd and FFT check themselves, and the call that ends such a layer."""

import math
from typing import Any

import numpy as np

from tilewright.convolution.algorithm import Operands
from tilewright.kernels.convolution.transform_check import MARGIN_COLUMNS, MEANS, check_margins, measure_weights
from tilewright.routines.elementwise import with_rows
from tilewright.routines.formats.plain import plain
from tilewright.routines.packing import packed
from tilewright.routines.tiling import MANY_ROWS, choose_tiling
from tilewright.routines.weight_facts import is_known
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div


def repair_panels(planner: Planner, weights: Array, width: int) -> Array:
    """The plain panels of `DirectSums`, for a kernel whose own panels have this width.

    Known weights get the panels of `direct`, so that a layer keeps only one set for all its algorithms.
    """
    if is_known(weights):
        width = choose_tiling(planner.target, plain(weights.dtype), MANY_ROWS, weights.shape[-1]).width
    return packed(planner, weights, width)


def weight_sizes(planner: Planner, weights: Array, panels: Array) -> Array:
    """The table of `measure_weights`, for weights[group, *taps, channel, column] that are packed as `panels`."""
    groups, *kernel_size, channels, filters = weights.shape
    taps = math.prod(kernel_size)

    def measure(planner: Planner, out: Array) -> None:
        each = planner.share(groups * channels, taps * (10 + filters // 2))
        planner.call(
            planner.kernel(measure_weights, out.dtype),
            ceil_div(groups * channels, each),
            panels=panels.view((*panels.shape[:2], taps, channels, panels.shape[-1])),
            out=out,
            filters=filters,
            each=each,
        )

    return planner.prepare(panels, "sizes", (groups, MEANS + taps, channels), measure)


def margin_record(planner: Planner, operands: Operands, tasks: int) -> dict[str, Any]:
    """The fields of a kernel's `LayerMargin`."""
    dtype = operands.x.dtype
    margins = planner.empty((tasks, MARGIN_COLUMNS), dtype)
    if operands.bias is None:
        return {"margins": margins, "bias": Array.of(np.zeros(planner.target.lanes(dtype), dtype)), "bias_step": 0}
    return {"margins": margins, "bias": with_rows(planner, operands.bias), "bias_step": 1}


def check_layer(planner: Planner, margin: dict[str, Any]) -> None:
    """After a transform's call, stop the run if its outputs cancelled. A repeated run has no such check."""
    margins = margin["margins"]
    if planner.optimistic:
        planner.call(planner.kernel(check_margins, margins.dtype), 1, margins=margins)
