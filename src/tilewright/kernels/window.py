"""The arguments that say how a window slides, which convolutions and pools share."""

from collections.abc import Sequence

from tilewright.jit import Builder, Index, Value
from tilewright.kernels.loops import dot


class Sliding:
    """Output position o of an axis reads the inputs o * stride - padding + tap * dilation, for taps below `taps`."""

    def __init__(self, k: Builder, rank: int) -> None:
        self.taps, self.strides = k.sizes("taps", rank), k.sizes("strides", rank)
        self.dilations, self.padding = k.sizes("dilations", rank), k.sizes("padding", rank)
        self.out_size = k.sizes("out_size", rank)

    def corner(self, position: Sequence[Index]) -> list[Value]:
        """The input position of the first tap."""
        return [stride * place - padding for place, stride, padding in zip(position, self.strides, self.padding)]

    def reach(self, tap: Sequence[Index]) -> list[Value]:
        """How far a tap is from the first."""
        return [dilation * place for place, dilation in zip(tap, self.dilations)]


class RowMap:
    """Says which row of the output a pixel goes to. It lets a transposed convolution interleave its phases."""

    def __init__(self, k: Builder, rank: int) -> None:
        self.first, self.steps = k.size("first_row"), k.sizes("row_steps", rank + 1)

    def row(self, pixel: Sequence[Index]) -> Value:
        """The row of (image, *position)."""
        return self.first + dot(pixel, self.steps)


def inside(position: Sequence[Value], size: Sequence[Index]) -> Value:
    """Whether a position is in the input, and not in its padding."""
    result = position[0].within(size[0])
    for place, limit in zip(position[1:], size[1:]):
        result &= place.within(limit)
    return result
