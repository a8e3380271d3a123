"""Copies strided boxes of planes, with zeros for their padding: a block's input, or the patches of `im2col`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, Value, View
from tilewright.kernels.convolution.planar import copy_lines
from tilewright.kernels.loops import dot, lanes_left, nest, pieces, product, share, walk
from tilewright.kernels.window import Sliding

RANK = 3
"""The spatial axes of every kernel in this folder."""


class Boxes(NamedTuple):
    """On each axis there are `counts` boxes, which start `steps` apart from `corner` on.

    A box has `lengths` points, which lie `strides` apart.
    """

    corner: Sequence[Value]
    counts: Sequence[Value]
    steps: Sequence[Index]
    lengths: Sequence[Index]
    strides: Sequence[Value]


def copy_boxes(k: Builder, x: View, boxes: Boxes, out: View, stride: int | None, has_room: bool) -> None:
    """Copy each box of `x[channel, *position]` to `out[(channel, *box), *point]`, with 0 for what lies outside `x`.

    `stride` is the last of the strides, or None if it is too long for shuffles. If the lines of `out` have room,
    whole vectors are written past their ends.
    """
    channels, depth, height, width = x.shape
    slices, rows, columns = boxes.lengths
    strides = boxes.strides
    room = None if has_room else k.index(columns)
    with nest(k, boxes.counts) as box:
        front, top, left = (start + number * step for start, number, step in zip(boxes.corner, box, boxes.steps))
        first = k.minimum(pieces(k.maximum(-top, 0), strides[1]), rows)
        stop = k.minimum(pieces(k.maximum(height - top, 0), strides[1]), rows)
        own_plane = dot(box, [product(boxes.counts[axis + 1 :]) for axis in range(RANK)])
        with k.loop(channels) as channel, k.loop(slices) as number:
            position = front + number * strides[0]
            count = k.select(position.within(depth), stop - first, 0)
            lines = out[channel * product(boxes.counts) + own_plane, number]
            _clear(k, lines, first, columns, room)
            _clear(k, lines.shifted(first + count), rows - first - count, columns, room)
            source = x[channel, position].shifted(top + first * strides[1])
            source = source.restrided((count, width), (source.strides[0] * strides[1], 1))
            inside = lines.shifted(first).restrided((count, columns), lines.strides)
            if stride is None:
                _gather_lines(k, source, left, strides[2], inside, room)
            else:
                copy_lines(k, source, left, stride, inside, room)


def _clear(k: Builder, lines: View, count: Value, columns: Index, room: Value | None) -> None:
    with k.loop(count) as line, k.loop(0, columns, k.target.lanes(lines.dtype)) as column:
        lines.store(line, column, value=k.zeros(lines.dtype), count=lanes_left(room, column))


def _gather_lines(k: Builder, source: View, left: Value, stride: Value, out: View, room: Value | None) -> None:
    """`copy_lines` for any stride, one element at a time."""
    lines, length = out.shape
    first = k.minimum(pieces(k.maximum(-left, 0), stride), length)
    stop = k.minimum(pieces(k.maximum(source.shape[1] - left, 0), stride), length)
    with k.when(stop - first < length):
        _clear(k, out, k.index(lines), length, room)
    with k.loop(lines) as line, k.loop(first, stop) as place:
        out.store(line, place, value=source.load(line, left + place * stride))


def unfold(k: Builder, dtype: np.dtype, stride: int | None) -> None:
    """out[image, (channel, *tap), *position] = what that tap of the window lies on in x[image, channel], or 0.

    A task takes `each` blocks. A `block` has so many channels, slices, rows and columns of the output.
    """
    x = k.tensor("x", dtype, RANK + 2)
    out = k.tensor("out", dtype, RANK + 2)
    window = k.record("window", Sliding, RANK)
    each = k.size("each")
    block = k.sizes("block", RANK + 1)

    sizes = (x.shape[1], *window.out_size)
    grid = (x.shape[0], *map(pieces, sizes, block))
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((image, *place), _):
        channel, *position = firsts = [number * length for number, length in zip(place, block)]
        channels, *lengths = (k.minimum(size - first, length) for size, first, length in zip(sizes, firsts, block))
        planes = x[image].shifted(channel).restrided((channels, *x.shape[2:]), x.strides[1:])
        boxes = Boxes(window.corner(position), window.taps, window.dilations, lengths, window.strides)
        patches = out[image].shifted(channel * product(window.taps), *position)
        copy_boxes(k, planes, boxes, patches, stride, has_room=False)
