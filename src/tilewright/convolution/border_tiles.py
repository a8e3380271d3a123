"""Deals a small map's pixels into tiles whose windows meet the padding alike, so that a tile can leave those taps out.

Of a 3x3 kernel's products, 18% lie on the padding of a 7x7 map, and 9% on that of a 14x14 one.
"""

import math
from functools import lru_cache

import numpy as np

from tilewright.convolution.geometry import Window
from tilewright.convolution.shared_tables import shared_table


@shared_table
def pixel_order(window: Window, batch: int, block: int, height: int) -> np.ndarray:
    """For each row of each block, the pixel of that block that it takes. A tile has `height` rows.

    Pixels of one kind have the same taps on the padding. Each kind fills as many tiles as it can, and the rest follow.
    """
    _, kinds = np.unique(_on_padding(window), axis=0, return_inverse=True)
    blocks, places = np.divmod(np.arange(batch * kinds.size), block)
    groups = blocks * kinds.size + np.tile(kinds.ravel(), batch)
    by_group = np.argsort(groups, kind="stable")
    _, starts, counts = np.unique(groups[by_group], return_index=True, return_counts=True)
    is_left_over = np.arange(groups.size) >= np.repeat(starts + counts // height * height, counts)
    return places[by_group[np.lexsort((is_left_over, blocks[by_group]))]].astype(np.int64)


@lru_cache(maxsize=256)
def needed_share(window: Window, height: int) -> float:
    """The share of the taps that the tiles of one image multiply, when its pixels are in that order."""
    pixels = math.prod(window.out_size)
    on_padding = _on_padding(window)[pixel_order(window, 1, pixels, height)]
    return 1 - float(np.logical_and.reduceat(on_padding, range(0, pixels, height)).mean())


def _on_padding(window: Window) -> np.ndarray:
    """[pixel, tap]: whether that tap of the pixel's window lies outside the input."""
    pixels = np.indices(window.out_size).reshape(window.rank, -1).T
    taps = np.indices(window.taps).reshape(window.rank, -1).T
    positions = (pixels * window.strides - window.padding)[:, None] + taps * window.dilations
    outside: np.ndarray = ((positions < 0) | (positions >= window.size)).any(axis=-1)
    return outside
