"""The arguments that tell `direct`, `im2col` and `pruned` where each window lies, and which windows share a tile."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.geometry import Window
from tilewright.convolution.problem import Problem
from tilewright.convolution.shared_tables import shared_table
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div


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


@shared_table
def pixel_order(window: Window, batch: int, block_count: int, height: int) -> np.ndarray:
    """For each row of each block, the pixel of that block that it takes. The blocks are those of `TaskShare`.

    Pixels of one kind have the same taps on the padding. Each kind fills as many tiles as it can, and the rest follow.
    A tile can then leave those taps out: of a 3x3 kernel's products, 18% lie on the padding of a 7x7 map.
    """
    _, kinds = np.unique(_on_padding(window), axis=0, return_inverse=True)
    pixels = np.arange(batch * kinds.size)
    first_pixels = np.arange(block_count) * ceil_div(pixels.size, height) // block_count * height
    blocks = np.searchsorted(first_pixels, pixels, side="right") - 1
    places = pixels - first_pixels[blocks]
    groups = blocks * kinds.size + np.tile(kinds.ravel(), batch)
    by_group = np.argsort(groups, kind="stable")
    _, starts, counts = np.unique(groups[by_group], return_index=True, return_counts=True)
    is_left_over = np.arange(groups.size) >= np.repeat(starts + counts // height * height, counts)
    return places[by_group[np.lexsort((is_left_over, blocks[by_group]))]].astype(np.int64)


@lru_cache(maxsize=256)
def needed_share(window: Window, height: int) -> float:
    """The share of the taps that the tiles of one image multiply, when its pixels are in that order."""
    pixels = math.prod(window.out_size)
    on_padding = _on_padding(window)[pixel_order(window, 1, 1, height)]
    return 1 - float(np.logical_and.reduceat(on_padding, range(0, pixels, height)).mean())


def _on_padding(window: Window) -> np.ndarray:
    """[pixel, tap]: whether that tap of the pixel's window lies outside the input."""
    pixels = np.indices(window.out_size).reshape(window.rank, -1).T
    positions = (pixels * window.strides - window.padding)[:, None] + _reaches(window.taps, window.dilations)
    outside: np.ndarray = ((positions < 0) | (positions >= window.size)).any(axis=-1)
    return outside
