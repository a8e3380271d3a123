"""Depthwise convolution, and groups of few channels: a vector holds the channels of one or more groups.

A tile is a few neighbouring pixels of one line. Their windows overlap, so each input vector is loaded once and meets
several weights.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, Value, View
from tilewright.kernels.epilogue import Epilogue, Output
from tilewright.kernels.loops import dot, nest, pieces, product, share, walk
from tilewright.kernels.window import RowMap, Sliding, inside

PIXELS = 8
"""Two units with a latency of four cycles need eight sums."""
RUN = 7
"""The taps of a line whose weights are in registers together: 8 sums + 7 weights + 1 input = 16."""


class Stencil(NamedTuple):
    """The options of a depthwise kernel. `taps`, `stride` and `dilation` are those of the last axis."""

    dtype: np.dtype
    rank: int
    taps: int
    stride: int
    dilation: int
    group: tuple[int, int] | None
    """The input and output channels of a group, if whole groups fit in a vector."""
    ragged: bool
    """Whether some vectors are only partly used."""
    epilogue: Epilogue = Epilogue()


Line = Callable[[list[Value]], View]
"""Gives the pixels of the input's line at a position on the other spatial axes."""


class Depthwise:
    """Declares a depthwise layer's arguments, but for its input and output, and computes tiles of it."""

    def __init__(self, k: Builder, stencil: Stencil) -> None:
        self.k, self.stencil, self.lanes = k, stencil, k.target.lanes(stencil.dtype)
        self.window = Sliding(k, stencil.rank)
        self.groups, self.channels, self.out_channels = k.size("groups"), k.size("channels"), k.size("out_channels")
        self._width = self.lanes // max(stencil.group) * stencil.group[1] if stencil.group else self.lanes
        weights = k.tensor("stencil", stencil.dtype, 5)
        self._weights = weights.restrided(weights.shape, (*weights.strides[:3], self._width, 1))
        """[vector, line of taps, channel, tap, lane]"""
        self.tiles = pieces(self.window.out_size[-1], PIXELS)

    def tile(self, line: Line, size: Sequence[Index], at: Sequence[Value], write: Callable[..., None]) -> None:
        """Compute the pixels from `at` on, for an input of `size`. `write(step, channel, sums, count)` stores them."""
        k, window, stencil = self.k, self.window, self.stencil
        *corner, left = window.corner(at)
        with k.loop(self._weights.shape[0]) as vector:
            first_in, count_in, first_out, count_out = self._channels(vector)
            sums = [k.variable(k.zeros(stencil.dtype)) for _ in range(PIXELS)]

            def add_run(pixels: View, weights: View, column: Value, taps: int, read: Callable[[View], Value]) -> None:
                count = None if self._width == self.lanes else k.index(self._width)
                factors = [weights.vector(tap, 0, count=count) for tap in range(taps)]
                uses: dict[int, list[tuple[int, int]]] = {}
                for step in range(PIXELS):
                    for tap in range(taps):
                        uses.setdefault(step * stencil.stride + tap * stencil.dilation, []).append((step, tap))
                for reach in sorted(uses):
                    # The branch goes the same way for every channel, so it is predicted, and padding costs nothing.
                    with k.when((column + reach).within(size[-1])):
                        value = read(pixels[column + reach])
                        for step, tap in uses[reach]:
                            sums[step].value = k.fma(value, factors[tap], sums[step].value)

            def add_line(pixels: View, weights: View, read: Callable[[View], Value]) -> None:
                runs, rest = divmod(stencil.taps, RUN)
                if runs:
                    with k.loop(0, runs * RUN, RUN) as tap:
                        add_run(pixels, weights.shifted(tap), left + tap * stencil.dilation, RUN, read)
                if rest:
                    add_run(pixels, weights.shifted(runs * RUN), left + runs * RUN * stencil.dilation, rest, read)

            with nest(k, window.taps[:-1]) as taps:
                position = [first + reach for first, reach in zip(corner, window.reach(taps))]
                weights = self._weights[vector, _flat(taps, window.taps[:-1])]
                with k.when(inside([*position, k.index(0)], [*size[:-1], 1])):
                    pixels = line(position).shifted(0, first_in)
                    if stencil.group is None:
                        with k.loop(self.channels) as c:
                            add_line(pixels, weights[c], lambda pixel: pixel.broadcast(c))
                    else:
                        for channel in range(stencil.group[0]):
                            add_line(pixels, weights[channel], self._spread(channel, count_in))
            for step, total in enumerate(sums):
                with k.when(at[-1] + step < window.out_size[-1]):
                    write(step, first_out, total.value, count_out)

    def _channels(self, vector: Value) -> tuple[Value, Value | None, Value, Value | None]:
        """The first input channel of a vector and how many it loads, and the same for the outputs that it stores."""
        k, stencil = self.k, self.stencil
        if stencil.group is None:
            group, part = k.unravel(vector, (0, pieces(self.out_channels, self.lanes)))
            count = self.out_channels - part * self.lanes if stencil.ragged else None
            return group * self.channels, None, group * self.out_channels + part * self.lanes, count
        most = self.lanes // max(stencil.group)
        groups = k.minimum(self.groups - vector * most, most) if stencil.ragged else k.index(most)
        count_in, count_out = (
            groups * size if stencil.ragged or most * size < self.lanes else None for size in stencil.group
        )
        return vector * (most * stencil.group[0]), count_in, vector * self._width, count_out

    def _spread(self, channel: int, count: Value | None) -> Callable[[View], Value]:
        """Reads this channel of each group into all the lanes of that group's outputs."""
        assert self.stencil.group is not None
        inputs, outputs = self.stencil.group
        order = [min(lane // outputs * inputs + channel, self.lanes - 1) for lane in range(self.lanes)]
        return lambda pixel: pixel.vector(0, count=count).shuffle(order)


def depthwise(k: Builder, stencil: Stencil) -> None:
    """out = epilogue(the convolution of the channels-last `x`). A task takes `each` tiles."""
    x, out = k.tensor("x", stencil.dtype, stencil.rank + 2), k.record("out", Output, stencil.dtype, stencil.epilogue)
    layer, rows, each = Depthwise(k, stencil), RowMap(k, stencil.rank), k.size("each")
    grid = (x.shape[0], *layer.window.out_size[:-1], layer.tiles)
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((image, *outer, tile), _):
        at = [*outer, tile * PIXELS]
        first = rows.row([image, *at])
        layer.tile(
            lambda position: x[(image, *position)],
            x.shape[1:-1],
            at,
            lambda step, *rest: out.write(first + step * rows.steps[-1], *rest),
        )


def _flat(index: Sequence[Value], shape: Sequence[Index]) -> Index:
    return dot(index, [product(shape[axis + 1 :]) for axis in range(len(shape))])
