"""A convolution as the selector sees it: its sizes, its types, and what is known about its weights."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.convolution.geometry import Window
from tilewright.jit import FLOAT32
from tilewright.routines.formats.base import InputQuantisation, NumberFormat
from tilewright.routines.formats.plain import plain
from tilewright.runtime.array import Shape
from tilewright.sizes.size import typical
from tilewright.support.forking import cached_property


class Sparsity(NamedTuple):
    """How many of a layer's weights are not zero."""

    size: int
    blocks: Shape
    """The blocks of 1, 2 and 4 neighbouring output channels that hold such a weight."""

    @property
    def zeros(self) -> float:
        return 1 - self.blocks[0] / self.size if self.size else 0.0


@dataclass(frozen=True)
class Problem:
    """A convolution, apart from its data and layout. The channel counts are those of one group."""

    dtype: np.dtype
    """The element type of the input."""
    batch: int
    groups: int
    channels: int
    out_channels: int
    window: Window
    interleaved: bool = False
    """Whether this is one phase of a transposed convolution, whose pixels lie between those of the others."""
    sparsity: Sparsity | None = None
    """The counts of non-zero weights. Known only for constant weights that have zeros."""
    input_zeros: float | None = None
    """The share of zeros to expect in the input, from the op that made it. None if nothing is known."""
    quantisation: InputQuantisation | None = None
    has_constant_weights: bool = True
    """Whether the weights are packed once, and not in every run."""
    has_open_depth: bool = False
    """Whether the number of products in a sum is known only in the run, though `typical` has put a number for it."""
    has_open_out_channels: bool = False
    """Whether the number of output channels is known only in the run."""
    is_matmul: bool = False
    """Whether the problem is a MatMul, posed as a convolution of one tap whose pixels are the rows."""
    is_weights_gradient: bool = False
    """Whether what is wanted is the gradient of this convolution's weights, which has algorithms of its own."""
    is_input_gradient: bool = False
    """Whether this convolution computes the gradient of another's input."""
    offered_formats: tuple[NumberFormat, ...] = ()
    """The number formats that suit the problem, beside the plain one. The selector tries each."""
    chosen_format: NumberFormat | None = None
    """None for the plain format."""

    @cached_property
    def pixels(self) -> int:
        return self.batch * math.prod(self.window.out_size)

    @cached_property
    def depth(self) -> int:
        """The products in one sum."""
        return self.channels * math.prod(self.window.taps)

    @property
    def float_type(self) -> np.dtype:
        """The float type in which products are computed, where they are not computed in integers."""
        return FLOAT32 if self.quantisation else self.dtype

    @cached_property
    def number_format(self) -> NumberFormat:
        return self.chosen_format or plain(self.float_type)

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.groups * self.out_channels * self.depth

    @property
    def weight_bytes(self) -> int:
        return self.number_format.weight_bytes(self.groups * self.out_channels * self.depth)

    @property
    def input_bytes(self) -> int:
        return self.batch * math.prod(self.window.size) * self.groups * self.channels * self.dtype.itemsize

    @property
    def output_bytes(self) -> int:
        """The size of the result. A quantised layer's result is taken to be requantised to bytes."""
        return self.pixels * self.groups * self.out_channels * self.dtype.itemsize

    @property
    def data_bytes(self) -> int:
        return self.input_bytes + self.output_bytes

    def typical(self) -> "Problem":
        """The problem at the representative of its class of sizes."""
        batch, groups, channels, out_channels = typical((self.batch, self.groups, self.channels, self.out_channels))
        return replace(
            self, batch=batch, groups=groups, channels=channels, out_channels=out_channels, window=self.window.typical()
        )
