"""The ops behind `im2col` and `col2im`."""

import math

import numpy as np

from tilewright.convolution.planes.unfolding import unfold_patches
from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.layers.padding import OverWindows
from tilewright.ops.attributes import Ints
from tilewright.ops.operator import Site, Spec
from tilewright.ops.sampling.blocks import Col2Im
from tilewright.runtime.array import Array


class Unfold(OverWindows, kind="Unfold"):
    """x[batch, channel, *position] as its patches, [batch, (channel, *tap), (*position)]."""

    def infer(self, x: Spec) -> Spec:
        window = self.window(x.shape[2:])
        return Spec(x.dtype, (x.shape[0], x.shape[1] * math.prod(self.taps), math.prod(window.out_size)))

    def lower(self, site: Site, x: Array) -> Array:
        out = site.output()
        unfold_patches(site.planner, x, self.window(x.shape[2:]), out)
        return out


class Fold(OverWindows, kind="Fold"):
    """The transpose of `Unfold`, into images of the given `size`."""

    size: Ints

    def infer(self, columns: Spec) -> Spec:
        window = self.window(self.size)
        batch, rows, positions = columns.shape
        taps = math.prod(self.taps)
        if rows % taps:
            raise InvalidArgumentError(
                f"columns has {rows} rows, which is no multiple of the {taps} taps of {self.taps}."
            )
        if positions != math.prod(window.out_size):
            raise InvalidArgumentError(
                f"columns has {positions} positions, but a kernel of {self.taps} takes {window.out_size} "
                f"of them in an output of size {self.size}."
            )
        return Spec(columns.dtype, (batch, rows // taps, *self.size))

    def lower(self, site: Site, columns: Array) -> Array:
        window = self.window(self.size)
        col2im = Col2Im(strides=window.strides, dilations=window.dilations, pads=window.padding + window.end_padding)
        return col2im.lower(site, columns, *(Array.of(np.array(sizes, INT64)) for sizes in (self.size, self.taps)))
