"""The loop around a layer whose tile is a few neighbouring pixels with all their channels, as a depthwise layer's is.

The layers themselves are in `depthwise.py` and `integer_depthwise.py`. Bands put the same layers in other loops.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import NamedTuple, Protocol

import numpy as np

from tilewright.jit import Builder, Index, Value, View
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import pieces, product, share, walk
from tilewright.kernels.window import RowMap, Sliding


class TileInput(NamedTuple):
    """Where a tile reads."""

    line: Callable[[list[Value]], View]
    """Gives the pixels of the input's line at a position on the other spatial axes."""
    size: Sequence[Index]
    prefetch: Callable[[Value], None] | None = None
    """A tile may call it with the number of each pass over channels, to fetch a share of a later tile's input.

    It is None in a band, whose pointwise layers fetch the input."""


class TiledLayer(ABC):
    """A record: a layer's window and weights, without its input and output. It computes tiles."""

    window: Sliding
    tile_shape: Sequence[Index]
    """A tile's output pixels on each spatial axis."""

    @abstractmethod
    def tile(
        self, x: TileInput, position: Sequence[Value], out: Output, first_row: Index, steps: Sequence[Index]
    ) -> None:
        """Compute the tile at `position`. Its pixels go to the output's rows from `first_row` on, `steps` apart."""

    def grid(self, batch: Index) -> tuple[Index, ...]:
        """The number of images, and of tiles on each axis."""
        return batch, *map(pieces, self.window.out_size, self.tile_shape)

    def position(self, tile: Sequence[Value]) -> list[Value]:
        """The first pixel of the tile with this index on the spatial axes."""
        return [number * pixels for number, pixels in zip(tile, self.tile_shape)]

    def for_tile(self, tile: Sequence[Value]) -> "TiledLayer":
        """The layer that computes the tile with this index. If tiles differ in height, it ends below that tile."""
        return self

    def above(self, line: Value) -> "TiledLayer":
        """The same 2-D layer, whose tiles leave out the lines from this one on."""
        layer = copy(self)
        layer.window = copy(self.window)
        layer.window.out_size = (line, self.window.out_size[1])
        return layer


class LayerOptions(Hashable, Protocol):
    """The options of a kernel that has a `TiledLayer`."""

    @property
    def input_type(self) -> np.dtype: ...

    @property
    def sums_type(self) -> np.dtype: ...

    @property
    def rank(self) -> int: ...

    @property
    def epilogue(self) -> EpilogueOptions: ...

    def layer(self, k: Builder) -> TiledLayer:
        """Declare the layer's arguments."""


def whole_input(x: View, image: Value) -> TileInput:
    return TileInput(lambda position: x[(image, *position)], x.shape[1:-1])


def depthwise(k: Builder, options: LayerOptions) -> None:
    """out = epilogue(the convolution of the channels-last `x`). A task takes `each` tiles.

    With each pass of a tile, `streamed` cache lines are fetched ahead in each of the input's newest lines.
    """
    x = k.tensor("x", options.input_type, options.rank + 2)
    layer = k.record("layer", options.layer)
    out = k.record("out", Output, options.sums_type, options.epilogue)
    out_rows = k.record("out_rows", RowMap, options.rank)
    each = k.size("each")
    streamed = k.size("streamed")

    grid = layer.grid(x.shape[0])
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((image, *tile), _):
        position = layer.position(tile)
        source = whole_input(x, image)._replace(prefetch=_input_prefetcher(k, x[image], layer, position, streamed))
        layer.for_tile(tile).tile(source, position, out, out_rows.row([image, *position]), out_rows.steps[1:])


def _input_prefetcher(
    k: Builder, image: View, layer: TiledLayer, position: Sequence[Value], streamed: Value
) -> Callable[[Value], None]:
    """A function that, for each pass, fetches a share of the pixels that are new to the tile after the next."""
    window = layer.window
    line_elements = k.target.line_bytes // image.dtype.itemsize

    def prefetch(number: Value) -> None:
        with k.when(streamed > 0):
            corner = [first + lines - 1 for first, lines in zip(position[:-1], layer.tile_shape)]
            unread = image[tuple(window.far_corner([*corner, position[-1] + 2 * layer.tile_shape[-1]]))]
            # With a stride down or a tall tile, several lines are new.
            new_lines = window.strides[-2] * layer.tile_shape[-2] if corner else 1
            line_stride = image.strides[-3] if corner else 0
            with k.loop(new_lines) as back, k.loop(number * streamed, (number + 1) * streamed) as cache_line:
                unread.moved(-back * line_stride).prefetch(cache_line * line_elements)

    return prefetch
