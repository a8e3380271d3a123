"""The arguments that tell `direct`, `im2col` and `pruned` where each window lies."""

import math
from typing import Any

import numpy as np

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.problem import Problem
from tilewright.convolution.shared_tables import shared_table
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner


def windows_record(planner: Planner, problem: Problem, operands: Operands) -> dict[str, Any]:
    """The fields of a kernel's `Windows`."""
    window = problem.window
    x = operands.x
    taps_lie_end_to_end = x.strides[-2] == problem.channels and window.dilations[-1] == 1
    reaches = _reaches(window.taps, window.dilations)
    return {
        "x": x,
        "padding_pixel": operands.padding_pixel(planner, problem.channels),
        "window": window.arguments(),
        # A phase of a transposed convolution may have no taps, and NumPy gives an empty array strides of zero.
        "reaches": Array.of(reaches).restrided(reaches.shape, (window.rank, 1)),
        "run": max(1, window.taps[-1]) if taps_lie_end_to_end else 1,
        "channels": problem.channels,
    }


@shared_table
def _reaches(taps: Shape, dilations: Shape) -> np.ndarray:
    """[tap, axis]: how far each tap lies from the first."""
    return np.ascontiguousarray(np.indices(taps, np.int64).reshape(len(taps), math.prod(taps)).T * dilations)
