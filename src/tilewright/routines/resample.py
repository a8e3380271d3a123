"""Resampling by a table for each axis, which is how a tensor is resized, or padded with its own elements."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.jit import INT64
from tilewright.kernels.reductions.reduce import FLOAT32_TERMS, sum_type
from tilewright.kernels.sampling.resample import resample_axis, resample_rows
from tilewright.routines.elementwise import apply, with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import maximum, minimum, typical

# Each corner holds an address and a weight in registers. Trilinear interpolation has eight corners.
_MOST_CORNERS = 8
# Ten minutes of sound at 48 kHz, with two taps. Making a table takes about 50 bytes for each entry.
_MOST_ENTRIES = 1 << 26
# A vocoder stretches its frames by up to 1,024, with up to four taps.
_ALWAYS_ENTRIES = 1 << 21
_MOST_ENTRIES_FOR_AN_INPUT = 1 << 12


class Taps(NamedTuple):
    """Output position i is the sum of weights[tap, i] * x[positions[tap, i]]. A single tap has no weights."""

    positions: np.ndarray
    weights: np.ndarray | None = None


class Table(NamedTuple):
    """The arrays of `Taps`, as tensors of a plan."""

    positions: Array
    weights: Array | None

    @classmethod
    def of(cls, taps: Taps, dtype: np.dtype) -> "Table":
        return cls(Array.of(taps.positions), None if taps.weights is None else Array.of(taps.weights.astype(dtype)))

    @classmethod
    def empty(cls, planner: Planner, taps: int, length: int, dtype: np.dtype) -> "Table":
        """A table in the arena, for a kernel to fill."""
        return cls(planner.empty((taps, length), INT64), planner.empty((taps, length), dtype) if taps > 1 else None)

    @property
    def taps(self) -> int:
        return self.positions.shape[0]


def check_table(size: int, out_size: int, taps: int = 1) -> None:
    """Refuse a table that would take long to make. The limit grows with the input's `size`."""
    most = minimum(_MOST_ENTRIES, maximum(_ALWAYS_ENTRIES, _MOST_ENTRIES_FOR_AN_INPUT * size))
    if out_size * taps > most:
        raise UnsupportedError(
            f"an axis of {out_size:,} results that each read {taps:,} inputs is too long: "
            f"from an axis of {size:,}, the most is {most:,} reads."
        )


def resampled(x: np.ndarray, tables: Mapping[int, Taps]) -> np.ndarray:
    """`resample` in NumPy, for values that are known in advance."""
    for axis, (positions, weights) in tables.items():
        if weights is None:
            x = np.take(x, positions[0], axis)
        else:
            spread = weights.reshape(*weights.shape, *(1,) * (x.ndim - 1 - axis))
            x = (np.take(x, positions, axis) * spread).sum(axis)
    return x


def resample(planner: Planner, x: Array, tables: Mapping[int, Table], out: Array, epilogue: Epilogue) -> None:
    """out = epilogue(x, read through the table of each axis that has one). `out` is a matrix along its last axis."""
    if not tables:
        return apply(planner, epilogue.formula, [x, *epilogue.operands], out)
    if x.rank == 1:
        return resample(planner, x.view((1, x.size)), {1: tables[0]}, out.view((1, out.size)), epilogue)
    *early, last = _passes(x, tables)
    for group in early:
        shape = [out.shape[axis] if axis in group else size for axis, size in enumerate(x.shape)]
        source = x
        x = planner.empty(shape, x.dtype)
        _resample_once(planner, source, group, x, Epilogue())
    _resample_once(planner, x, last, out, epilogue)


def _is_unrolled(axis: int, table: Table, rank: int) -> bool:
    return axis != rank - 1 and table.taps <= 4


def _passes(x: Array, tables: Mapping[int, Table]) -> list[dict[int, Table]]:
    """The axes in groups that one kernel takes together."""
    # Picking along the last axis costs most for each element, so it goes where the tensor is smallest.
    outer = [axis for axis in tables if axis != x.rank - 1]
    grows = math.prod(typical(tables[axis].positions.shape[1]) / typical(x.shape[axis]) for axis in outer)
    passes: list[dict[int, Table]] = []
    corners = math.inf
    for axis, table in sorted(tables.items(), key=lambda item: item[0], reverse=grows >= 1):
        count = table.taps if _is_unrolled(axis, table, x.rank) else math.inf
        corners *= count
        if corners > _MOST_CORNERS:
            passes.append({})
            corners = count
        passes[-1][axis] = table
    return passes


def _resample_once(planner: Planner, x: Array, tables: Mapping[int, Table], out: Array, epilogue: Epilogue) -> None:
    axis, table = next(iter(tables.items()))
    cycles = typical(out.shape[-1]) * math.prod(each.taps for each in tables.values())
    if axis != x.rank - 1:
        x = with_rows(planner, x)
        cycles = ceil_div(cycles, planner.target.lanes(x.dtype))
    epilogue_options, arguments = epilogue.bind(planner, out, x)
    for number, (positions, weights) in tables.items():
        arguments[f"positions{number}"] = positions
        if weights is not None:
            arguments[f"weights{number}"] = weights
    if _is_unrolled(axis, table, x.rank):
        counts = tuple(tables[number].taps if number in tables else 0 for number in range(x.rank - 1))
        kernel = planner.kernel(resample_rows, x.dtype, counts, epilogue_options)
    else:
        total_type = sum_type(x.dtype) if table.taps > FLOAT32_TERMS else x.dtype
        kernel = planner.kernel(
            resample_axis, x.dtype, total_type, x.rank, axis, table.weights is not None, epilogue_options
        )
    rows = math.prod(out.shape[:-1])
    each = planner.share(rows, 4 + 2 * cycles)
    planner.call(kernel, ceil_div(rows, each), x=x, grid=out.shape[:-1], each=each, **arguments)
