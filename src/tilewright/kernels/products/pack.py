"""Packs weights into panels: a matrix of any width, and filters that lie as in OIX or IOX."""

import numpy as np

from tilewright.jit import Builder, Effort
from tilewright.kernels.elementwise.reorder import transpose_registers
from tilewright.kernels.loops import pieces, product, share, walk

# Each filter and each tap is a stream of its own, and together they are more than the hardware follows.
_LINES_AHEAD = 4
_CHANNELS_AHEAD = 4


def pack(k: Builder, dtype: np.dtype, rank: int, width: int) -> None:
    """out[group, panel, ..., column] = x[group, ..., panel * width + column], or 0 past the last column.

    A task takes `each` of the `total` rows of `out`.
    """
    x = k.tensor("x", dtype, rank)
    out = k.tensor("out", dtype, rank + 1)
    each = k.size("each")
    total = k.size("total")
    lanes = min(width, k.target.vector_bytes // max(4, dtype.itemsize))

    with walk(k, *share(k, k.task, each, total), out.shape[:-1]) as ((group, panel, *middle), _):
        source = x[(group, *middle)]
        row = out[(group, panel, *middle)]
        for start in range(0, width, lanes):
            column = k.minimum(panel * width + start, x.shape[-1])
            row.store(start, value=source.vector(column, count=x.shape[-1] - column, lanes=lanes))


def pack_filters(k: Builder, dtype: np.dtype) -> None:
    """out[group, panel, tap, channel, column] = x[group, panel * width + column, channel * taps + tap]

    Columns past the last filter are 0. A task takes `each` vectors of columns, and transposes them a square at a time.
    """
    k.effort = Effort.LIGHT
    x = k.tensor("x", dtype, 3)
    out = k.tensor("out", dtype, 5)
    each = k.size("each")
    groups, filters, depth = x.shape
    _, panels, taps, _, width = out.shape
    lanes = k.target.lanes(dtype)
    # The square's lines wait here, so that the code that places them is a loop. Unrolled, it took as long to compile
    # as all the rest.
    lines = k.local(dtype, lanes, lanes)

    grid = (groups, panels, pieces(width, lanes))
    with walk(k, *share(k, k.task, each, groups * panels * grid[2]), grid) as ((group, panel, vector), _):
        first = panel * width + vector * lanes
        strip = out[group, panel].shifted(0, 0, vector * lanes)
        is_filter = k.first_lanes(filters - first, lanes)
        tap = k.variable(0)
        channel = k.variable(0)
        with k.loop(0, depth, lanes) as term:
            square = []
            for row in range(lanes):
                source = x[group, k.minimum(first + row, filters - 1)].shifted(term)
                source.prefetch(_LINES_AHEAD * lanes, level=1)
                square.append(source.vector(0, count=depth - term))
            for step, line in enumerate(transpose_registers(square)):
                lines.store(step, 0, value=line)
            with k.loop(k.minimum(depth - term, lanes)) as number:
                strip.prefetch(tap.value, channel.value + _CHANNELS_AHEAD, 0, level=1, write=True)
                strip.store(tap.value, channel.value, 0, value=k.select(is_filter, lines.vector(number, 0), 0))
                is_last_tap = tap.value + 1 >= taps
                channel.value += k.select(is_last_tap, 1, 0)
                tap.value = k.select(is_last_tap, 0, tap.value + 1)


def pack_by_channel(k: Builder, dtype: np.dtype, taps: int) -> None:
    """out[group, panel, tap, channel, column] = x[group, channel, panel * width + column, tap], as IOX weights lie.

    Columns past the last are 0. A task takes `each` rows of panels, and transposes a vector of columns at a time.
    """
    x = k.tensor("x", dtype, 4)
    out = k.tensor("out", dtype, 5)
    each = k.size("each")
    groups, channels, columns, _ = x.shape
    _, panels, _, _, width = out.shape
    lanes = k.target.lanes(dtype)
    x = x.restrided(x.shape, (*x.strides[:2], taps, 1))

    grid = (groups, panels, channels)
    with (
        walk(k, *share(k, k.task, each, product(grid)), grid) as ((group, panel, channel), _),
        k.loop(0, width, lanes) as column,
    ):
        first = panel * width + column
        strip = out[group, panel].shifted(0, channel, column)
        for tap in range(0, taps, lanes):
            count = min(taps - tap, lanes)
            counts = [k.select(first + step < columns, count, 0) for step in range(lanes)]
            square = [x.vector(group, channel, first + step, tap, count=counts[step]) for step in range(lanes)]
            for step, line in enumerate(transpose_registers(square)[:count]):
                x.prefetch(group, channel + _CHANNELS_AHEAD, first, (tap + step) * lanes)
                strip.prefetch(tap + step, _CHANNELS_AHEAD, 0, write=True)
                strip.store(tap + step, 0, 0, value=line)
