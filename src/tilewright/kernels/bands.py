"""Depthwise and pointwise layers fused into one kernel, so that the maps between them stay in the cache."""

from tilewright.jit import Builder, Value, View
from tilewright.kernels.depthwise import PIXELS, Depthwise, Stencil
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Block, Gemm, Upcoming, from_matrix, multiply_block, panels_argument
from tilewright.kernels.loops import pieces, product, share, walk


class _Pointwise:
    """Declares a pointwise layer's weights and result."""

    def __init__(self, k: Builder, gemm: Gemm, name: str, scratch: bool = False) -> None:
        self.k, self.gemm = k, gemm
        self.weights = panels_argument(k, f"{name}_weights", gemm, 3)
        self.out = k.record(name, Output, gemm.dtype, gemm.epilogue, scratch)

    def multiply(self, pixels: View, count: Value, first: Value, upcoming: Upcoming | None = None) -> None:
        """Compute `count` pixels, from the one numbered `first` in the whole map."""
        block = Block(count, lambda row: first + row, (0, self.weights.shape[0]), 0, self.out.channels, upcoming)
        multiply_block(self.k, self.gemm, block, self.weights, self.out, from_matrix(pixels))


def pointwise_pair(k: Builder, first: Gemm, last: Gemm) -> None:
    """Two pointwise layers over the rows of `x`. A task takes `each` rows."""
    x, each = k.tensor("x", first.dtype, 2), k.size("each")
    expand, project = _Pointwise(k, first, "middle", scratch=True), _Pointwise(k, last, "out")
    start, stop = share(k, k.task, each, x.shape[0])
    pixels = expand.out.values
    expand.out.redirect(start, 0)
    expand.multiply(x.shifted(start), stop - start, start)
    project.multiply(pixels, stop - start, start, Upcoming(x[stop], each * x.strides[0]))


def separable(k: Builder, stencil: Stencil, gemm: Gemm) -> None:
    """Depthwise and then pointwise, in any rank. A task takes `each` tiles of the depthwise layer."""
    x, layer, each = k.tensor("x", gemm.dtype, stencil.rank + 2), Depthwise(k, stencil), k.size("each")
    middle, project = k.record("middle", Output, gemm.dtype, stencil.epilogue, True), _Pointwise(k, gemm, "out")
    grid = (x.shape[0], *layer.window.out_size[:-1], layer.tiles)

    def first_pixel(tile: Value) -> Value:
        return tile // layer.tiles * layer.window.out_size[-1] + tile % layer.tiles * PIXELS

    start, stop = share(k, k.task, each, product(grid))
    first = first_pixel(start)
    pixels = middle.values
    middle.redirect(first, 0)
    with walk(k, start, stop, grid) as ((image, *outer, tile), number):
        row = first_pixel(number)
        layer.tile(
            lambda position: x[(image, *position)],
            x.shape[1:-1],
            [*outer, tile * PIXELS],
            lambda step, *rest: middle.write(row + step, *rest),
        )
    image, *outer, tile = k.unravel(stop, grid)
    count, unread = first_pixel(stop) - first, x[(image, *layer.window.far_corner([*outer, tile * PIXELS]))]
    project.multiply(pixels, count, first, Upcoming(unread, count * x.strides[-2] * product(layer.window.strides)))


def expanding(k: Builder, first: Gemm, stencil: Stencil, last: Gemm | None) -> None:
    """Pointwise, depthwise and perhaps pointwise again, in 2-D. A task makes `lines` by `columns` pixels, line by line.

    The first layer's result lives in a ring of as many lines as a window spans, each `ring_columns` long.
    """
    x, expand, layer = k.tensor("x", first.dtype, 4), _Pointwise(k, first, "ring", scratch=True), Depthwise(k, stencil)
    middle = k.record("middle" if last else "out", Output, first.dtype, stencil.epilogue, last is not None)
    project = _Pointwise(k, last, "out") if last else None
    lines, columns, ring_columns = k.size("lines"), k.size("columns"), k.size("ring_columns")
    window, ring, (_, height, width, _) = layer.window, expand.out.values, x.shape
    span = [reach + 1 for reach in window.reach([taps - 1 for taps in window.taps])]

    image, down, across = k.unravel(k.task, (0, *map(pieces, window.out_size, (lines, columns))))
    left, right = share(k, across, columns, window.out_size[1])
    # Whole tiles are computed, so the ring holds their inputs even where the last tile passes the edge.
    start = k.maximum(window.corner((0, left))[1], 0)
    stop = k.minimum(window.corner((0, left + columns - 1))[1] + span[1], width)
    done = k.variable(0)
    with k.loop(*share(k, down, lines, window.out_size[0])) as line:
        top = window.corner((line, 0))[0]
        with k.loop(k.maximum(done.value, top), k.minimum(top + span[0], height)) as row, k.when(start < stop):
            pixel = (image * height + row) * width + start
            expand.out.redirect(pixel, (row + window.padding[0]) % span[0] * ring_columns)
            below = Upcoming(x[image, row + 1, start], (stop - start) * x.strides[2])
            expand.multiply(x[image, row].shifted(start), stop - start, pixel, below)
        done.value = k.maximum(top + span[0], 0)
        top_slot = (top + window.padding[0]) % span[0]

        def ring_line(position: list[Value]) -> View:
            slot = top_slot + position[0] - top
            return ring.shifted(k.select(slot < span[0], slot, slot - span[0]) * ring_columns - start)

        pixel = (image * window.out_size[0] + line) * window.out_size[1]
        pixels = middle.values
        if project:
            middle.redirect(pixel + left, 0)
        with k.loop(left, right, PIXELS) as at:
            layer.tile(
                ring_line, (height, width), [line, at], lambda step, *rest: middle.write(pixel + at + step, *rest)
            )
        if project:
            project.multiply(pixels, right - left, pixel + left)
