"""A network's first layer: 2-D, with so few channels that only a whole line of taps makes an inner loop.

A task copies its part of the image into scratch, as padded lines of pixels. On the way it interleaves planes and
quantises floats, so neither takes a pass of its own. A line of a window is then one run of terms, and integer products
fill their lanes from the whole run, across its taps. No window is tested against an edge.
"""

from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, UINT8, Builder, Index, Value, View
from tilewright.kernels.elementwise.epilogue import Output, end_to_end
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.elementwise.interleave import interleaved
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import pieces, share, whole_and_ragged
from tilewright.kernels.products.gemm import Accumulate, Block, BlockProduct, Gemm, conversion_record, panels_argument
from tilewright.kernels.products.prefetch import Lookahead
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import RowMap, Sliding

# The terms that several windows share wait in registers, and longer runs would spill them.
_MOST_UNROLLED_STEPS = 9
# A task reads short pieces of several planes, which the CPU does not fetch ahead by itself.
_LINES_AHEAD = 2


class ImageOptions(NamedTuple):
    """How the image lies in memory, and what turns its elements into the left operand."""

    dtype: np.dtype
    channels: int
    planes: int
    """1 if a pixel's channels lie side by side, and else the number of channels."""
    prologue: Formula
    numbers: tuple[np.dtype, ...]
    """The types of the prologue's further inputs, each of which is one number."""


class _Image:
    """A record: the input as [image, plane, line, element], with what the prologue reads and what the padding holds."""

    def __init__(self, k: Builder, options: ImageOptions, left_type: np.dtype) -> None:
        self._x = k.tensor("x", options.dtype, 4)
        self._numbers = [k.tensor(f"number{n}", dtype, 1).load(0) for n, dtype in enumerate(options.numbers)]
        self._padding = k.tensor("padding", left_type, 1).load(0)

        self._k = k
        self._options = options
        self._lanes = k.target.vector_bytes // max(options.dtype.itemsize, FLOAT32.itemsize)

    def copy_lines(self, image: Value, corner: list[Value], size: tuple[Value, Value], out: View) -> None:
        """Copy `size` lines and pixels from `corner` on, with the padding. It spills a few vectors past each line."""
        k = self._k
        options = self._options
        top, left = corner
        lines, pixels = size
        in_pixel = options.channels // options.planes
        start = k.minimum(k.maximum(-left, 0), pixels)
        end = k.maximum(k.minimum(self._x.shape[3] // in_pixel - left, pixels), start)
        with k.loop(lines) as line:
            stop = k.select((top + line).within(self._x.shape[2]), end, start)
            planes = [self._x[image, n, top + line].shifted((left + start) * in_pixel) for n in range(options.planes)]
            self._pad(out[line], 0, start)
            self._copy(planes, (stop - start) * in_pixel, out[line].shifted(start * options.channels))
            self._pad(out[line], stop, pixels)

    def _pad(self, line: View, start: Index, stop: Value) -> None:
        channels = self._options.channels
        with self._k.loop(start * channels, stop * channels, self._lanes) as place:
            line.store(place, value=self._padding.splat(self._lanes))

    def _copy(self, planes: list[View], length: Value, out: View) -> None:
        lanes = self._lanes
        for strip_loop in whole_and_ragged(self._k, length, lanes):
            with strip_loop as (start, count):
                for plane in planes:
                    plane.moved(_LINES_AHEAD * self._x.strides[2]).prefetch(start)
                vectors = interleaved([plane.vector(start, count=count, lanes=lanes) for plane in planes])
                # Levels are narrowed and stored together, four vectors at a time.
                for j, vector in enumerate([end_to_end(vectors)] if out.dtype == UINT8 else vectors):
                    numbers = [number.splat(vector.lanes) for number in self._numbers]
                    value = self._options.prologue.evaluate(VectorMath(self._k), [vector, *numbers])
                    out.store(start * len(planes) + j * lanes, value=value)


def stem(k: Builder, gemm: Gemm, options: ImageOptions, stride: int, run: int) -> None:
    """out = epilogue(the convolution of prologue(x)). A task makes a `block` of lines and pixels.

    `stride` is that of the last axis. `run` is the terms in one line of a window, filled up to whole steps of the sum.
    """
    x = k.record("x", _Image, options, gemm.dtype)
    window = k.record("window", Sliding, 2)
    weights = panels_argument(k, "weights", gemm, 3)
    out = k.record("out", Output, gemm.result_type, gemm.epilogue)
    out_rows = k.record("out_rows", RowMap, 2)
    conversion = k.record("conversion", conversion_record, gemm)
    block = k.sizes("block", 2)
    padded = k.scratch("padded", gemm.dtype, 2)

    image, down, across = k.unravel(k.task, (0, *map(pieces, window.out_size, block)))
    top, bottom = share(k, down, block[0], window.out_size[0])
    left, right = share(k, across, block[1], window.out_size[1])
    corner = window.corner((top, left))
    lines = window.far_corner((bottom - 1, 0))[0] + 1 - corner[0]
    # The last tile is computed whole, and reads the terms that fill up its last run.
    last_window = (pieces(right - left, gemm.tile.rows) * gemm.tile.rows - 1) * stride
    pixels = last_window + (run + options.channels - 1) // options.channels
    x.copy_lines(image, corner, (lines, pixels), padded)
    if conversion.rows is not None:
        source = padded.restrided((lines, pixels * options.channels), padded.strides)
        gemm.number_format.convert_rows(conversion, source, lines, conversion.rows)
        padded = conversion.rows

    with k.loop(top, bottom) as line:
        first_row = out_rows.row((image, line, left))
        step = out_rows.steps[-1]
        results = Block(right - left, lambda row: first_row + row * step, (0, weights.shape[0]), 0, out.channels)
        under_line = padded.shifted((line - top) * window.strides[0])
        accumulate = _from_lines(k, window, under_line, stride * options.channels, run)
        BlockProduct(gemm, results, conversion, accumulate, out).multiply(weights)


def _from_lines(k: Builder, window: Sliding, lines: View, spacing: int, run: int) -> Accumulate:
    """Sums whose rows are the windows along the first of `lines`. They start `spacing` terms apart."""

    def accumulate(sums: Sums, rows: list[Value], panel: View, ahead: Lookahead | None) -> None:
        # A tile of one vector has a load for each product. Unrolled, its windows share loads, which saved a fifth.
        is_unrolled = sums.tile.vectors == 1 and run <= _MOST_UNROLLED_STEPS * sums.types.terms
        part = sums.types.terms if is_unrolled else run
        with k.loop(window.taps[0]) as tap:
            first = lines[tap * window.dilations[0]].shifted(rows[0] * spacing)
            for start in range(0, run, part):
                windows = [first.shifted(row * spacing + start) for row in range(len(rows))]
                sums.add_products(windows, panel.shifted(tap * run + start), part)

    return accumulate
