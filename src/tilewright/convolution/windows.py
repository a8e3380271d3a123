"""The arguments that tell `direct`, `im2col` and `pruned` where each window lies."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.problem import Problem
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner


def windows_record(planner: Planner, problem: Problem, operands: Operands) -> dict[str, Any]:
    """The fields of a kernel's `Windows`."""
    window = problem.window
    x = operands.x
    taps_lie_end_to_end = x.strides[-2] == problem.channels and window.dilations[-1] == 1
    return {
        "x": x,
        "padding_pixel": operands.padding_pixel(planner, problem.channels),
        "window": window.arguments(),
        "reaches": _reaches(window.taps, window.dilations),
        "run": max(1, window.taps[-1]) if taps_lie_end_to_end else 1,
        "channels": problem.channels,
    }


@lru_cache(maxsize=64)
def _reaches(taps: Shape, dilations: Shape) -> Array:
    """[tap, axis]: how far each tap lies from the first."""
    table = np.ascontiguousarray(np.indices(taps, np.int64).reshape(len(taps), math.prod(taps)).T * dilations)
    # A phase of a transposed convolution may have no taps, and NumPy gives an empty array strides of zero.
    return Array.of(table).restrided(table.shape, (table.shape[1], 1))
