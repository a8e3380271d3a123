"""Pools: the maximum or the mean of each window."""

import math
from typing import ClassVar, Literal

from tilewright.convolution.geometry import Window, slide
from tilewright.kernels.pool import pool
from tilewright.lowering.elementwise import with_rows
from tilewright.ops.attributes import Ints
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.rules import FLOATS, NUMBERS, AutoPad, DataFormat, common_type, image_order, inverse, permuted
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.memory import ceil_div


class Pool(Operator):
    kernel: Ints
    strides: Ints | None = None
    pads_begin: Ints | None = None
    pads_end: Ints | None = None
    dilations: Ints | None = None
    auto_pad: AutoPad = "none"
    rounding_type: Literal["floor", "ceil"] = "floor"
    data_format: DataFormat = "NXC"

    mode: ClassVar[str]
    kinds: ClassVar[str] = FLOATS

    def window(self, shape: Shape) -> Window:
        size = permuted(shape, image_order(self.data_format, shape))[1:-1]
        ceil = self.rounding_type == "ceil"
        return slide(
            size, self.kernel, self.strides, self.dilations, self.pads_begin, self.pads_end, self.auto_pad, ceil
        )

    def counted(self, window: Window) -> tuple[Shape, Shape]:
        """The input positions, from and to, that count toward a mean's divisor."""
        return (0,) * window.rank, window.size

    def infer(self, x: Spec) -> Spec:
        order = image_order(self.data_format, x.shape)
        shape = (x.shape[0], *self.window(x.shape).out_size, x.shape[order[-1]])
        return Spec(common_type(self.kinds, x), permuted(shape, inverse(order)))

    def lower(self, site: Site, x: Array) -> Array:
        planner, window, order = site.planner, self.window(x.shape), image_order(self.data_format, x.shape)
        x, out = with_rows(planner, x.transposed(order)), site.output(order, gaps=True)
        channels, lanes = x.shape[-1], planner.target.lanes(x.dtype)
        # Each tap's address and test are shared by up to four vectors.
        vectors = next(count for count in (4, 2, 1) if ceil_div(channels, lanes) % count == 0)
        pixels, (count_from, count_to) = out.size // channels, self.counted(window)
        each = planner.share(pixels, math.prod(window.taps) * (2 + channels / lanes))
        planner.call(
            planner.kernel(pool, x.dtype, self.mode, window.rank, vectors, channels % lanes != 0),
            ceil_div(pixels, each),
            x=x,
            out=out.transposed(order),
            each=each,
            count_from=count_from,
            count_to=count_to,
            **window.arguments(),
        )
        return out


class MaxPool(Pool, kind="MaxPool"):
    mode, kinds = "max", NUMBERS


class AvgPool(Pool, kind="AvgPool"):
    exclude_pad: bool

    mode = "mean"

    def counted(self, window: Window) -> tuple[Shape, Shape]:
        if self.exclude_pad:
            return super().counted(window)
        return tuple(-before for before in window.padding), tuple(map(sum, zip(window.size, window.end_padding)))
