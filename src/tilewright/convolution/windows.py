"""The arguments that tell `direct` and `im2col` where each window lies."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.convolution.geometry import Problem
from tilewright.runtime.array import Array, Shape


def window_arguments(problem: Problem, x: Array, zeros: Array) -> dict[str, Any]:
    """What a kernel's `Windows` declares."""
    window = problem.window
    joins = x.strides[-2] == problem.channels and window.dilations[-1] == 1
    return {
        "x": x,
        "zeros": zeros,
        "offsets": _offsets(window.taps, window.dilations, x.strides[1:-1]),
        "run": max(1, window.taps[-1] * joins),
        "channels": problem.channels,
        **window.arguments(),
    }


@lru_cache(maxsize=64)
def _offsets(taps: Shape, dilations: Shape, strides: Shape) -> Array:
    reach = np.indices(taps, np.int64).reshape(len(taps), math.prod(taps)).T * dilations
    table = np.ascontiguousarray(np.column_stack([reach @ strides, reach]))
    # A phase of a transposed convolution may have no taps, and NumPy gives an empty array strides of zero.
    return Array.of(table).restrided(table.shape, (table.shape[1], 1))
