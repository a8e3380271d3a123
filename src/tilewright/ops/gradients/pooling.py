"""The pools' backward kinds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tilewright.convolution.geometry import Window
from tilewright.kernels.reductions.pool_gradient import PoolGradientOptions, pool_gradient
from tilewright.kernels.reductions.reduce import FLOAT32_TERMS, sum_type
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import common_rank, image_order
from tilewright.ops.gradients.checks import check_upstream, stated_shape
from tilewright.ops.operator import Site, Spec
from tilewright.ops.pooling import Averaging, Windowed, locate_maxima, vectors_at_once
from tilewright.routines.elementwise import with_rows
from tilewright.runtime.array import Array, Shape, dense_strides
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical


class PoolBackward(Windowed):
    takes_epilogue = True

    def forward(self, x: Spec, dy: Shape) -> Self:
        """The pool that was run on `x`. If it rounds up, `dy` shows whether it kept a last window of padding."""
        if self.rounding_type == "ceil" and self.pooled(x).shape != dy:
            past_input = replace(self, ceil_past_input=True)
            return past_input if past_input.pooled(x).shape == dy else self
        return self

    def gradient_spec(self, x: Spec, dy: Spec) -> Spec:
        check_upstream(dy, self.forward(x, dy.shape).pooled(x))
        return Spec(x.dtype, x.shape)

    def forward_window(self, site: Site, dy: Array) -> Window:
        x = Spec(dy.dtype, site.specs[0].shape)
        return self.forward(x, dy.shape).window(x.shape)

    def gather(self, site: Site, dy: Array, window: Window, **arguments: Any) -> Array:
        """Give each input pixel its shares of `dy`, by the `arguments` of a max pool or a mean."""
        planner = site.planner
        order = image_order(self.data_format, dy.shape)
        dy = with_rows(planner, dy.transposed(order))
        out = site.output(order, gaps=True)
        channels = dy.shape[-1]
        lanes = planner.target.lanes(dy.dtype)
        pixels = out.size // channels
        overlaps = math.prod(map(ceil_div, window.taps, window.strides))
        each = planner.share(pixels, 10 + overlaps * (2 + typical(channels) / lanes))
        sources = [dy, *(x for x in arguments.values() if isinstance(x, Array))]
        epilogue, output = site.epilogue.transposed(out.shape, order).bind(planner, out.transposed(order), *sources)
        options = PoolGradientOptions(
            dtype=dy.dtype,
            total_type=sum_type(dy.dtype) if overlaps > FLOAT32_TERMS else dy.dtype,
            winner_type=arguments["winners"].dtype if "winners" in arguments else None,
            rank=window.rank,
            vectors=vectors_at_once(channels, lanes),
            ragged=channels % lanes != 0,
            epilogue=epilogue,
        )
        planner.call(
            planner.kernel(pool_gradient, options),
            ceil_div(pixels, each),
            dy=dy,
            window=window.arguments(),
            size=window.size,
            each=each,
            **output,
            **arguments,
        )
        return out


class MaxPoolBackward(PoolBackward, kind="MaxPoolBackward", public=True):
    """Each window's gradient goes to its first maximum, which is found again in the pool's input."""

    dilations: Ints | None = None

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        return [common_rank(ranks)] * len(ranks)

    def infer(self, x: Spec, dy: Spec) -> Spec:
        return self.gradient_spec(x, dy)

    def lower(self, site: Site, x: Array, dy: Array) -> Array:
        window = self.forward_window(site, dy)
        order = image_order(self.data_format, x.shape)
        # Numbers as wide as the data fill the same lanes. They only have to differ inside one window.
        winners = site.planner.empty(dy.transposed(order).shape, np.dtype(f"i{x.dtype.itemsize}"))
        steps = dense_strides(window.size)
        locate_maxima(site.planner, x.transposed(order), window, (0, *steps, 0), winners)
        return self.gather(site, dy, window, winners=winners, steps=steps)


class AvgPoolBackward(Averaging, PoolBackward, kind="AvgPoolBackward", public=True):
    src_shape: Ints | None = None
    """The shape of the pool's input. The second input overrules it."""

    value_inputs = size_inputs = (1,)

    def infer(self, dy: Spec, src_shape: Spec | None = None) -> Spec:
        shape = stated_shape("src_shape", self.src_shape, src_shape, dy.rank)
        return self.gradient_spec(Spec(dy.dtype, shape), dy)

    def lower(self, site: Site, dy: Array, src_shape: Array | None = None) -> Array:
        window = self.forward_window(site, dy)
        count_from, count_to = self.counted(window)
        return self.gather(site, dy, window, count_from=count_from, count_to=count_to)
