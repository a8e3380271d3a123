"""Receptive fields: how far from a tile's edge one op's results differ from the whole image's, along one axis."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tilewright.kernels.sampling.positions import Filter
from tilewright.ops.sampling.positions import Stretch, taps
from tilewright.sizes.rounding import ceil_div


class Track(NamedTuple):
    """One axis of the array, as it appears in a tensor.

    In a tile that starts at pixel s, element j of the tensor stands for element j + s / step of the whole one. The
    two are equal, but for the `before` elements next to a cut at the start, and the `after` next to one at the end.
    """

    axis: int
    step: Fraction = Fraction(1)
    before: int = 0
    after: int = 0


@dataclass(frozen=True)
class WindowMap:
    """Output j reads `span` inputs from j * stride - padding on."""

    stride: int = 1
    span: int = 1
    padding: int = 0
    mirrored: int = 0
    """How many elements at either end the padding copies."""

    def follow(self, track: Track, size: int, out_size: int) -> Track:
        before = ceil_div(track.before + self.padding, self.stride)
        after = out_size - ceil_div(size - track.after + self.padding - self.span + 1, self.stride)
        return Track(track.axis, track.step * self.stride, max(before, 0), max(after, 0))


@dataclass(frozen=True)
class TransposedWindowMap:
    """Input i adds to `span` outputs from i * stride - padding on."""

    stride: int
    span: int
    padding: int = 0

    def follow(self, track: Track, size: int, out_size: int) -> Track:
        before = (track.before - 1) * self.stride - self.padding + self.span
        after = out_size - ((size - track.after) * self.stride - self.padding)
        return Track(track.axis, track.step / self.stride, max(before, 0), max(after, 0))


@dataclass(frozen=True)
class ResizeMap:
    """A resize by `scale`, whose filter is the same at every multiple of the scale's denominator."""

    how: Filter
    scale: Fraction

    def follow(self, track: Track, size: int, out_size: int) -> Track:
        """The output's track, from the op's table of taps for a short tile with the same remainder and wide margins."""
        over = self.scale.numerator
        under = self.scale.denominator
        # No filter reaches farther than 3 * `under` inputs.
        periods = ceil_div(track.before + track.after, under) + 8
        margin = periods * under
        out_margin = periods * over
        short = margin + size % under
        out_short = out_margin + out_size - size // under * over
        table = taps(self.how, Stretch(short + 2 * margin, out_short + 2 * out_margin, over, under))
        positions = table.positions[:, out_margin : out_margin + out_short] - margin
        before = np.count_nonzero(positions.min(0) < track.before)
        after = np.count_nonzero(positions.max(0) >= short - track.after)
        return Track(track.axis, track.step / self.scale, int(before), int(after))


AxisMap = WindowMap | TransposedWindowMap | ResizeMap
