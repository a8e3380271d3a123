"""Where the tiles of an FFT convolution lie in its input and its output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.jit import Builder, Index, Value, View
from tilewright.kernels.loops import flat_index, nest, pieces, product
from tilewright.kernels.window import Sliding, inside


class Channels(NamedTuple):
    """One vector of channels. `used_lanes` is None if every lane is used."""

    first: Value
    used_lanes: Value | None


class Tile(NamedTuple):
    part: Value
    """0 if the tile is the real part of its pair, and 1 if it is the imaginary part."""
    image: Value
    first: list[Value]
    """The position of its first output."""
    exists: Value
    """False for the missing partner of an image's last tile."""


class Tiles:
    """A record: the tiles of the input `x`, of `lengths` points. They are numbered in pairs, each within one image.

    On each axis there are `grid` tiles. A tile reads inputs that are one dilation apart. Every `skips`th of its results
    is an output, up to `outputs` of them, and those lie `phases` apart: so many neighbouring tiles interleave.
    """

    def __init__(self, k: Builder, x: View, padding_pixel: View, lengths: Sequence[Value]) -> None:
        rank = len(lengths)
        self.window = k.record("window", Sliding, rank)
        self.grid = k.sizes("grid", rank)
        self.outputs = k.sizes("outputs", rank)
        self.phases = k.sizes("phases", rank)
        self.skips = k.sizes("skips", rank)

        self._k = k
        self._x = x
        self._padding_pixel = padding_pixel
        self.lengths = lengths
        self.pairs = pieces(product(self.grid), 2)
        self.spacing = self.outputs[-1] * self.phases[-1]
        """How many outputs further on the next tile lies. Its pixels are prefetched."""

    @contextmanager
    def of(self, pair: Value) -> Iterator[Tile]:
        """Loop over both tiles of a pair."""
        k = self._k
        with k.loop(2) as part:
            number = pair % self.pairs * 2 + part
            axes = zip(k.unravel(number, self.grid), self.outputs, self.phases)
            first = [at // phases * outputs * phases + at % phases for at, outputs, phases in axes]
            yield Tile(part, pair // self.pairs, first, number < product(self.grid))

    @contextmanager
    def inputs_of(self, tile: Tile) -> Iterator[tuple[Index, Callable[[Value], View]]]:
        """Loop over a tile's points. Each comes with a function that gives its input from some channel on."""
        x = self._x
        window = self.window
        corner = window.corner(tile.first)
        with nest(self._k, self.lengths) as point:
            position = [start + step for start, step in zip(corner, window.reach(point))]

            def line_from(channel: Value) -> View:
                line = x[(tile.image, *position)].shifted(channel)
                line.prefetch(self.spacing * window.strides[-1] * x.strides[-2])
                return line.where(tile.exists & inside(position, x.shape[1:]), self._padding_pixel)

            yield flat_index(point, self.lengths), line_from

    @contextmanager
    def outputs_of(self, tile: Tile) -> Iterator[tuple[Value, list[Value]]]:
        """Loop over a tile's outputs, giving each one's point and its pixel, (image, *position)."""
        k = self._k
        axes = zip(self.window.out_size, tile.first, self.phases, self.outputs)
        counts = [k.minimum(pieces(size - at, phases), most) for size, at, phases, most in axes]
        with nest(k, counts) as steps:
            point = flat_index([step * skip for step, skip in zip(steps, self.skips)], self.lengths)
            yield k.index(point), self._pixel(tile, steps)

    def pixel_at(self, tile: Tile, point: Value) -> list[Value]:
        """The pixel of the output that lies at a point."""
        return self._pixel(tile, [at // skip for at, skip in zip(self._k.unravel(point, self.lengths), self.skips)])

    def _pixel(self, tile: Tile, steps: Sequence[Value]) -> list[Value]:
        return [tile.image, *(at + step * phases for at, step, phases in zip(tile.first, steps, self.phases))]
