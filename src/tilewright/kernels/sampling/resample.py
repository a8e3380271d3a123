"""Reads a tensor through a table for each axis: `positions[tap, i]` and `weights[tap, i]` make output position i."""

from typing import NamedTuple

import numpy as np

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output
from tilewright.kernels.loops import pieces, product, runs, share, walk, whole_and_ragged


class Corner(NamedTuple):
    """One of the rows that an output row is a blend of. Without a weight, it is taken as it is."""

    offset: Index = 0
    weight: Value | None = None


class AxisTable:
    """The arguments of one axis. With no taps the axis is unchanged, and with one tap it needs no weights."""

    def __init__(self, k: Builder, dtype: np.dtype, axis: int, taps: int) -> None:
        self.taps = taps
        self.positions = k.tensor(f"positions{axis}", INT64, 2) if taps else None
        self.weights = k.tensor(f"weights{axis}", dtype, 2) if taps > 1 else None

    def spread(self, corners: list[Corner], at: Value, stride: Index) -> list[Corner]:
        """Each corner, moved along this axis to each tap of output position `at`."""
        if self.positions is None:
            return [Corner(offset + at * stride, weight) for offset, weight in corners]
        result = []
        for tap in range(self.taps):
            step = self.positions.load(tap, at) * stride
            own = None if self.weights is None else self.weights.load(tap, at)
            for offset, weight in corners:
                result.append(Corner(offset + step, own if weight is None else weight if own is None else weight * own))
        return result


def resample_rows(k: Builder, dtype: np.dtype, taps: tuple[int, ...], epilogue: EpilogueOptions) -> None:
    """Resample all axes but the last at once, each with a few `taps`. A task takes `each` rows of the `grid`."""
    x = k.tensor("x", dtype, len(taps) + 1)
    out = k.record("out", Output, dtype, epilogue)
    grid = k.sizes("grid", len(taps))
    each = k.size("each")
    *outer, inner = [AxisTable(k, dtype, axis, count) for axis, count in enumerate(taps)]
    line = x.restrided(x.shape[-1:], (1,))
    lead = pieces(k.target.pool_lead_bytes // dtype.itemsize, k.maximum(x.shape[-1], 1))

    with runs(k, *share(k, k.task, each, product(grid)), grid) as (index, first, length):
        shared = [Corner()]
        for table, at, stride in zip(outer, index, x.strides):
            shared = table.spread(shared, at, stride)
        with k.loop(length) as step:
            corners = inner.spread(shared, index[-1] + step, x.strides[-2])
            for strip_loop in whole_and_ragged(k, k.index(x.shape[-1]), k.target.lanes(dtype)):
                with strip_loop as (channel, count):
                    values = [line.moved(corner.offset).vector(channel, count=count) for corner in corners]
                    total, *others = values
                    weights = [corner.weight for corner in corners if corner.weight is not None]
                    if weights:
                        total = total * weights[0]
                    for value, weight in zip(others, weights[1:]):
                        total = k.fma(value, weight, total)
                    out.values.prefetch(first + step + lead, channel, write=True)
                    out.write(first + step, channel, total, count)


def resample_axis(
    k: Builder, dtype: np.dtype, total_type: np.dtype, rank: int, axis: int, weighted: bool, epilogue: EpilogueOptions
) -> None:
    """Resample one axis, which may be the last, with any number of taps. A task takes `each` rows of the `grid`."""
    is_last = axis == rank - 1
    x = k.tensor("x", dtype, rank, contiguous=not is_last)
    out = k.record("out", Output, dtype, epilogue)
    grid = k.sizes("grid", rank - 1)
    each = k.size("each")
    positions = k.tensor(f"positions{axis}", INT64, 2)
    weights = k.tensor(f"weights{axis}", dtype, 2) if weighted else None

    def read(tap: Index, index: list[Value], column: Value, count: Value | None) -> Value:
        if is_last:
            return _pick(k, x[tuple(index)], positions[tap].shifted(column), count)
        return x.vector(*index[:axis], positions.load(tap, index[axis]), *index[axis + 1 :], column, count=count)

    with walk(k, *share(k, k.task, each, product(grid)), grid) as (index, row):
        for strip_loop in whole_and_ragged(k, k.index(out.channels), k.target.lanes(dtype)):
            with strip_loop as (column, count):
                if weights is None:
                    out.write(row, column, read(0, index, column, count), count)
                    continue
                total = k.variable(k.constant(0, total_type, k.target.lanes(dtype)))
                with k.loop(positions.shape[0]) as tap:
                    weight = weights.vector(tap, column, count=count) if is_last else weights.load(tap, index[axis])
                    value = read(tap, index, column, count)
                    total.value = k.fma(value.astype(total_type), weight.astype(total_type), total.value)
                out.write(row, column, total.value.astype(dtype), count)


def _pick(k: Builder, line: View, positions: View, count: Value | None) -> Value:
    """A vector of the elements at the first `count` positions. Lanes past them repeat the last."""
    result = k.zeros(line.dtype)
    for lane in range(result.lanes):
        position = positions.load(lane if count is None else k.minimum(count - 1, lane))
        result = result.with_lane(lane, line.load(position))
    return result
