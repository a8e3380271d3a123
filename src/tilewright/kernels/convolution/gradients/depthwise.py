"""The weights' gradient of a layer with many small groups, which lie along the vector."""

from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, Value, View
from tilewright.kernels.convolution.gradients.blocks import pixel_blocks
from tilewright.kernels.loops import nest, runs, walk
from tilewright.kernels.window import Sliding, inside


class TapTile(NamedTuple):
    """The sums that stay in registers: some taps of one line of the window, by some vectors of groups."""

    taps: int
    vectors: int
    shared: int
    """How many of the last taps lie on pixels that are the next window's first. Those stay in registers too."""


class _Line(NamedTuple):
    """Neighbouring output pixels of one line."""

    x: View
    """Their image, as [*position, group]."""
    corner: list[Value]
    """Where the first pixel's first tap lies in `x`."""
    dy: View
    """[pixel, group]"""
    pixels: Value


def depthwise_gradient(k: Builder, dtype: np.dtype, rank: int, tile: TapTile) -> None:
    """out[part, o, c, line of taps, tap, g] = the sum over the part's pixels of dy[o, pixel, g] * x[c, its window, g].

    A task takes one part, and one pair of a group's filter o and channel c.
    `zeros` is read in place of a pixel outside `x`.
    """
    x = k.tensor("x", dtype, rank + 3)
    dy = k.tensor("dy", dtype, 3)
    zeros = k.tensor("zeros", dtype, 1)
    window = k.record("window", Sliding, rank)
    out = k.tensor("out", dtype, 6)
    most_pixels = k.size("most_pixels")

    parts, _, _, tap_lines, taps, groups = out.shape
    part, filter, channel = k.unravel(k.task, out.shape[:3])
    own = out[part, filter, channel]
    lanes = k.target.lanes(dtype)
    with nest(k, (tap_lines, taps)) as index, k.loop(0, groups, lanes) as group:
        own.store(*index, group, value=k.zeros(dtype), count=groups - group)

    whole = groups - groups % (tile.vectors * lanes)
    with (
        pixel_blocks(k, part, parts, dy.shape[1], most_pixels) as block,
        runs(k, block.start, block.stop, (x.shape[1], *window.out_size)) as ((image, *position), first, length),
    ):
        line = _Line(x[channel, image], window.corner(position), dy[filter].shifted(first), length)
        with k.loop(0, whole, tile.vectors * lanes) as group:
            _add_strip(k, window, line, zeros, tile, own, group, None)
        with k.loop(whole, groups, lanes) as group:
            _add_strip(k, window, line, zeros, tile._replace(vectors=1), own, group, groups - group)


def _add_strip(
    k: Builder,
    window: Sliding,
    line: _Line,
    zeros: View,
    tile: TapTile,
    out: View,
    group: Value,
    count: Value | None,
) -> None:
    """Add a line's products to out[line of taps, tap, group:], for one tile's width. Its `dy` stays in L1 meanwhile."""
    x = line.x.moved(group)
    dy = line.dy.shifted(0, group)
    lanes = k.target.lanes(out.dtype)
    tap_lines, taps, _ = out.shape
    pixel_step = x.strides[-2] * window.strides[-1]
    with (
        walk(k, k.index(0), k.index(tap_lines), window.taps[:-1]) as (outer_taps, tap_line),
        k.loop(0, taps, tile.taps) as first,
    ):
        *outer, left = (start + reach for start, reach in zip(line.corner, window.reach([*outer_taps, first])))
        width = k.select(inside(outer, x.shape), x.shape[-2], 0) if outer else x.shape[-2]
        under_taps = x[tuple(outer)].shifted(left)
        # The first line of taps fetches the next line of `dy`, and the others the lines that they will lie on next.
        next_x = under_taps.moved(x.strides[-3] * window.strides[-2] if outer else 0)
        ahead = dy.shifted(line.pixels).where(tap_line.equals(0), next_x)
        ahead = ahead.restrided(dy.shape, (k.select(tap_line.equals(0), dy.strides[0], pixel_step), 1))

        def under(pixel: Index, tap: int) -> list[Value]:
            reach = pixel * window.strides[-1] + tap * window.dilations[-1]
            source = under_taps[reach].where((left + reach).within(width), zeros)
            return [source.vector(j * lanes, count=count) for j in range(tile.vectors)]

        sums = [[k.variable(k.zeros(out.dtype)) for _ in range(tile.vectors)] for _ in range(tile.taps)]
        kept = [[k.variable(vector) for vector in under(0, tap)] for tap in range(tile.shared)]
        step = tile.taps - tile.shared
        with k.loop(line.pixels, is_hot=True) as pixel:
            upstream = [dy.vector(pixel, j * lanes, count=count) for j in range(tile.vectors)]
            for skip in range(0, tile.vectors * lanes, k.target.line_bytes // out.dtype.itemsize):
                ahead.prefetch(pixel, skip)
            for tap, totals in enumerate(sums):
                vectors = [each.value for each in kept[tap]] if tap < tile.shared else under(pixel, tap)
                for total, vector, factor in zip(totals, vectors, upstream):
                    total.value = k.fma(vector, factor, total.value)
                # In the next window, this pixel lies under an earlier tap.
                if tap >= step:
                    for variable, vector in zip(kept[tap - step], vectors):
                        variable.value = vector

        for tap, totals in enumerate(sums):
            with k.when(first + tap < taps):
                for j, total in enumerate(totals):
                    place = (tap_line, first + tap, group + j * lanes)
                    out.store(*place, value=out.vector(*place, count=count) + total.value, count=count)
