"""Depthwise and pointwise layers fused into one kernel, so that the maps between them stay in the cache.

A layer inside a band writes its result to a scratch, which holds only the pixels that the next layer is about to read.
Pixels keep their numbers in the whole map, because an epilogue's operands are read by those.
"""

from collections.abc import Sequence

from tilewright.jit import Builder, Value, View
from tilewright.kernels.convolution.sliding_tiles import LayerOptions, TiledLayer, TileInput, whole_input
from tilewright.kernels.elementwise.epilogue import Output
from tilewright.kernels.loops import flat_index, pieces, product, share, walk
from tilewright.kernels.products.gemm import Block, BlockProduct, Gemm, conversion_record, from_matrix, panels_argument
from tilewright.kernels.products.prefetch import NextInput


class _PointwiseLayer:
    """A record: a pointwise layer's weights and result."""

    def __init__(self, k: Builder, gemm: Gemm, in_scratch: bool) -> None:
        self._weights = panels_argument(k, "weights", gemm, 3)
        self._conversion = k.record("conversion", conversion_record, gemm)
        self.out = k.record("out", Output, gemm.result_type, gemm.epilogue, in_scratch)
        self._gemm = gemm

    def multiply(self, pixels: View, count: Value, first: Value, next_input: NextInput | None = None) -> None:
        """Compute `count` pixels, from the one numbered `first` in the whole map."""
        block = Block(count, lambda row: first + row, (0, self._weights.shape[0]), 0, self.out.channels, next_input)
        accumulate = from_matrix(self._gemm, self._conversion, pixels, count)
        BlockProduct(self._gemm, block, self._conversion, accumulate, self.out).multiply(self._weights)


def pointwise_pair(k: Builder, first: Gemm, last: Gemm) -> None:
    """Two pointwise layers over the rows of `x`. A task takes `each` rows."""
    x = k.tensor("x", first.dtype, 2)
    expand = k.record("expand", _PointwiseLayer, first, in_scratch=True)
    project = k.record("project", _PointwiseLayer, last, in_scratch=False)
    each = k.size("each")

    start, stop = share(k, k.task, each, x.shape[0])
    expand.out.redirect(start, to=0)
    expand.multiply(x.shifted(start), stop - start, start)
    project.multiply(expand.out.values, stop - start, start, NextInput(x[stop], each * x.strides[0]))


def separable(k: Builder, options: LayerOptions, gemm: Gemm) -> None:
    """Depthwise and then pointwise, in any rank. A task takes `each` tiles, which must cover a run of pixels."""
    x = k.tensor("x", options.input_type, options.rank + 2)
    depthwise = k.record("depthwise", options.layer)
    middle = k.record("middle", Output, options.sums_type, options.epilogue, in_scratch=True)
    project = k.record("project", _PointwiseLayer, gemm, in_scratch=False)
    each = k.size("each")

    window = depthwise.window
    grid = depthwise.grid(x.shape[0])
    steps = [product(window.out_size[axis + 1 :]) for axis in range(options.rank)]

    def first_pixel(image: Value, tile: Sequence[Value]) -> Value:
        return k.index(flat_index([image, *depthwise.position(tile)], [0, *window.out_size]))

    start, stop = share(k, k.task, each, product(grid))
    image, *tile = k.unravel(start, grid)
    first = first_pixel(image, tile)
    middle.redirect(first, to=0)
    with walk(k, start, stop, grid) as ((image, *tile), _):
        position = depthwise.position(tile)
        depthwise.for_tile(tile).tile(whole_input(x, image), position, middle, first_pixel(image, tile), steps)

    # The next task's first window ends where the input that has not been read begins.
    image, *tile = k.unravel(stop, grid)
    unread = x[(image, *window.far_corner(depthwise.position(tile)))]
    count = first_pixel(image, tile) - first
    project.multiply(middle.values, count, first, NextInput(unread, count * x.strides[-2] * product(window.strides)))


