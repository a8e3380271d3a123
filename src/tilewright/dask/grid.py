"""Cuts an array into tiles: which pixels each one reads, and which part of its result is kept."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Program
from tilewright.dask.reach import Track
from tilewright.dask.tile_sizes import check_tile_sizes
from tilewright.dask.tracking import Tracking, cut_axes
from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.ops.operator import Spec
from tilewright.sizes.rounding import ceil_div

# The strides of most models divide this, so they take sizes that are multiples of it.
_ROUND_SIZE = 2**8 * 3**2 * 5
# Resize counts in float32, which is exact up to 2**24. A longer axis is tracked at a shorter size, which is this or
# a little more, and has the same remainders.
_LONGEST = 2**19
_PERIOD = 16 * _ROUND_SIZE
# A default tile's largest tensor. A run holds about three times this.
_TENSOR_BYTES = 128 << 20
_MOST_PIXELS = 1 << 20


class TileSpan(NamedTuple):
    """One tile, along one axis."""

    read: range
    """The pixels that the model gets. Any past the end of the array are zeros."""
    keep: range
    """The part of the tile's result that is its own."""


class Grid(NamedTuple):
    """All the tiles of an array. Lists have an entry for the batch, and one for each spatial axis."""

    cuts: list[list[TileSpan]]
    out_axes: list[int]
    out: Spec
    """The result. Its sizes along `out_axes` are those of the cuts."""


def plan_grid(program: Program, given: Spec, stated: Spec | None, tile: Sequence[int] | None) -> Grid:
    """The tiles for an array like `given`. `stated` is the input that the file fixes, if it fixes one."""
    sizes = [given.shape[axis] for axis in cut_axes(given.rank)]
    whole, padding = _track_whole(program, given, stated)
    (output,) = program.outputs
    if output not in whole.tracks:
        raise UnsupportedError("its output does not depend on the pixels.")
    tracks = whole.tracks[output]
    out = whole.specs[output]
    alignments = whole.alignments()
    sides = [1, *(tile or _default_tile(whole))]
    cuts = []
    for size, pad, tracked, track, side, alignment, shortest in zip(
        sizes, padding, whole.sizes, tracks, sides, alignments, whole.shortest()
    ):
        out_size = out.shape[track.axis] + int((size + pad - tracked) / track.step)
        axis = _Axis(size + pad, out_size, track, alignment)
        cuts.append(axis.cut(ceil_div(side, alignment) * alignment, shortest, out_size - int(pad / track.step)))
    if not all(cuts):
        raise InvalidArgumentError(f"an array of shape {given.shape} is too small to give a result.")
    check_tile_sizes(whole, [{len(cut.read) for cut in each} for each in cuts])
    return Grid(cuts, [track.axis for track in tracks], out)


class _Axis(NamedTuple):
    size: int
    out_size: int
    track: Track
    alignment: int

    def cut(self, side: int, shortest: int, kept: int) -> list[TileSpan]:
        """Tiles that give the first `kept` outputs.

        Each starts on a multiple of the alignment, and ends a multiple of it short of the axis's end. So every op
        rounds and pads in a tile as it does in the whole, and the tiles at the borders see the true border.
        """
        each = int(side / self.track.step)
        parts = [range(start, min(start + each, kept)) for start in range(0, kept, each)]
        needs = [self._needed(part) for part in parts]
        shortest = min(self.size, self.size - self._aligned(self.size - shortest))
        # All but the last get one size, and so share one plan.
        usual = max([shortest, *map(len, needs[:-1])])
        cuts = []
        for part, need in zip(parts, needs):
            length = max(shortest, len(need)) if part is parts[-1] else usual
            start = min(need.start, self.size - length)
            skipped = int(start / self.track.step)
            cuts.append(TileSpan(range(start, start + length), range(part.start - skipped, part.stop - skipped)))
        return cuts

    def _needed(self, part: range) -> range:
        step = self.track.step
        before = self.track.before
        after = self.track.after
        start = self._aligned(math.floor((part.start - before) * step))
        stop = self.size - self._aligned(math.floor((self.out_size - after - part.stop) * step))
        return range(start, stop)

    def _aligned(self, pixels: int) -> int:
        return max(pixels, 0) // self.alignment * self.alignment


def _track_whole(program: Program, given: Spec, stated: Spec | None) -> tuple[Tracking, list[int]]:
    """The tracking of the array, and the least padding of each axis that gives it a size that the model takes."""
    batch, channels, *space = given.shape
    # A file that fixes its size may have its batch of 1 in its constants too.
    batch = 1 if stated else batch

    def shortened(sizes: Sequence[int], period: int) -> Spec:
        space = [size - max(size - _LONGEST, 0) // period * period for size in sizes]
        return Spec(given.dtype, (batch, channels, *space))

    def track(sizes: Sequence[int]) -> Tracking:
        whole = Tracking(program, shortened(sizes, _PERIOD))
        alignment = math.lcm(*whole.alignments())
        return Tracking(program, shortened(sizes, alignment)) if _PERIOD % alignment else whole

    try:
        return track(space), [0] * (1 + len(space))
    except InvalidArgumentError as error:
        refusal = error
    for known in ([_ROUND_SIZE] * len(space), *([list(stated.shape[2:])] if stated else [])):
        with suppress(InvalidArgumentError):
            alignments = track(known).alignments()[1:]
            found = [_least_padding(track, known, axis, space[axis], most) for axis, most in enumerate(alignments)]
            padding = [pad for pad in found if pad is not None]
            if len(padding) == len(space):
                return track(np.add(space, padding).tolist()), [0, *padding]
    raise refusal


def _least_padding(
    track: Callable[[Sequence[int]], Tracking], known: list[int], axis: int, size: int, alignment: int
) -> int | None:
    """The padding with which the model takes `size` on `axis`, while the other axes have sizes `known` to run."""
    for padding in range(alignment):
        with suppress(Error):
            track([*known[:axis], size + padding, *known[axis + 1 :]])
            return padding
    return None


def _default_tile(whole: Tracking) -> list[int]:
    """The sides of the largest tile that the memory allows, but no shorter than the halo of both ends together."""
    pixels = min(_MOST_PIXELS, _TENSOR_BYTES / whole.bytes_per_pixel())
    sides = {}
    # Shortest first: the pixels that a short axis cannot use go to the longer ones.
    axes = sorted(zip(whole.sizes[1:], itertools.count(), whole.alignments()[1:], whole.shortest()[1:]))
    for number, (size, axis, alignment, halo) in enumerate(axes):
        window = int(pixels ** (1 / (len(axes) - number)))
        # Zarr chunks tend to be powers of two, and a tile that is a multiple of them reads the fewest.
        eighth = max(window - halo, 8) // 8
        unit = math.lcm(alignment, 1 << (eighth.bit_length() - 1))
        sides[axis] = size if size <= window else max((window - halo) // unit * unit, halo)
        pixels /= min(size, sides[axis] + halo)
    return [sides[axis] for axis in range(len(axes))]
