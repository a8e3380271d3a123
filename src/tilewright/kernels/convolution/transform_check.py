"""What Winograd and FFT share to check their own accuracy, and to redo the outputs that fail.

A transform's rounding error follows the size of its whole tile of input, times the weights' norm. That harms two kinds
of output. One is far smaller in its own terms, the sum of |x * w| over its window, as beside an outlier: `DirectSums`
redoes it at once. The other has large terms that cancel, as on data with a large mean. That matters only if no output
of the layer is large, which `LayerMargin` finds out.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.jit import INT64, Builder, Index, Status, Value, View
from tilewright.kernels.convolution.direct import CORNER, IS_INTERIOR, OFFSET, from_windows
from tilewright.kernels.loops import share
from tilewright.kernels.products.sums import Sums
from tilewright.kernels.window import Windows

WINDOW_TOLERANCE = 1e-3
"""The most error in an output, as a share of its own terms."""
LAYER_TOLERANCE = 1e-4
"""The most error in a layer, as a share of its largest output."""

SQUARED_NORM, LEAST_MEAN, MEANS = range(3)
"""The rows of the table that `measure_weights` fills."""


def least_square(dtype: np.dtype) -> float:
    """What is added to a sum of squares, so that squares which underflow can only make a check stricter."""
    return 64 * float(np.finfo(dtype).tiny)


def magnitude(value: Value) -> Value:
    return value.k.intrinsic("fabs", value)


def measure_weights(k: Builder, dtype: np.dtype) -> None:
    """Fill out[group, row, channel] from panels[group, panel, tap, channel, column], for `each` channels.

    Row `MEANS + tap` is the mean of |w| over all filters, and `LEAST_MEAN` the least of those means. `SQUARED_NORM` is
    the largest sum of w² that any filter has in the channel, or NaN if a weight is not finite.
    """
    panels = k.tensor("panels", dtype, 5)
    out = k.tensor("out", dtype, 3)
    filters = k.size("filters").astype(dtype)
    each = k.size("each")

    groups, panel_count, taps, channels, width = panels.shape
    lanes = k.target.lanes(dtype)
    with k.loop(*share(k, k.task, each, groups * channels)) as number:
        group, channel = k.unravel(number, (0, channels))
        least_mean = k.variable(k.constant(np.inf, dtype))
        nan_unless_finite = k.variable(k.constant(0, dtype))
        with k.loop(taps) as tap:
            magnitudes = k.variable(k.zeros(dtype))
            with k.loop(panel_count) as panel, k.loop(0, width, lanes) as column:
                magnitudes.value += magnitude(panels.vector(group, panel, tap, channel, column))
            mean = k.sum_of_lanes(magnitudes.value) / filters
            nan_unless_finite.value += mean * 0.0
            out.store(group, MEANS + tap, channel, value=mean)
            least_mean.value = k.minimum(least_mean.value, mean)
        out.store(group, LEAST_MEAN, channel, value=least_mean.value)

        squared_norms = k.variable(k.zeros(dtype))
        with k.loop(panel_count) as panel, k.loop(0, width, lanes) as column:
            squares = k.variable(k.zeros(dtype))
            with k.loop(taps) as tap:
                weights = panels.vector(group, panel, tap, channel, column)
                squares.value = k.fma(weights, weights, squares.value)
            squared_norms.value = k.maximum(squared_norms.value, squares.value)
        squared_norm = k.largest_lane(squared_norms.value) + least_square(dtype)
        out.store(group, SQUARED_NORM, channel, value=squared_norm + nan_unless_finite.value)


class DirectSums:
    """A record: the `windows` of the input, and the plain `weights[group, panel, depth, column]` that sum them.

    The caller's own panels have `width` columns. The width of `weights` is any multiple of that.
    """

    def __init__(self, k: Builder, dtype: np.dtype, rank: int, width: int) -> None:
        self.windows = k.record("windows", Windows, dtype, rank)
        self._weights = k.tensor("weights", dtype, 4)

        self._k = k
        self._rank = rank
        self._width = width

    def panel(self, group: Value, number: Value) -> View:
        """The weights[depth, column] of one of the caller's panels."""
        stored, column = self._k.unravel(number * self._width, (0, self._weights.shape[-1]))
        return self._weights[group, stored].shifted(0, column)

    def add_windows(self, sums: Sums, pixel: Callable[[Value], Sequence[Value]], group: Value, panel: View) -> None:
        """Add to each row of `sums` the window of the output `pixel(row)`, which is (image, *position)."""
        k = self._k
        table = k.local(INT64, CORNER + self._rank, sums.tile.rows)
        with k.loop(sums.tile.rows) as row:
            offset, is_interior, corner = self.windows.locate(pixel(row), group)
            table.store(OFFSET, row, value=offset)
            table.store(IS_INTERIOR, row, value=is_interior.astype(INT64))
            for axis, position in enumerate(corner):
                table.store(CORNER + axis, row, value=position)
        rows = [k.index(number) for number in range(sums.tile.rows)]
        from_windows(k, self.windows, table, self._rank, (0, self.windows.taps))(sums, rows, panel, None)

    def terms(
        self,
        pixel: Sequence[Value],
        group: Value,
        samples: Index,
        add_tap: Callable[[Value, View, Value], Value],
        is_enough: Callable[[Value], Value],
    ) -> Value:
        """A vector of terms from `samples` taps of a window, spread evenly. It stops early once they are enough.

        `add_tap(terms, line, tap)` adds those of the input's `line` under one tap.
        """
        k = self._k
        windows = self.windows
        offset, _, corner = windows.locate(pixel, group)
        terms = k.variable(k.zeros(self._weights.dtype))
        taps = k.index(windows.taps)
        spacing = taps // samples
        # A filter's largest weights are usually in its middle.
        tap = k.variable(taps // 2)
        visited = k.variable(0)
        with k.repeat() as leave_if:
            terms.value = add_tap(terms.value, windows.under_or_padding(offset, corner, tap.value), tap.value)
            visited.value += 1
            leave_if(is_enough(terms.value) | (visited.value >= samples))
            following = tap.value + spacing
            tap.value = k.select(following < taps, following, following - taps)
        return terms.value


def add_mean_terms(sizes: View, terms: Value, line: View, tap: Value) -> Value:
    """Add |x| times the mean |w|, for all the channels under a tap. Some filter has terms at least that large."""
    k = terms.k
    total = k.variable(terms)
    channels = k.index(sizes.shape[-1])
    with k.loop(0, channels, terms.lanes) as channel:
        count = channels - channel
        pixels = magnitude(line.vector(channel, count=count))
        total.value = k.fma(pixels, sizes.vector(MEANS + tap, channel, count=count), total.value)
    return total.value


_NEEDED, _LARGEST, MARGIN_COLUMNS = range(3)


class LayerMargin:
    """A record: each task's row of `margins` tells how large an output its errors call for, and its largest output.

    `bias_step` is 1, or 0 where `bias` is one vector of zeros.
    """

    def __init__(self, k: Builder, dtype: np.dtype) -> None:
        self._margins = k.tensor("margins", dtype, 2)
        self._bias = k.tensor("bias", dtype, 1)
        self._bias_step = k.size("bias_step")

        self._k = k
        self._needed = k.variable(k.constant(0, dtype))
        self._largest = k.variable(k.zeros(dtype))

    def note_error(self, error: Value) -> Value:
        """Count a tile's estimated error, and give the output that it calls for.

        An error that is not finite does not count, since its whole tile is redone.
        """
        needed = error * (1 / LAYER_TOLERANCE)
        counts = (needed > self._needed.value) & (needed < np.inf)
        self._needed.value = self._k.select(counts, needed, self._needed.value)
        return needed

    def bias(self, channel: Value, count: Value | None) -> Value:
        return self._bias.vector(channel * self._bias_step, count=count)

    def note_outputs(self, outputs: Value) -> None:
        """Count a vector of sums, with their bias. An infinite one would excuse any error, so it does not count."""
        sizes = magnitude(outputs)
        counts = (sizes > self._largest.value) & (sizes < np.inf)
        self._largest.value = self._k.select(counts, sizes, self._largest.value)

    def finish(self) -> None:
        row = self._margins[self._k.task]
        row.store(_NEEDED, value=self._needed.value)
        row.store(_LARGEST, value=self._k.largest_lane(self._largest.value))


def check_margins(k: Builder, dtype: np.dtype) -> None:
    """Stop the run if no task of a layer found an output as large as some task's errors call for."""
    margins = k.tensor("margins", dtype, 2)

    needed, largest = (k.variable(k.constant(0, dtype)) for _ in range(2))
    with k.loop(margins.shape[0]) as task:
        needed.value = k.maximum(needed.value, margins.load(task, _NEEDED))
        largest.value = k.maximum(largest.value, margins.load(task, _LARGEST))
    k.fail_if(largest.value < needed.value, Status.NEEDS_DIRECT_SUMS)