class _Ring:
    """The expanded map under one strip of output columns. It holds the lines under one tile, and reuses them."""

    def __init__(
        self, k: Builder, x: View, expand: _PointwiseLayer, layer: TiledLayer, strip: tuple[Value, Value], pitch: Value
    ) -> None:
        """`strip` is the first output column and the one past the last. A line of the ring is `pitch` pixels long."""
        self._k = k
        self._x = x
        self._expand = expand
        self._window = window = layer.window
        self._pitch = pitch
        self._lines = window.far_corner((layer.tile_shape[0] - 1, 0))[0] - window.corner((0, 0))[0] + 1
        self._left = k.maximum(window.corner((0, strip[0]))[1], 0)
        self._right = k.minimum(window.far_corner((0, strip[1] - 1))[1] + 1, x.shape[2])
        self._next_row = k.variable(0)

    def fill(self, image: Value, top: Value, last: Value) -> TileInput:
        """Compute the lines from `top` to `last` that the ring lacks, and give them as a depthwise layer's input."""
        k = self._k
        x = self._x
        lines = self._lines
        left = self._left
        columns = self._right - self._left
        _, height, width, _ = x.shape
        with k.loop(k.maximum(self._next_row.value, top), k.minimum(last + 1, height)) as row, k.when(columns > 0):
            pixel = (image * height + row) * width + left
            self._expand.out.redirect(pixel, to=self._slot(row) * self._pitch)
            row_below = NextInput(x[image, row + 1, left], columns * x.strides[2])
            self._expand.multiply(x[image, row].shifted(left), columns, pixel, row_below)
        self._next_row.value = k.maximum(last + 1, 0)
        top_slot = self._slot(top)

        def line(position: list[Value]) -> View:
            slot = top_slot + position[0] - top
            wrapped = k.select(slot < lines, slot, slot - lines)
            return self._expand.out.values.shifted(wrapped * self._pitch - left)

        return TileInput(line, (height, width))

    def _slot(self, row: Value) -> Value:
        return (row + self._window.padding[0]) % self._lines


def expanding(k: Builder, first: Gemm, options: LayerOptions, last: Gemm | None) -> None:
    """Pointwise, depthwise and perhaps pointwise again, in 2-D. A task makes `lines` by `columns` pixels, from the top.

    The first layer's result lives in a ring, whose lines are `ring_columns` long.
    """
    x = k.tensor("x", first.dtype, 4)
    expand = k.record("expand", _PointwiseLayer, first, in_scratch=True)
    depthwise = k.record("depthwise", options.layer)
    middle = k.record("middle", Output, options.sums_type, options.epilogue, in_scratch=last is not None)
    project = k.record("project", _PointwiseLayer, last, in_scratch=False) if last else None
    lines = k.size("lines")
    columns = k.size("columns")
    ring_columns = k.size("ring_columns")

    window = depthwise.window
    height, width = window.out_size
    image, down, across = k.unravel(k.task, (0, pieces(height, lines), pieces(width, columns)))
    left, right = share(k, across, columns, width)
    # Whole tiles are computed, so the ring holds their inputs even where the last tile passes the edge.
    ring = _Ring(k, x, expand, depthwise, (left, left + columns), ring_columns)
    tile_lines, tile_pixels = depthwise.tile_shape
    top, bottom = share(k, down, lines, height)
    with k.loop(top, bottom, tile_lines) as line:
        last_line = k.minimum(line + tile_lines, bottom) - 1
        expanded = ring.fill(image, window.corner((line, 0))[0], window.far_corner((last_line, 0))[0])
        line_start = (image * height + line) * width
        if project:
            middle.redirect(line_start + left, to=0)
        with k.loop(left, right, tile_pixels) as column:
            depthwise.above(bottom).tile(expanded, [line, column], middle, line_start + column, (width, 1))
        if project:
            with k.loop(last_line + 1 - line) as lower:
                project.multiply(middle.values.shifted(lower * width), right - left, line_start + lower * width + left)
